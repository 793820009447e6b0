"""Clears a backlog with a batch handler and with a plain one, on one worker with default settings.

Each is measured with a handler that does nothing, and with one that waits 20 ms in each call, as it
would for a bulk API. The time is from resuming the paused queue until the last result is durable.
"""

import statistics
import sys
import time

import raftsched
from benchmarks.trials.trial import Rows, Trial, wait_until
from raftsched.bench.processes import BenchProcess, cpu_s
from raftsched.bench.workloads import Measurement
from raftsched.client.settings import Settings

QUEUE = "batching"
MAX_SIZE = 500
CALL_S = 0.02
TASKS = 40_000
SLOW_TASKS = 4000  # for the plain handler that waits
SAMPLED = 200

# Each task's result is the size of its batch.
app = raftsched.App()


@app.task(queue=QUEUE)
def single(number: int) -> int:
    return 1


@app.batch(MAX_SIZE, queue=QUEUE)
def batch(numbers: list[int]) -> list[int]:
    return [len(numbers)] * len(numbers)


@app.task(queue=QUEUE)
def single_20ms(number: int) -> int:
    time.sleep(CALL_S)
    return 1


@app.batch(MAX_SIZE, queue=QUEUE)
def batch_20ms(numbers: list[int]) -> list[int]:
    time.sleep(CALL_S)
    return [len(numbers)] * len(numbers)


def batching(trial: Trial) -> Rows:
    endpoints = trial.cluster.endpoints
    command = [sys.executable, "-m", "raftsched", "worker", "run", f"{__name__}:app"]
    variables = Settings.resolve(endpoints).variables
    worker = BenchProcess("batching-worker", command, variables, trial.cluster.directory)
    try:
        with raftsched.Client(endpoints) as client:
            trial.wait_until_balanced()
            wait_until(lambda: any(QUEUE in each.queues for each in client.workers()), "the worker")
            # Whole batches, so that the last one does not wait to fill.
            count = MAX_SIZE * trial.scaled(TASKS // MAX_SIZE)
            for handler in single, batch, single_20ms, batch_20ms:
                tasks = trial.scaled(SLOW_TASKS) if handler is single_20ms else count
                row = f"batching-{handler.name.replace('_', '-')}"
                yield row, _clear_backlog(client, worker, handler, tasks)
    finally:
        worker.kill()


def _clear_backlog(
    client: raftsched.Client,
    worker: BenchProcess,
    handler: raftsched.Submitter[[int]],
    count: int,
) -> Measurement:
    def is_clear() -> bool:
        worker.check()
        return not any(
            each.pending or each.running for each in client.queues() if each.name == QUEUE
        )

    client.pause_queue(QUEUE)
    ids = [task.id for task in client.submit_many(map(handler.new_task, range(count)))]
    start_s, before_s = time.monotonic(), cpu_s(worker.pid)
    client.resume_queue(QUEUE)
    wait_until(is_clear, "the backlog to clear")
    elapsed_s, used_s = time.monotonic() - start_s, cpu_s(worker.pid) - before_s
    if set(client.states(ids).values()) != {raftsched.State.SUCCEEDED}:
        raise raftsched.FailedPrecondition(f"not every {handler.name} task succeeded")
    sampled = client.get_many(ids[:: max(count // SAMPLED, 1)]).values()
    figures = {
        "per_s": count / elapsed_s,
        "worker_cpu_us": used_s / count * 1e6,
        "mean_size": statistics.harmonic_mean([task.result for task in sampled]),
    }
    return Measurement(figures)
