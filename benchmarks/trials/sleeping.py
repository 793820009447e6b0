"""What durable functions cost while they wait: a node's memory, and the replay that follows.

`sleeping` and `pending` each fill a cluster of their own, in the same waves and with the same
payloads. A sleeping run has recorded one step, and sleeps for a day. A pending task is due in a
day. The runs are made with a worker's calls, but in bulk and with no handler, which leaves the same
rows in much less time.
"""

import time
from collections.abc import Callable
from itertools import repeat
from typing import Any
from unittest import mock

import grpc

from benchmarks.trials.trial import Rows, Trial, wait_until
from raftsched import App, Client, NewTask, Refusal, State, Worker, context, ids
from raftsched.bench.samples import samples
from raftsched.bench.workloads import DAY_S, Measurement, judged
from raftsched.client.transport.channels import CHANNEL_OPTIONS
from raftsched.v1 import worker_service_pb2 as pb
from raftsched.v1.journal_service_pb2 import WriteJournalRequest
from raftsched.v1.journal_service_pb2_grpc import JournalServiceStub
from raftsched.v1.task_pb2 import OUTCOME_SUSPENDED
from raftsched.v1.worker_service_pb2_grpc import WorkerServiceStub
from raftsched.worker.durable.journal_client import JournalClient

TASKS = 1_000_000
WAVE = 2000
REPLAYED_STEPS = 1000
LEASE_S = 120
CALL_S = 30


def sleeping(trial: Trial) -> Rows:
    with grpc.insecure_channel(trial.cluster.nodes[0].address, CHANNEL_OPTIONS) as channel:
        yield "sleeping", _filled(trial, None, _SleepingWorker(channel).put_to_sleep)


def pending(trial: Trial) -> Rows:
    yield "pending", _filled(trial, DAY_S, lambda queue, count: None)


def replay(trial: Trial) -> Rows:
    """Signal a function that waits after 1,000 steps, and count its worker's reads."""
    app, ran, resumed_s = App(endpoints=trial.cluster.endpoints), [], []
    steps = trial.scaled(REPLAYED_STEPS, least=10)

    def run_step(number: int) -> int:
        ran.append(number)
        return number

    @app.task(queue=ids.new_id())
    def long_history() -> int:
        ctx = context()
        total = sum(ctx.step("step", run_step, number) for number in range(steps))
        ctx.receive("go", bool)
        resumed_s.append(time.monotonic())
        return total

    counting = mock.patch.object(
        JournalClient, "read", autospec=True, side_effect=JournalClient.read
    )
    with counting as read, Worker(app), app.client as client:
        task = long_history.submit()
        wait_until(lambda: client.get(task.id).state is State.WAITING, "the function to wait")
        sent_s = time.monotonic()
        client.signal(task.id, "go", True)
        is_right = long_history.wait(task, timeout=CALL_S) == sum(range(steps))
    figures = {
        "steps": steps,
        "reads": read.call_count,
        "repeated": len(ran) - steps,
        "wrong": int(not is_right),
        "resume_ms": (resumed_s[0] - sent_s) * 1000,
    }
    yield "replay", Measurement(figures)


def _filled(
    trial: Trial, delay_s: float | None, after_wave: Callable[[str, int], None]
) -> Measurement:
    """Memory is read as the cluster fills, and again after a restart has emptied its caches."""
    total, queue = trial.scaled(TASKS, least=4), ids.new_id()
    trial.wait_until_balanced()
    figures, start_s = {"tasks": total, "rss_0%_mb": trial.memory()["rss_mb"]}, time.monotonic()
    with Client(trial.cluster.endpoints, timeout=CALL_S) as client:
        for quarter in range(4):
            end = total * (quarter + 1) // 4
            for first in range(total * quarter // 4, end, WAVE):
                count = min(WAVE, end - first)
                drawn = samples(first, repeat(0.0, count), random_ids=False)
                tasks = (NewTask("bench", each, queue=queue, delay=delay_s) for _, each in drawn)
                for outcome in client.submit_each(tasks):
                    if isinstance(outcome, Refusal):
                        raise outcome.error
                after_wave(queue, count)
            figures[f"rss_{25 * (quarter + 1)}%_mb"] = trial.memory()["rss_mb"]
        figures["per_s"] = total / (time.monotonic() - start_s)
        figures["peak_rss_mb"] = trial.memory()["peak_rss_mb"]
        trial.cluster.stop()
        trial.cluster.start()
        trial.wait_until_balanced()
        [stored] = (each for each in client.queues() if each.name == queue)
        figures["missing"] = total - (stored.pending - stored.queued)
    return judged(figures | {"restarted_rss_mb": trial.memory()["rss_mb"]})


class _SleepingWorker:
    def __init__(self, channel: grpc.Channel) -> None:
        self._workers, self._journals = WorkerServiceStub(channel), JournalServiceStub(channel)
        self._session_id = ids.new_id()

    def put_to_sleep(self, queue: str, count: int) -> None:
        request = pb.LeaseTasksRequest(max_tasks=count)
        request.wait.seconds = 1
        request.worker.session_id, request.worker.lease_duration.seconds = self._session_id, LEASE_S
        request.worker.queues.append(queue)
        tasks: list[pb.LeasedTask] = []

        def has_all() -> bool:
            tasks.extend(self._workers.LeaseTasks(request, CALL_S).tasks)
            return len(tasks) >= count

        wait_until(has_all, "the leases of a wave")
        writing, reporting = WriteJournalRequest(), pb.CompleteTasksRequest()
        leases: list[dict[str, Any]] = [
            {"task_id": task.id, "fencing_token": task.fencing_token} for task in tasks
        ]
        for lease in leases:
            writing.writes.add(name="charge", **lease).step.result = b'{"receipt":"r-0123456789"}'
            writing.writes.add(name="sleep", **lease).sleep.duration.seconds = DAY_S
        sleeps = self._journals.WriteJournal(writing, CALL_S).results[1::2]
        for lease, sleep in zip(leases, sleeps, strict=True):
            waits_for = [sleep.entry.position]
            reporting.reports.add(outcome=OUTCOME_SUSPENDED, waits_for=waits_for, **lease)
        # A refusal here or above leaves a task running or due, which the final count shows.
        self._workers.CompleteTasks(reporting, CALL_S)
