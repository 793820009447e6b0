"""A workload of short schedules with every misfire and overlap rule, changed as they run."""

import itertools
import time
from collections.abc import Iterator

from jepsen.history import Declared, Event, Listed, Requested
from jepsen.recorder import now_us
from jepsen.rig.processes import wait_for
from jepsen.workloads.handlers import work
from jepsen.workloads.session import Session, due_in_us, instant
from jepsen.workloads.workload import Workload
from raftsched import Client, Misfire, NotFound, Overlap, RunCause, ScheduleOptions, ScheduleState
from raftsched.limits import SECOND_US
from raftsched.timing.cluster_time import AGREEMENT_US

# Each rule, with the time between its ticks.
RULES = [
    (ScheduleOptions(every=0.5), SECOND_US // 2),
    (ScheduleOptions(cron="* * * * * *"), SECOND_US),
]
LIFE_US = 6 * SECOND_US


class Schedules(Workload):
    name = "schedules"
    threads = 1
    steps_per_s = 1.5
    exercises = ("one_per_tick", "no_overlap")
    submits_tasks = False

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._declared: dict[str, ScheduleOptions] = {}
        self._last_us = 0

    def step(self, session: Session) -> None:
        random = session.random
        if not self._declared or random.random() < 0.4:
            self._declare(session)
            return
        name = random.choice(list(self._declared)[-4:])
        random.choice([_pause, _update, _trigger, _backfill])(session, name, self._declared[name])

    def read_back(self, client: Client, settle_s: float) -> Iterator[Event]:
        def have_ended() -> bool:
            is_active = (
                each.state is ScheduleState.ACTIVE or each.backfill_time
                for each in client.schedules()
            )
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
        rule, every_us = random.choice(RULES)
        first_us = due_in_us(0.5)
        first_us += -first_us % every_us
        self._last_us = last_us = first_us + LIFE_US
        # The first schedule forbids overlap, so that even a short run gives `no_overlap` a case.
        overlap = random.choice(list(Overlap)) if self._declared else Overlap.QUEUE
        self._declared[name] = options = rule | ScheduleOptions(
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
            Declared(name, now_us(), answer, first_us, last_us, every_us, may_overlap)
        )


def _pause(session: Session, name: str, _: ScheduleOptions) -> None:
    session.call(lambda client: client.pause_schedule(name))
    time.sleep(session.random.uniform(0, 1))
    session.call(lambda client: client.resume_schedule(name))


def _update(session: Session, name: str, options: ScheduleOptions) -> None:
    payload = {"duration_s": session.random.random()}

    def put(client: Client) -> None:
        # Naming the version keeps this from creating a schedule that was never stored.
        version = client.get_schedule(name).version
        client.put_schedule(name, work.name, payload, expected_version=version, **options)

    session.call(put)


def _trigger(session: Session, name: str, _: ScheduleOptions) -> None:
    answer = session.call(lambda client: client.trigger_schedule(name))[1]
    session.recorder.record(Requested(name, answer, RunCause.TRIGGER))


def _backfill(session: Session, name: str, options: ScheduleOptions) -> None:
    """Backfill the ticks of the schedule's first second, once those are surely past."""
    start = options["start"]
    assert start is not None
    first_us = round(start.timestamp() * SECOND_US)
    last_us = first_us + SECOND_US
    # The cluster's time may follow a clock that is a little behind.
    if now_us() > last_us + AGREEMENT_US + SECOND_US:
        answer = session.call(lambda c: c.backfill_schedule(name, start, instant(last_us)))[1]
        session.recorder.record(Requested(name, answer, RunCause.BACKFILL, first_us, last_us))
