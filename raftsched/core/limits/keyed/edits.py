"""Tracks the keys that one log entry touches, and puts each back in line at the entry's end."""

from collections.abc import Callable

from msgspec import msgpack

from raftsched.core.catalog.settings import Limits
from raftsched.core.limits.keyed.records import (
    NO_KEY,
    KeyedQueue,
    KeyState,
    decode_queue,
    decode_state,
    read_queue,
)
from raftsched.core.machine.segments import SegmentEdits
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.tasks.spec import Lane, Spec
from raftsched.limits import LATEST_TIME_US
from raftsched.storage import keys
from raftsched.timing.clock import ceil_ms

KeyName = tuple[str, str, str]  # tenant, queue, key

_NO_LIMITS = Limits()


class KeyEdits:
    def __init__(self, store: WriteBack, segments: SegmentEdits) -> None:
        self._store = store
        self._segments = segments
        self._queues: dict[tuple[str, str], KeyedQueue] = {}
        self._changed_queues: dict[tuple[str, str], None] = {}
        self._states: dict[KeyName, KeyState] = {}

    def queue(self, tenant: str, queue: str, *, to_change: bool = False) -> KeyedQueue:
        if (found := self._queues.get((tenant, queue))) is None:
            found = self._queues[tenant, queue] = read_queue(self._store, tenant, queue)
        if to_change:
            self._changed_queues[tenant, queue] = None
        return found

    def has_limits(self, spec: Spec) -> bool:
        queue = self._queues.get((spec.tenant, spec.queue)) or self._store.decoded(
            keys.keyed_queue(spec.tenant, spec.queue), decode_queue
        )
        return queue is not None and bool(queue.limits)

    def limits(self, tenant: str, queue: str, key: str) -> Limits:
        return _NO_LIMITS if key == NO_KEY else self.queue(tenant, queue).limits

    def state(self, tenant: str, queue: str, key: str) -> KeyState:
        """A key's state, to read or change. Reading it is enough to have its turns recomputed."""
        if (state := self._states.get((tenant, queue, key))) is None:
            stored = self._store.get(row := keys.key_state(tenant, queue, key))
            state = KeyState() if stored is None else decode_state(stored)
            if state.segment:
                if row in (listed := self._segments.members(state.segment)):
                    listed.remove(row)
                    state.segment = b""
                else:
                    state = KeyState()  # This entry has swept it.
            self._states[tenant, queue, key] = state
        return state

    def stored_states(self, start: bytes, end: bytes, most: int) -> list[bytes]:
        return [row for (row, _), _ in zip(self._store.scan(start, end), range(most), strict=False)]

    def write(self, put: Callable[[bytes, bytes | None], None], now_us: int) -> None:
        """Call this before the segments are written."""
        edited = self._segments.edited(keys.KEY_LANES)
        if not (edited or self._states or self._changed_queues):
            return
        for index, growth in edited.items():
            lane = Lane.of(index)
            self.state(lane.tenant, lane.queue, lane.key).turns.setdefault(index, b"")
            self.queue(lane.tenant, lane.queue, to_change=True).ready += growth
        for name, state in self._states.items():
            row, limits = keys.key_state(*name), self.limits(*name)
            for index in list(state.turns):
                first = self._segments.first(index, edited.get(index, 0))
                self._update_turn(state, index, first, limits, now_us)
            is_kept = self._is_kept(row, state, limits, now_us)
            put(row, msgpack.encode(state) if is_kept else None)
        for tenant, name_of_queue in self._changed_queues:
            queue = self._queues[tenant, name_of_queue]
            is_kept = queue != KeyedQueue()
            put(keys.keyed_queue(tenant, name_of_queue), msgpack.encode(queue) if is_kept else None)

    def _update_turn(
        self, state: KeyState, index: bytes, first: bytes | None, limits: Limits, now_us: int
    ) -> None:
        """Put a key's lane in line for when it may next start a task, or take it out of line."""
        now_ms, turn_ms = ceil_ms(now_us), None
        if first is not None and not 0 < limits.max_running <= state.running:
            turn_ms = max(now_ms, keys.time_ms_of(first))
            if limits.rate and state.bucket:
                state.bucket.refill(limits.rate, now_us)
                turn_ms = max(turn_ms, _ms(state.bucket.time_of(limits.rate, 1)))
        if filed := state.turns[index]:
            if max(keys.time_ms_of(filed), now_ms) == turn_ms:
                return  # It keeps its place in the line.
            self._segments.members(filed).remove(index)
        if first is None:
            del state.turns[index]
        elif turn_ms is None:
            state.turns[index] = b""
        else:
            state.turns[index] = self._segments.add(keys.line_of(index), turn_ms, b"", index, 0)

    def _is_kept(self, row: bytes, state: KeyState, limits: Limits, now_us: int) -> bool:
        """Whether a key's state must be stored. An idle key's is kept until its bucket is full."""
        if limits.rate is None:
            state.bucket = None
        if state.turns or state.running:
            return True
        if limits.rate is None or state.bucket is None:
            return False
        full_us = state.bucket.time_of(limits.rate, limits.rate.burst)
        if full_us <= now_us:
            return False
        # Whole seconds, so that many keys share a segment.
        sweep_ms = (_ms(full_us) // 1000 + 1) * 1000
        state.segment = self._segments.add(keys.HISTORY, sweep_ms, b"", row, 0)
        return True


def _ms(time_us: int) -> int:
    return ceil_ms(min(time_us, LATEST_TIME_US))
