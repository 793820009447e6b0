"""Gives tasks their ranks, and notes the moves that `places.py` must look at after a command."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec import msgpack

from raftsched.core.machine.write_back import WriteBack
from raftsched.core.ordering.records import RANK_BYTES, OrderedQueue, decode_queue
from raftsched.core.tasks.records import FINISHED, State, TaskRecord
from raftsched.core.tasks.spec import Spec, decode_spec
from raftsched.storage import keys

KeyName = tuple[str, str, str]  # tenant, queue, key
Moves = dict[tuple[bytes, bytes], None]  # each a task's storage key, and the rank that it had

_LAST_SERIAL = b"\xff" * 8


def is_subject(record: TaskRecord, spec: Spec) -> bool:
    """Whether an ordered queue would order this task. A child runs within its parent's turn."""
    return spec.keyed and (record.links is None or not record.links.depth)


def _has_work_left(record: TaskRecord) -> bool:
    return record.state not in FINISHED or record.state is State.FAILED


class OrderEdits:
    __slots__ = ("_changed", "_now_us", "_queues", "_store", "added", "moved")

    def __init__(self, store: WriteBack, now_us: int) -> None:
        self._store = store
        self._now_us = now_us
        self._queues: dict[tuple[str, str], OrderedQueue] = {}
        self._changed: dict[tuple[str, str], None] = {}
        self.moved: defaultdict[KeyName, Moves] = defaultdict(dict)
        # The places that this entry has made, each with its task's id. A scan does not see them.
        self.added: defaultdict[KeyName, dict[bytes, str]] = defaultdict(dict)

    def queue(self, tenant: str, queue: str, *, to_change: bool = False) -> OrderedQueue:
        if (found := self._queues.get((tenant, queue))) is None:
            stored = self._store.decoded(keys.ordered_queue(tenant, queue), bytes)
            found = OrderedQueue() if stored is None else decode_queue(stored)
            self._queues[tenant, queue] = found
        if to_change:
            self._changed[tenant, queue] = None
        return found

    def forget(self, tenant: str, queue: str) -> None:
        self._queues[tenant, queue], self._changed[tenant, queue] = OrderedQueue(), None

    def is_ordered(self, spec: Spec) -> bool:
        return spec.keyed and self.queue(spec.tenant, spec.queue).is_ordered

    def note(self, key: bytes, record: TaskRecord, spec: Spec) -> bool:
        """Note that a task is moving. Returns whether its queue orders it."""
        is_ordered = self.is_ordered(spec) and is_subject(record, spec)
        if is_ordered and not record.rank:
            record.rank = self._rank_for(record, spec)
        if record.rank and spec.keyed:
            self.moved[spec.tenant, spec.queue, keys.root_of(key)][key, record.rank] = None
        return is_ordered

    def note_all(self, tasks: list[tuple[bytes, TaskRecord]], spec: Spec) -> None:
        is_ordered = self.is_ordered(spec)
        for key, record in tasks:
            if is_ordered or record.rank:
                self.note(key, record, spec)

    def note_deleted(self, key: bytes, record: TaskRecord, spec: Spec) -> None:
        if record.rank and _has_work_left(record):
            self.note(key, record, spec)

    def note_stopping(self, key: bytes, record: TaskRecord, spec: Spec) -> None:
        """Note a cancelled attempt, by its own spec. A task without a rank may have replaced it."""
        if is_subject(record, spec):
            self.note(key, record, spec)
            self.moved[spec.tenant, spec.queue, keys.root_of(key)][key, record.rank] = None

    def hand_over(self, key: bytes, old: TaskRecord, new: TaskRecord) -> None:
        """Give a replacement the rank of a task that had work left, or that others depend on."""
        spec = decode_spec(old.spec)
        self.note(key, old, spec)
        if (_has_work_left(old) and decode_spec(new.spec).queue == spec.queue) or (
            old.links is not None and old.links.dependents
        ):
            new.rank = old.rank

    def is_unsorted(self, key: bytes, record: TaskRecord, spec: Spec) -> bool:
        """Whether a task that is about to start must first be sorted among its key's backlog."""
        if not (self.is_ordered(spec) and is_subject(record, spec)):
            return False
        return not self.queue(spec.tenant, spec.queue).is_sorted(spec.tenant, keys.root_of(key))

    def stored(self, start: bytes, end: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The rows in a range, as they were before this entry."""
        return self._store.scan(start, end)

    def write(self, put: Callable[[bytes, bytes | None], None]) -> None:
        for name in self._changed:
            queue = self._queues[name]
            is_kept = queue != OrderedQueue()
            put(keys.ordered_queue(*name), msgpack.encode(queue) if is_kept else None)

    def _rank_for(self, record: TaskRecord, spec: Spec) -> bytes:
        queue = self.queue(spec.tenant, spec.queue, to_change=True)
        latest = queue.next_us(self._now_us).to_bytes(RANK_BYTES)
        if record.generation > 1 and record.links is not None and record.links.dependents:
            # It replaced a task without a rank, whose dependents may be anywhere in the order.
            return bytes(2 * RANK_BYTES) + latest
        if not record.stored_bytes:
            return latest
        # The task is older than the setting. Those of one call have the same time, and only the
        # segments that list them still know their order. One that has left its segment was at the
        # front, unless it has waited for other tasks.
        serial = bytes(8) if record.attempts else record.segment[-8:].rjust(8, b"\0")
        if record.links is not None and record.links.join is not None:
            serial = _LAST_SERIAL
        return min(record.created_us, queue.switched_us).to_bytes(RANK_BYTES) + serial + latest
