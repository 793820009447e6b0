"""Reads of schedules and their runs. Each does a bounded amount of work."""

import heapq
from collections.abc import Iterator

from msgspec import Struct

from raftsched.core.machine.requests import Request
from raftsched.core.schedules import run_names
from raftsched.core.schedules.records import (
    ScheduleRecord,
    SkippedTicks,
    decode_definition,
    decode_schedule,
    decode_skip,
)
from raftsched.core.tasks import payloads
from raftsched.core.tasks.commands import TaskSnapshot
from raftsched.core.tasks.queries import MAX_EXAMINED, scan_children
from raftsched.core.tasks.records import State, decode_record
from raftsched.limits import ANSWER_BUDGET_BYTES
from raftsched.storage import keys
from raftsched.storage.interface import Store


class GetSchedule(Request[ScheduleRecord | None], tag="schedule"):
    tenant: str
    name: str


class LastRun(Struct, array_like=True):
    state: State
    tick_us: int
    finished_us: int
    error: str  # its first line


class SchedulePage(Struct, array_like=True):
    schedules: list[tuple[str, ScheduleRecord]]
    examined_through: str | None  # None when nothing is left
    # These are by name, and lack what has been swept. Release 0.1.0 sends neither.
    last_runs: dict[str, LastRun] = {}
    last_skips: dict[str, SkippedTicks] = {}


class ListSchedules(Request[SchedulePage], tag="schedules"):
    tenant: str
    limit: int
    after: str = ""
    name_prefix: str = ""
    source: str = ""


class RunPage(Struct, array_like=True):
    runs: list[tuple[TaskSnapshot | None, SkippedTicks | None]]  # one of the two in each
    examined_through: str | None


class ListRuns(Request[RunPage], tag="runs"):
    """Lists runs and skips by tick, including those of deleted schedules with the same name."""

    tenant: str
    name: str
    limit: int
    after: str = ""
    since_us: int = 0
    newest_first: bool = False

    @property
    def since_format(self) -> int:
        return 2 if self.newest_first else 1


ScheduleQuery = GetSchedule | ListSchedules | ListRuns


def read_schedule(store: Store, key: bytes) -> ScheduleRecord | None:
    stored = store.get(key)
    return None if stored is None else decode_schedule(stored)


def list_schedules(store: Store, query: ListSchedules, now_us: int) -> SchedulePage:
    prefix = keys.schedule(query.tenant, query.name_prefix)
    start = max(prefix, keys.schedule(query.tenant, query.after + "\0"))
    page, size = SchedulePage([], None), 0
    for examined, (key, stored) in enumerate(store.scan(start, max(start, keys.end_of(prefix))), 1):
        name, schedule = keys.id_of(key), decode_schedule(stored)
        source = decode_definition(schedule.definition).source
        if query.source in ("", source, source.partition(":")[0] + ":"):
            page.schedules.append((name, schedule))
            if schedule.last_run and (run := store.get(keys.run(key, schedule.last_run))):
                page.last_runs[name] = _last_run(run, now_us)
                size += len(run)
            if schedule.open_skip and (skip := store.get(schedule.open_skip)):
                page.last_skips[name] = decode_skip(skip)
        size += len(stored)
        is_full = len(page.schedules) == query.limit or size >= ANSWER_BUDGET_BYTES
        if is_full or examined == MAX_EXAMINED:
            page.examined_through = name
            break
    return page


def _last_run(stored: bytes, now_us: int) -> LastRun:
    run = decode_record(stored)
    error = run.error.partition("\n")[0]
    return LastRun(run.state_at(now_us), run.sent_due_us, run.finished_us, error)


def list_runs(store: Store, query: ListRuns, now_us: int) -> RunPage:
    key = keys.schedule(query.tenant, query.name)
    start, end = run_names.stamp(query.since_us), run_names.AFTER_ALL
    if query.newest_first:
        walk, end = _scan_children_back, min(end, query.after.encode() or end)
    else:
        walk, start = scan_children, max(start, query.after.encode() + b"\0")

    def scan(prefix: bytes, is_skip: bool) -> Iterator[tuple[bytes, bool, bytes]]:
        rows = walk(store, prefix, prefix + start, prefix + end)
        return ((each[len(prefix) :], is_skip, stored) for each, stored in rows)

    page, size = RunPage([], None), 0
    # The scan of tasks begins first, since it may write held changes to the store.
    tasks, skips = scan(keys.run(key, b""), False), scan(keys.skip(key, b""), True)
    for run, is_skip, stored in heapq.merge(tasks, skips, reverse=query.newest_first):
        if is_skip:
            page.runs.append((None, decode_skip(stored)))
        else:
            task_key, task = keys.run(key, run), decode_record(stored)
            size += task.apart_bytes
            task = payloads.whole(store, task_key, task)
            page.runs.append(
                (TaskSnapshot(keys.id_of(task_key), task.state_at(now_us), task), None)
            )
        size += len(stored)
        if len(page.runs) == query.limit or size >= ANSWER_BUDGET_BYTES:
            page.examined_through = run.decode()
            break
    return page


def _scan_children_back(
    store: Store, prefix: bytes, start: bytes, end: bytes
) -> Iterator[tuple[bytes, bytes]]:
    """What `scan_children` gives, from the last key to the first."""
    while start < end:
        for key, value in store.scan_back(start, end):
            name, is_deeper, _ = key[len(prefix) :].partition(b"~")
            if is_deeper:
                end = prefix + name + b"~"
                break
            yield key, value
        else:
            return
