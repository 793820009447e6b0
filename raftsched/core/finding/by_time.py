"""Finds the candidates for a search that is sorted by time.

A *position* is a text that sorts in the search's order: the time, and then the id. It does for such
a search what the id does for others. So partitions' pages merge in the same way, and a page token
means the same before and after a split.
"""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from raftsched.core.finding import timelines
from raftsched.core.tasks.records import FINISHED, State, TaskRecord, decode_record
from raftsched.limits import LATEST_TIME_US, MIB
from raftsched.storage import keys
from raftsched.storage.interface import Store

if TYPE_CHECKING:
    from raftsched.core.tasks.queries import SearchTasks

POSITION_DIGITS = 15
# If the indexes by id leave at most this many tasks, reading and sorting them all is quickest.
FEW_TASKS = 2000
_FEW_BYTES = 8 * MIB
_SAMPLED = 200
# What it costs to rule a task out by its id or by an index, where reading its record costs 1.
_ID_COST, _INDEX_COST = 0.1, 0.3

# An id, its record unless the task has been ruled out, and the work that it took to reach it.
Candidate = tuple[str, bytes | None, float]
# The same, after its position.
Placed = tuple[str, str, bytes | None, float]


def position_of(search: "SearchTasks", task_id: str, record: TaskRecord) -> str:
    time_us = record.finished_us if search.is_by_finish else record.created_us
    return _position(search, time_us, task_id)


def sort_if_few(search: "SearchTasks", by_id: Iterator[Candidate]) -> list[Placed] | None:
    """The candidates past the search's start, in order. None if they are too many to read."""
    found, work, size = [], 0.0, 0
    for task_id, stored, cost in by_id:
        work, size = work + cost, size + len(stored or b"")
        if work > FEW_TASKS or size > _FEW_BYTES:
            return None
        if stored is not None:
            found.append((task_id, stored))
    placed = ((position_of(search, i, decode_record(stored)), i, stored, 0) for i, stored in found)
    return sorted(each for each in placed if each[0] > search.after)


def dead_letter_timelines(search: "SearchTasks") -> list[bytes]:
    """The timelines of a group, a key or a label that each list all the search's tasks."""
    if search.state is not State.FAILED or not search.is_by_finish:
        return []
    found = [timelines.of_label(search.tenant, *label) for label in search.labels]
    if search.keyed_only:
        found.append(timelines.of_key(search.tenant, search.id_prefix.partition("~")[0]))
    if search.error_group:
        found.append(timelines.of_group(search.tenant, search.error_group))
    return found


def candidates(store: Store, search: "SearchTasks") -> Iterator[Placed]:
    """Walks the best timeline. It reads a record only if the id and the indexes allow the task."""
    tenant, indexes = search.tenant, search.indexes_by_id()
    if narrow := dead_letter_timelines(search):
        chosen = [narrow[0] if len(narrow) == 1 else _sparsest(store, search, narrow)]
    elif search.is_by_finish:
        states = [search.state] if search.state else sorted(FINISHED)
        chosen = [timelines.finished(tenant, state) for state in states]
    else:
        chosen = [timelines.created(tenant)]
    for position in heapq.merge(*(_positions(store, search, each) for each in chosen)):
        task_id = position[POSITION_DIGITS:]
        if not search.allows_id(task_id):
            yield position, task_id, None, _ID_COST
        elif any(store.get(index + task_id.encode()) is None for index in indexes):
            yield position, task_id, None, _INDEX_COST
        else:
            stored = store.get(keys.task(tenant, task_id))
            assert stored is not None, "an index lists a task that is gone"
            yield position, task_id, stored, 1


def _sparsest(store: Store, search: "SearchTasks", choices: list[bytes]) -> bytes:
    """The timeline that ends soonest, or else gets furthest with the same number of tasks."""

    def reach(timeline: bytes) -> tuple[int, str]:
        sample = list(islice(_positions(store, search, timeline), _SAMPLED))
        return -len(sample), sample[-1] if sample else ""

    return max(choices, key=reach)


def _positions(store: Store, search: "SearchTasks", timeline: bytes) -> Iterator[str]:
    if search.is_by_finish:
        since_us, until_us = search.finished_since_us, search.finished_until_us
    else:
        since_us, until_us = search.created_since_us, search.created_until_us
    until_us = min(until_us or LATEST_TIME_US, (search.as_of_us or LATEST_TIME_US) + 1)
    if search.after:
        number = int(search.after[:POSITION_DIGITS], 16)
        if search.is_newest_first:
            until_us = min(until_us, LATEST_TIME_US - number + 1)
        else:
            since_us = max(since_us, number)
    walk = timelines.walk(store, timeline, since_us, until_us, backward=search.is_newest_first)
    for time_us, task_id in walk:
        if (position := _position(search, time_us, task_id)) > search.after:
            yield position


def _position(search: "SearchTasks", time_us: int, task_id: str) -> str:
    return f"{LATEST_TIME_US - time_us if search.is_newest_first else time_us:015x}{task_id}"
