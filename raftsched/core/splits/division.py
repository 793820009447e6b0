"""Copies a partition's state into two new stores, in bounded steps, while the state keeps changing.

The copy walks the keys in order, and copies again whatever is written behind it. The halves that
result depend only on the state at the end. So every replica gets the same bytes, whenever it began
and however its steps fell.
"""

from collections.abc import Iterator
from contextlib import suppress

from msgspec import ValidationError, msgpack, structs

from raftsched.core.catalog.cluster_map import Split
from raftsched.core.finding import timelines
from raftsched.core.limits.keyed.records import KeyedQueue, decode_queue, decode_state
from raftsched.core.machine.segments import read_head
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.monitoring.forecast_counters import DeadLetterArrivals
from raftsched.core.splits import rows
from raftsched.core.splits.half import Half, decode_segment
from raftsched.core.tasks.bulk import BulkStep
from raftsched.core.tasks.counters import Holdings
from raftsched.core.tasks.records import State
from raftsched.limits import KIB
from raftsched.storage import keys
from raftsched.storage.interface import Changes, Store

STEP_ROWS = 400
STEP_BYTES = 128 * KIB

_END = b"\xff"
_NOT_COPIED = rows.RECOUNTED | rows.BY_QUEUE
_HEAD = keys.HEADS[0]


class Division:
    """Fills two empty stores. It follows `whole` until it is closed."""

    def __init__(self, whole: WriteBack, split: Split, parent: Store, child: Store) -> None:
        self._whole = whole
        self._split = split
        self._halves = self._parent, self._child = Half(parent), Half(child)
        self._cursor = b""  # The keys below it have been copied.
        self._behind: dict[bytes, bytes | None] = {}  # Those among them that have changed since.
        self._keyless: set[bytes] = set()  # the rows of the state that tasks without a key share
        self._tasks_copied = 0
        self._tasks = sum(sum(msgpack.decode(each)) for _, each in _under(whole, keys.COUNTS))
        whole.on_drain = self._note

    @property
    def is_complete(self) -> bool:
        """Whether only the latest writes are left to copy."""
        return self._cursor == _END

    @property
    def percent(self) -> int:
        return 100 if self.is_complete else min(100 * self._tasks_copied // (self._tasks + 1), 99)

    def close(self) -> None:
        self._whole.on_drain = None

    def step(self) -> None:
        """Copies the writes since the last step, and the next rows."""
        self._whole.drain()
        behind, self._behind = self._behind, {}
        for key, value in behind.items():
            self._copy(key, value, is_new=False)
        if not self.is_complete:
            self._copy_next_rows()
        for half in self._halves:
            half.end_step(self._whole)

    def finish(self, childs_position: bytes) -> None:
        """The last step, once the state is sealed. It takes time for each queue, not each task."""
        assert self.is_complete
        self.step()
        for half in self._halves:
            for row in sorted(self._keyless):
                self._drop_empty_turns(half, row)
            half.store.write(dict(self._rows_of_queues(half)))
        self._parent.store.write({keys.SEALED: None, keys.LAST_SPLIT: msgpack.encode(self._split)})
        self._child.store.write(
            {keys.SEALED: None, keys.LAST_SPLIT: None, keys.POSITION: childs_position}
        )

    def _note(self, changes: Changes) -> None:
        cursor = self._cursor
        self._behind.update({key: value for key, value in changes.items() if key < cursor})

    def _copy_next_rows(self) -> None:
        size = 0
        for count, (key, value) in enumerate(self._whole.scan(self._cursor, _END), 1):
            self._copy(key, value, is_new=True)
            self._tasks_copied += key.startswith(keys.TASKS)
            if count == STEP_ROWS or (size := size + len(value)) >= STEP_BYTES:
                self._cursor = key + b"\0"
                return
        self._cursor = _END

    def _copy(self, key: bytes, value: bytes | None, *, is_new: bool) -> None:
        kind = key[0]
        if kind in rows.SEGMENTS:
            for half, part in zip(self._halves, self._divide_segment(key, value), strict=True):
                half.put(key, part, is_new=is_new)
        elif kind in rows.TIMELINES:
            for half, part in zip(self._halves, self._divide_lines(key, value), strict=True):
                half.put(key, part, is_new=is_new)
        elif kind == _HEAD:
            for half in self._halves:
                half.touch_head(key[1:])
        elif kind in rows.PARENTS:
            self._parent.put(key, value, is_new=is_new)
        elif kind in _NOT_COPIED:
            return
        elif (slot := rows.slot_of_row(key)) is not None:
            self._halves[slot >= self._split.middle_slot].put(key, value, is_new=is_new)
        else:
            self._parent.put(key, value)
            self._child.put(key, _uncounted(value) if value and rows.is_bulk_step(key) else value)
            if key.startswith(keys.KEY_STATES):
                self._keyless.add(key)

    def _divide_segment(self, key: bytes, value: bytes | None) -> list[bytes | None]:
        if value is None:
            return [None, None]
        segment, middle = decode_segment(value), self._split.middle_slot
        slots = [(member, rows.slot_of_member(key, member)) for member in segment.members]
        lower = [member for member, slot in slots if slot is None or slot < middle]
        upper = [member for member, slot in slots if slot is None or slot >= middle]
        return [
            msgpack.encode(structs.replace(segment, members=members)) if members else None
            for members in (lower, upper)
        ]

    def _divide_lines(self, key: bytes, value: bytes | None) -> list[bytes | None]:
        parts: tuple[list[bytes], list[bytes]] = [], []
        for line in (value or b"").splitlines():
            parts[rows.slot_of_line(key, line) >= self._split.middle_slot].append(line)
        return [*map(timelines.row_of, parts)]

    def _drop_empty_turns(self, half: Half, row: bytes) -> None:
        """Takes a lane of tasks without a key out of line, if the other half got all of them."""
        if (stored := half.store.get(row)) is None:
            return
        state = decode_state(stored)
        for lane in [each for each in state.turns if not read_head(half.store, each).count]:
            if (turn := state.turns.pop(lane)) and (listing := half.store.get(turn)):
                (segment := decode_segment(listing)).members.remove(lane)
                half.put(turn, msgpack.encode(segment) if segment.members else None)
        half.put(row, msgpack.encode(state) if state.turns else None)
        half.end_step(self._whole)

    def _rows_of_queues(self, half: Half) -> Iterator[tuple[bytes, bytes]]:
        for key, stored in _under(self._whole, keys.KEYED_QUEUES):
            queue = decode_queue(stored)
            queue.ready = half.keyed_ready[keys.parts_of_keyed_queue(key)]
            if queue != KeyedQueue():
                yield key, msgpack.encode(queue)
        for key, stored in _under(self._whole, keys.RUN_TIMES):
            if half.store.get(keys.COUNTS + key[1:]) is not None:
                yield key, stored
        for key, stored in _under(self._whole, keys.DEAD_LETTERS):
            if _has_dead_letters(half, key):
                arrivals = msgpack.decode(stored, type=DeadLetterArrivals)
                # Alerts add up the partitions' arrivals, so only one half keeps the count.
                if half is self._child and _has_dead_letters(self._parent, key):
                    arrivals = structs.replace(arrivals, count=0)
                yield key, msgpack.encode(arrivals)


def stored_bytes(store: Store) -> int:
    """About how much room a copy needs: what the tenants' quotas count, before compression."""
    found = _under(store, keys.HOLDINGS)
    return sum(msgpack.decode(stored, type=Holdings).stored_bytes for _, stored in found)


def _under(store: Store, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
    return store.scan(prefix, keys.end_of(prefix))


def _has_dead_letters(half: Half, arrivals_key: bytes) -> bool:
    counts = half.store.get(keys.COUNTS + arrivals_key[1:])
    return counts is not None and msgpack.decode(counts)[State.FAILED] > 0


def _uncounted(remembered: bytes) -> bytes:
    """A bulk step as the child repeats it: just as far, with its counts left to the parent."""
    with suppress(ValidationError):  # A caller's own request id may look like a step's.
        step = msgpack.decode(remembered, type=BulkStep)
        return msgpack.encode(structs.replace(step, changed=0, skipped=0, refusals=[]))
    return remembered
