"""Short-lived schedules with every misfire and overlap rule, some updated or paused under way."""

import itertools
import time
from collections.abc import Iterator

from jepsen.history import Declared, Event, Listed
from jepsen.recorder import now_us
from jepsen.rig.processes import wait_for
from jepsen.workloads.handlers import work
from jepsen.workloads.session import Session, due_in_us, instant
from jepsen.workloads.workload import Workload
from raftsched import Client, Misfire, NotFound, Overlap, ScheduleOptions, ScheduleState
from raftsched.limits import SECOND_US

EVERY_US = SECOND_US // 2
TICKS = 12


class Schedules(Workload):
    name = "schedules"
    threads = 1
    steps_per_s = 1
    exercises = ("one_per_tick", "no_overlap")

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._declared: dict[str, ScheduleOptions] = {}
        self._last_us = 0

    def step(self, session: Session) -> None:
        random = session.random
        if not self._declared or random.random() < 0.6:
            self._declare(session)
            return
        name = random.choice(list(self._declared)[-3:])
        if random.random() < 0.5:
            session.call(lambda client: client.pause_schedule(name))
            time.sleep(random.uniform(0, 1))
            session.call(lambda client: client.resume_schedule(name))
        else:
            payload, options = {"duration_s": random.random()}, self._declared[name]
            session.call(lambda client: _update(client, name, payload, options))

    def read_back(self, client: Client, settle_s: float) -> Iterator[Event]:
        def have_ended() -> bool:
            is_active = (each.state is ScheduleState.ACTIVE for each in client.schedules())
            return now_us() > self._last_us + SECOND_US and not any(is_active)

        wait_for(have_ended, settle_s, 0.25)
        for name in self._declared:
            try:
                created_us = round(client.get_schedule(name).create_time.timestamp() * SECOND_US)
                yield Listed.of(name, list(client.schedule_runs(name)), created_us)
            except NotFound:
                yield Listed(name, exists=False)

    def _declare(self, session: Session) -> None:
        random, name = session.random, f"recurring{next(self._numbers)}"
        first_us = due_in_us(0.5)
        self._last_us = last_us = first_us + (TICKS - 1) * EVERY_US
        # The first never overlaps, so that even a short run has that to judge.
        overlap = random.choice(list(Overlap)) if self._declared else Overlap.QUEUE
        self._declared[name] = options = ScheduleOptions(
            every=EVERY_US / SECOND_US,
            start=instant(first_us),
            end=instant(last_us),
            misfire=random.choice(list(Misfire)),
            misfire_grace=random.choice([0.5, 60]),
            overlap=overlap,
        )
        payload = {"duration_s": random.choice([0, 0.3, 0.7])}
        _, answer, _ = session.call(
            lambda client: client.put_schedule(name, work.name, payload, **options)
        )
        may_overlap = overlap is Overlap.ALLOW
        session.recorder.record(
            Declared(name, now_us(), answer, first_us, last_us, EVERY_US, may_overlap)
        )


def _update(client: Client, name: str, payload: object, options: ScheduleOptions) -> None:
    """Naming the version keeps this from creating a schedule that was never stored."""
    version = client.get_schedule(name).version
    client.put_schedule(name, work.name, payload, expected_version=version, **options)
