"""The executor holds no lock on its main path, so it is shaken with constant thread switches."""

import asyncio
import random
import sys
import time

import pytest

import raftsched
from raftsched.v1.worker_service_pb2 import Revocation
from tests.worker.scripted import leased, until

SLOTS = 4
BATCHES = 100
BATCH_TASKS = 40


@pytest.fixture
def eager_switching():
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval_s)


def test_every_task_is_reported_once_and_slots_are_never_exceeded(node, eager_switching):
    app = raftsched.App(node.endpoint)
    running, counts, started, interrupted = set(), [], [], []

    def enter():
        started.append(task_id := raftsched.context().task_id)
        running.add(task_id)
        counts.append(len(running))
        return task_id

    @app.task
    def on_thread():
        task_id = enter()
        time.sleep(0)
        running.remove(task_id)

    @app.task
    async def on_loop(sleep_s=0):
        task_id = enter()
        try:
            await asyncio.sleep(sleep_s)
        except asyncio.CancelledError:
            interrupted.append(task_id)
            raise
        finally:
            running.remove(task_id)

    rng = random.Random(1)
    with raftsched.Worker(app, concurrency=SLOTS):
        stream = node.stream()
        # A revoked task has no grace here, so a tick that finds a coroutine suspended cancels it.
        # If that one stayed in `running`, there would seem to be five on four slots. It happens
        # by chance only once in many runs, so the first task makes it certain.
        stream.send(tasks=[leased("on_loop", "first", payload=b'{"sleep_s": 600}')])
        until(lambda: started)
        stream.send(revocations=[Revocation(task_id="first", fencing_token=1)])
        for batch in range(BATCHES):
            tasks = [
                leased(rng.choice(list(app.handlers)), f"{batch}-{i}", priority=rng.randint(1, 4))
                for i in range(BATCH_TASKS)
            ]
            stream.send(tasks=tasks)
            revoked = rng.sample(tasks, BATCH_TASKS // 4)
            stream.send(revocations=[Revocation(task_id=t.id, fencing_token=1) for t in revoked])
            stream.outcomes(1 + (batch + 1) * BATCH_TASKS)
    reported = [report.task_id for report in stream.reports]
    assert len(set(reported)) == len(reported) == 1 + BATCHES * BATCH_TASKS
    assert len(set(started)) == len(started) >= len(reported) // 2
    assert "first" in interrupted
    assert (max(counts), running) == (SLOTS, set())
