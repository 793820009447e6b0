"""The basic workloads: timers, batches, racing calls on the same tasks, and payments."""

import time
from collections.abc import Iterable
from pathlib import Path
from random import Random

from jepsen.history import Event
from jepsen.workloads import ledger_database
from jepsen.workloads.handlers import batched_work, pay, work
from jepsen.workloads.session import Session, due_in_us
from jepsen.workloads.workload import Workload


def _duration_s(random: Random) -> float:
    """Pick how long a handler takes. Some outlast a lease, so heartbeats must renew it."""
    return random.choice([0, 0, 0.01, 0.05, 0.05, 0.2, 0.5, 2.5])


def _failures(random: Random) -> int:
    return random.choice([0] * 8 + [1, 2])


class Timers(Workload):
    """Tasks due from just past to a few seconds ahead. Some fail first; some run at most once."""

    name = "timers"
    steps_per_s = 15
    exercises = ("at_most_once",)

    def step(self, session: Session) -> None:
        random = session.random
        submitter = work.options(at_most_once=random.random() < 0.2)
        task = submitter.new_task(_duration_s(random), _failures(random))
        session.submit(task, due_in_us(random.uniform(-0.5, 4)))


class Batches(Workload):
    """Bursts of items for a batch handler. Some fail, while the rest of their batch succeeds."""

    name = "batches"
    format_version = 2
    threads = 1
    steps_per_s = 1

    def step(self, session: Session) -> None:
        random, due_us = session.random, due_in_us(session.random.uniform(0, 1))
        for _ in range(random.randint(1, 12)):
            session.submit(batched_work.new_task(_failures(random)), due_us)


class Register(Workload):
    """Threads race to submit, cancel, reschedule and get the same few tasks as they fall due."""

    name = "register"
    threads = 4
    steps_per_s = 24
    _NEW_TASKS_PER_S = 2.5
    _CONTESTED_TASKS = 3

    def step(self, session: Session) -> None:
        random = session.random
        age = random.randrange(self._CONTESTED_TASKS)
        task = f"register-{int(time.monotonic() * self._NEW_TASKS_PER_S) - age}"
        # A task due in a day cannot change by itself, so a stale read of it is sure to be caught.
        due_us = due_in_us(random.choice([random.uniform(0, 0.8), 86_400]))
        roll = random.random()
        if roll < (0.1 if age else 0.7):
            session.submit(work.options(id=task).new_task(random.choice([0, 0.3])), due_us)
        elif roll < 0.45:
            session.reschedule(task, due_us)
        elif roll < 0.55:
            session.cancel(task)
        else:
            session.get(task)


class Ledger(Workload):
    """Payments, of which some fail after they have posted."""

    name = "ledger"
    threads = 2
    steps_per_s = 8
    exercises = ("ledger_exact",)

    def prepare(self, directory: Path) -> None:
        ledger_database.create(directory)

    def step(self, session: Session) -> None:
        random = session.random
        amount = random.randint(1, 1_000_000)
        task = pay.new_task(amount, _duration_s(random), _failures(random))
        session.submit(task, due_in_us(random.uniform(0, 1)), amount=amount)

    def conclude(self, directory: Path) -> Iterable[Event]:
        return ledger_database.read(directory)
