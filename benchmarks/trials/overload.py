"""Submissions at ten times what the cluster first shows it can take, while other tasks fall due.

The flood is open-loop and does not retry: calls leave on time whatever became of the last, at all
nodes in turn. It sends one encoded request over and over, so that it takes little CPU itself.
A run is void if the flood falls behind its rate, since its waits would then be partly its own.
"""

import itertools
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from benchmarks.trials.trial import Rows, Trial
from raftsched import ids
from raftsched.bench.runs import percentiles_ms
from raftsched.bench.workloads import DAY_S, Load, lateness, sleep_until
from raftsched.errors import ResourceExhausted
from raftsched.v1.task_service_pb2 import SubmitTasksRequest, SubmitTasksResponse

TIMES_CAPACITY = 10
LEAST_TIMES_CAPACITY = 9
DURATION_S = 20
CAPACITY_CALLS = 150
CAPACITY_IN_FLIGHT = 6
CALL_TASKS = 1000
CALL_TIMEOUT_S = 15
PROBES_PER_S = 200


class Flood:
    """Sends the same batch of tasks again and again, and counts how the calls end."""

    def __init__(self, endpoints: list[str]) -> None:
        self.queue = f"flood-{ids.new_id()}"
        self.tasks: Counter[str] = Counter()  # Counted as accepted, refused or failed.
        self.waits_s: dict[str, list[float]] = {"accepted": [], "refused": [], "failed": []}
        request = SubmitTasksRequest()
        for number in range(CALL_TASKS):
            task = request.tasks.add(type="flood", payload=b'{"n": %93d}' % number)
            task.options.queue = self.queue
            task.delay.FromSeconds(DAY_S)
        self._request = request.SerializeToString()
        self._channels = [
            grpc.insecure_channel(each, [("grpc.enable_http_proxy", 0)]) for each in endpoints
        ]
        method = "/raftsched.v1.TaskService/SubmitTasks"
        self._stubs: Any = itertools.cycle([each.unary_unary(method) for each in self._channels])
        self._answered = threading.Semaphore(0)

    def as_fast_as_taken(self, calls: int) -> None:
        for number in range(calls + CAPACITY_IN_FLIGHT):
            if number >= CAPACITY_IN_FLIGHT:
                self._answered.acquire()
            if number < calls:
                self._send()

    def at_rate(self, tasks_per_s: float, duration_s: float) -> float:
        """Submit at a fixed rate without waiting for answers. Returns the rate actually reached."""
        start_s, calls = time.time(), max(round(tasks_per_s * duration_s / CALL_TASKS), 1)
        for number in range(calls):
            self._send()
            sleep_until(start_s + (number + 1) * duration_s / calls)
        reached_per_s = calls * CALL_TASKS / (time.time() - start_s)
        for _ in range(calls):
            self._answered.acquire()
        return reached_per_s

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def _send(self) -> None:
        call = next(self._stubs).future(self._request, CALL_TIMEOUT_S)
        call.add_done_callback(partial(self._note, time.monotonic()))

    def _note(self, sent_s: float, call: Any) -> None:
        code = call.code().value[0]
        if not code:  # A call's tasks go to one partition, so the first result stands for all.
            code = SubmitTasksResponse.FromString(call.result()).results[0].error.code
        fate = {0: "accepted", ResourceExhausted.code: "refused"}.get(code, "failed")
        self.tasks[fate] += CALL_TASKS
        self.waits_s[fate].append(time.monotonic() - sent_s)
        self._answered.release()


def overload(trial: Trial) -> Rows:
    duration_s, endpoints = trial.scaled(DURATION_S), trial.cluster.endpoints.split(",")
    trial.wait_until_balanced()
    gauge, start_s = Flood(endpoints), time.monotonic()
    gauge.as_fast_as_taken(trial.scaled(CAPACITY_CALLS, least=CAPACITY_IN_FLIGHT))
    capacity_per_s = gauge.tasks["accepted"] / (time.monotonic() - start_s)
    gauge.close()
    flood, terms = Flood(endpoints), trial.terms()
    offered_per_s = flood_cpu_s = 0.0

    def strike() -> None:
        nonlocal offered_per_s, flood_cpu_s
        before_s = time.process_time()
        offered_per_s = flood.at_rate(TIMES_CAPACITY * capacity_per_s, duration_s)
        flood_cpu_s = time.process_time() - before_s

    with trial.rig() as rig:
        probes = Load(PROBES_PER_S * duration_s, per_s=PROBES_PER_S, lead=trial.lead)
        measured = lateness(rig, probes, strike)
        stored = sum(queue.pending for queue in rig.client.queues() if queue.name == flood.queue)
    flood.close()
    figures = {name: value for name, value in measured.figures.items() if "cpu" not in name} | {
        "capacity_per_s": capacity_per_s,
        "offered_per_s": offered_per_s,
        "flood_cpu_percent": 100 * flood_cpu_s / duration_s,
        "accepted_per_s": flood.tasks["accepted"] / duration_s,
        "refused": flood.tasks["refused"],
        "failed": flood.tasks["failed"],
        "elections": trial.terms() - terms,
    }
    figures["missing"] += max(flood.tasks["accepted"] - stored, 0)
    figures |= percentiles_ms("refusal", flood.waits_s["refused"]) | trial.memory()
    if (times := offered_per_s / capacity_per_s) < LEAST_TIMES_CAPACITY:
        measured = replace(measured, void=f"the flood reached only {times:.1f} times capacity")
    yield "overload", replace(measured, figures=figures)
