"""Measures how fully limits are used, priority inversions, and the cost of a million keys.

Workers run in this process, where their handlers note when each task starts.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate

from benchmarks.trials.trial import Rows, Trial, wait_until
from raftsched import App, Client, NewTask, Refusal, Worker, context, ids
from raftsched.bench.rig import Figures
from raftsched.bench.workloads import Measurement

MEASURED_S = 10
MAX_RUNNING = 50
PER_S = 500
WORK_S = 0.2
KEYS = 1_000_000
WAVES = 20
WAVE = 600
SLOTS = 32  # The slots of each worker. There is one worker for each node.


class _Queue:
    def __init__(self, trial: Trial, client: Client) -> None:
        self.name = f"bench-{ids.new_id()}"
        self.starts: list[tuple[float, str]] = []  # The time and task id of each start.
        self.ends_s: list[float] = []
        self._trial = trial
        self._client = client

    def submit(self, tasks: Iterable[NewTask]) -> None:
        for outcome in self._client.submit_each(tasks):
            if isinstance(outcome, Refusal):
                raise outcome.error

    def task(self, id: str, key: str | None = None, priority: str = "normal") -> NewTask:
        return NewTask(
            "sharing", id=f"{id}-{self.name}", key=key, queue=self.name, priority=priority
        )

    @contextmanager
    def served(self, work_s: float, slots: int = SLOTS) -> Iterator[None]:
        app = App()

        @app.task(name="sharing", queue=self.name)
        async def work() -> None:
            self.starts.append((time.monotonic(), context().task_id))
            await asyncio.sleep(work_s)
            self.ends_s.append(time.monotonic())

        with ExitStack() as workers:
            for node in self._trial.cluster.nodes:
                workers.enter_context(Worker(app, endpoints=node.address, concurrency=slots))
            wait_until(lambda: bool(self.starts), "the first task")
            yield

    def starts_per_s(self, duration_s: float) -> float:
        before, start_s = len(self.starts), time.monotonic()
        time.sleep(duration_s)
        return (len(self.starts) - before) / (time.monotonic() - start_s)


def limits(trial: Trial) -> Rows:
    trial.wait_until_balanced()
    duration_s = trial.scaled(MEASURED_S)
    with Client(trial.cluster.endpoints) as client:
        for where, root in ("one-partition", "root~~"), ("spread", ""):
            for row, most in (f"running-1-{where}", 1), (f"running-50-{where}", MAX_RUNNING):
                yield row, Measurement(_concurrency(trial, client, root, most, duration_s))
            yield f"rate-{where}", Measurement(_rate(trial, client, root, duration_s))
        for row, most in ("inversions", 0), ("inversions-limited", SLOTS // 2):
            yield row, Measurement(_inversions(trial, client, most))


def many_keys(trial: Trial) -> Rows:
    """Run one task for each key, under a rate so slow that every key's state stays stored."""
    trial.wait_until_balanced()
    count, terms = trial.scaled(KEYS), trial.terms()
    with Client(trial.cluster.endpoints) as client:
        queue = _Queue(trial, client)
        client.set_queue(queue.name, key_max_running=1, key_rate="1/h")
        start_s = time.monotonic()
        queue.submit(queue.task("t", key=f"customer{n}") for n in range(count))
        submitted_s = time.monotonic()
        with queue.served(work_s=0, slots=500):
            while (started := len(queue.starts)) < count:
                wait_until(lambda: len(queue.starts) > started, "the next task")
                time.sleep(0.2)
    figures = {
        "keys": count,
        "submit_per_s": count / (submitted_s - start_s),
        "per_s": count / (queue.starts[-1][0] - submitted_s),
        "elections": trial.terms() - terms,
    }
    yield "keys-1m", Measurement(figures | trial.memory())


def _concurrency(trial: Trial, client: Client, root: str, most: int, duration_s: float) -> Figures:
    queue = _Queue(trial, client)
    client.set_queue(queue.name, max_running=most)
    queue.submit(queue.task(f"{root}{n}") for n in range(round(most * (duration_s + 3) / WORK_S)))
    with queue.served(WORK_S):
        time.sleep(1)
        from_s = time.monotonic()
        time.sleep(duration_s)
        until_s = time.monotonic()
    steps = sorted([(at_s, 1) for at_s, _ in queue.starts] + [(at_s, -1) for at_s in queue.ends_s])
    busy_s = -sum(step * min(max(at_s, from_s), until_s) for at_s, step in steps)
    return {
        "use_percent": 100 * busy_s / (until_s - from_s) / most,
        "over_limit": max(0, max(accumulate(step for _, step in steps)) - most),
    }


def _rate(trial: Trial, client: Client, root: str, duration_s: float) -> Figures:
    queue = _Queue(trial, client)
    client.set_queue(queue.name, rate=f"{PER_S}/s", burst=PER_S // 10)
    queue.submit(queue.task(f"{root}{n}") for n in range(round(PER_S * (duration_s + 3))))
    with queue.served(work_s=0):
        time.sleep(1)
        return {"use_percent": 100 * queue.starts_per_s(duration_s) / PER_S}


def _inversions(trial: Trial, client: Client, max_running: int) -> Figures:
    """Waves of high priority, spread over the partitions, meet a low backlog in one of them.

    The figures are how many low tasks start after a wave was acknowledged, ahead of more of the
    wave than the workers have slots.
    """
    queue, work_s, waves = _Queue(trial, client), 0.05, trial.scaled(WAVES, least=2)
    client.set_queue(queue.name, max_running=max_running or None)
    queue.submit(queue.task(f"low~~{n}", priority="low") for n in range(2000 * (waves + 1)))
    overtakers, in_hand = [], max_running or 2 * SLOTS * len(trial.cluster.nodes)
    with queue.served(work_s):
        for wave in range(waves):
            time.sleep(0.3)
            before = len(queue.starts)
            queue.submit(queue.task(f"high{wave}-{n}", priority="high") for n in range(WAVE))
            ready_s = time.monotonic()

            def high_starts_s(since: int = before) -> list[float]:
                return [at_s for at_s, id in queue.starts[since:] if id.startswith("high")]

            wait_until(lambda: len(high_starts_s()) >= WAVE, "a wave")
            last_s = high_starts_s()[-in_hand - 1]
            low_s = [at_s for at_s, id in queue.starts[before:] if id.startswith("low")]
            overtakers.append(sum(ready_s < at_s < last_s for at_s in low_s))
    overtakers.sort()
    return {"overtakers_p50": overtakers[waves // 2], "overtakers_max": overtakers[-1]}
