"""A workload that submits the same ids again and again, as debounced tasks and as singletons."""

from itertools import count
from typing import Any

from jepsen.history import Repeated
from jepsen.workloads.handlers import echo
from jepsen.workloads.session import Session
from jepsen.workloads.workload import Workload

_CALLS_PER_TASK = 4


class Repeats(Workload):
    name = "repeats"
    threads = 1  # The order of one thread's calls is known.
    steps_per_s = 5
    submits_tasks = False
    exercises = ("repeats_merge",)
    format_version = 2

    def __init__(self) -> None:
        self._values = count()

    def step(self, session: Session) -> None:
        random, value = session.random, next(self._values)
        is_singleton = random.random() < 0.5
        task = f"{'singleton' if is_singleton else 'debounced'}{value // (2 * _CALLS_PER_TASK)}"
        # Each submission asks for an hour's delay, so only `max_delay` lets the task run.
        debounce = {"replace": True, "delay": 3600, "max_delay": 0.5}
        new = echo.new_task(value, random.choice([0, 0.3]))
        options: Any = {**new.options, **({"singleton": True} if is_singleton else debounce)}
        session.tasks.add(task)
        began_us, answer, stored = session.call(
            lambda client: client.submit(new.type, new.payload, id=task, **options)
        )
        joined = is_singleton and stored is not None and not stored.created
        session.recorder.record(Repeated(task, str(value), began_us, answer, joined))
