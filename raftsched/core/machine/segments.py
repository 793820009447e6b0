"""Indexes that order keys by time, such as timers, ready tasks, leases and history.

An index is stored as *segments*. Each is one row that lists up to 250 keys with the same time, so a
batch of tasks costs one write. A *head* row holds the index's count and where to begin a scan.

A record names the segment that lists it, and is removed from that segment when its state changes.
So an index holds no stale entries, and its count is exact.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import filterfalse
from typing import Any

from msgspec import Struct, msgpack

from raftsched.limits import MIB
from raftsched.storage import keys
from raftsched.storage.interface import Store

MAX_SEGMENT_MEMBERS = 250
MAX_SEGMENT_BYTES = MIB  # of the payloads of the tasks that it lists

_NO_KEY = b"\xff"


class Segment(Struct, array_like=True, gc=False):
    members: list[bytes]
    # What the members share: a timer's lane, or a session's lease duration.
    tag: bytes | int
    # The largest member's size, so that work can be bounded without reading the records.
    member_bytes: int = 0


class Head(Struct, array_like=True, gc=False):
    """An index's summary: how many members it has, and where its first segment may be."""

    count: int = 0
    # No segment lies below this key. Scans start here, past the tombstones of finished work.
    floor: bytes = _NO_KEY
    # The lowest segment created since the floor last rose. The leader may not have seen it when it
    # planned a command, so that command must not raise the floor past it.
    lowest_new: bytes = _NO_KEY


_encode = msgpack.Encoder().encode
_decode_segment = msgpack.Decoder(Segment).decode
_decode_head = msgpack.Decoder(Head).decode


def read_head(store: Store, index: bytes) -> Head:
    stored = store.get(keys.HEADS + index)
    return Head() if stored is None else _decode_head(stored)


def read_heads(store: Store, prefix: bytes, after: bytes = b"") -> Iterator[tuple[bytes, Head]]:
    """The indexes that hold anything, among those whose names begin with the prefix."""
    start = keys.HEADS + max(prefix, after + b"\0")
    for key, stored in store.scan(start, keys.end_of(keys.HEADS + prefix)):
        yield key[1:], _decode_head(stored)


def read_segments(
    store: Store, index: bytes, through_ms: int | None = None
) -> Iterator[tuple[bytes, Segment]]:
    """An index's segments, earliest first."""
    head = read_head(store, index)
    start, left = head.floor, head.count
    end = keys.end_of(index) if through_ms is None else keys.segment(index, through_ms + 1)
    # A lane that workers keep up with has one segment, at its floor. Reading it saves a scan.
    if start < end and (stored := store.get(start)) is not None:
        segment = _decode_segment(stored)
        left -= len(segment.members)
        yield start, segment
        start += b"\0"
    if left and start < end:
        for key, stored in store.scan(start, end):
            yield key, _decode_segment(stored)


def first_segments(store: Store, index: bytes, through_ms: int | None, members: int) -> list[bytes]:
    """As many of an index's first segments as make one bounded step of work."""
    names, size = [], 0
    for key, segment in read_segments(store, index, through_ms):
        names.append(key)
        members -= len(segment.members)
        size += len(segment.members) * segment.member_bytes
        if members <= 0 or size >= MAX_SEGMENT_BYTES:
            break
    return names


@lru_cache(maxsize=1024)
def _capacity(member_bytes: int) -> int:
    return min(MAX_SEGMENT_MEMBERS, MAX_SEGMENT_BYTES // (member_bytes + 1) + 1)


class SegmentEdits:
    """One log entry's changes to the indexes."""

    def __init__(self, store: Store, serial: int) -> None:
        self._store = store
        self.serial = serial
        self.heads: dict[bytes, Head] = {}
        self.created: list[bytes] = []
        # Filled by `write_to`: each changed timer segment's key, lane and growth.
        self.timers: list[tuple[bytes, Any, int]] = []
        self._segments: dict[bytes, Segment] = {}
        self._stored_counts: dict[bytes, int] = {}
        self._filling: dict[tuple[bytes, int, bytes | int], tuple[bytes, Segment]] = {}

    def add(self, index: bytes, time_ms: int, tag: bytes | int, member: bytes, size: int) -> bytes:
        """List a key in an index. Returns its segment's key."""
        key, segment = self._with_room(index, time_ms, tag, size)
        segment.members.append(member)
        return key

    def add_all(
        self, index: bytes, time_ms: int, tag: bytes | int, members: list[bytes], size: int
    ) -> list[bytes]:
        """Like `add`, for many keys, of which none is larger than `size`."""
        if len(members) == 1:
            return [self.add(index, time_ms, tag, members[0], size)]
        segment_keys: list[bytes] = []
        while (done := len(segment_keys)) < len(members):
            key, segment = self._with_room(index, time_ms, tag, size)
            room = _capacity(segment.member_bytes) - len(segment.members)
            fitting = members[done : done + room]
            segment.members += fitting
            segment_keys += [key] * len(fitting)
        return segment_keys

    def members(self, key: bytes) -> list[bytes]:
        """A segment's members, to read or change; none if it is gone."""
        return (self._segments.get(key) or self._keep(key, self._store.get(key))).members

    def tag(self, key: bytes) -> bytes | int:
        return (self._segments.get(key) or self._keep(key, self._store.get(key))).tag

    def member_bytes(self, key: bytes) -> int:
        self.load([key])
        return self._segments[key].member_bytes

    def load(self, segment_keys: Iterable[bytes]) -> None:
        """Read segments ahead, all at once."""
        if wanted := [*filterfalse(self._segments.__contains__, segment_keys)]:
            for key, stored in zip(wanted, self._store.get_many(wanted), strict=True):
                self._keep(key, stored)

    def fire(self, timer_key: bytes) -> None:
        """Move a whole segment of timers to its lane."""
        if self.members(timer_key):
            segment = self._segments[timer_key]
            assert isinstance(segment.tag, bytes)
            ready = Segment(segment.members, b"", segment.member_bytes)
            self._create(segment.tag, keys.moved(timer_key, segment.tag), ready)
            segment.members = []

    def edited(self, prefix: bytes) -> dict[bytes, int]:
        """How much each index with this prefix has grown, among those that this entry has read."""
        growths: dict[bytes, int] = {}
        for key, segment in self._segments.items():
            if key.startswith(prefix):
                growth = len(segment.members) - self._stored_counts.get(key, 0)
                index = keys.index_of(key)
                growths[index] = growths.get(index, 0) + growth
        return growths

    def stored(self, index: bytes) -> Iterator[tuple[bytes, Segment]]:
        """The segments that an index had before this entry, earliest first, to read or change."""
        head = read_head(self._store, index)
        key, left = head.floor, head.count
        # Most keys have one segment, at the floor, and a scan costs far more than a read.
        later = self._keys_after(index, key)
        while left:
            self.load([key])
            left -= self._stored_counts[key]
            yield key, self._segments[key]
            key = next(later) if left else key

    def first(self, index: bytes, growth: int) -> bytes | None:
        """The key of an index's first segment, to which this also raises its floor.

        Use it only for a key's own lanes. The floors of other indexes move by `raise_floors`.
        """
        head = self._head(index)
        if not head.count + growth:
            return None
        self.skip_emptied(index)
        head.lowest_new = _NO_KEY
        return head.floor

    def skip_emptied(self, index: bytes) -> None:
        """Raise an index's floor to its first segment, whatever the leader has seen of it."""
        head = self._head(index)
        if not self.members(head.floor):
            old = next((key for key, segment in self.stored(index) if segment.members), _NO_KEY)
            new = (key for key in self.created if key.startswith(index) and self.members(key))
            head.floor = min(old, min(new, default=_NO_KEY))

    def raise_floors(self, taken: Iterable[bytes]) -> None:
        """Move floors past the emptied segments, which the leader saw as its indexes' first."""
        rest = sorted(taken)
        while rest:
            index = keys.index_of(rest[0])
            end = bisect_left(rest, keys.end_of(index))
            own, rest = rest[:end], rest[end:]
            floor = next(filter(self.members, own), own[-1])
            head = self._head(index)
            head.floor, head.lowest_new = min(floor, head.lowest_new), _NO_KEY

    def write_to(self, changes: dict[bytes, bytes | None]) -> None:
        stored_counts, index, head = self._stored_counts, b"\0", Head()
        for key, segment in self._segments.items():
            # A stored segment only ever shrinks, so the same count means the same members.
            if growth := len(segment.members) - stored_counts.get(key, 0):
                if not key.startswith(index):
                    head = self._head(index := keys.index_of(key))
                head.count += growth
                if index == keys.TIMERS:
                    self.timers.append((key, segment.tag, growth))
                changes[key] = _encode(segment) if segment.members else None
        for index, head in self.heads.items():
            changes[keys.HEADS + index] = _encode(head) if head.count else None

    def _keys_after(self, index: bytes, key: bytes) -> Iterator[bytes]:
        for later, _ in self._store.scan(key + b"\0", keys.end_of(index)):
            yield later

    def _keep(self, key: bytes, stored: bytes | None) -> Segment:
        segment = self._segments[key] = (
            Segment([], b"") if stored is None else _decode_segment(stored)
        )
        self._stored_counts[key] = len(segment.members)
        return segment

    def _with_room(
        self, index: bytes, time_ms: int, tag: bytes | int, size: int
    ) -> tuple[bytes, Segment]:
        """A segment that has room for at least one member of this size."""
        name = index, time_ms, tag
        if filling := self._filling.get(name):
            segment = filling[1]
            largest = size if size > segment.member_bytes else segment.member_bytes
            if len(segment.members) < _capacity(largest):
                segment.member_bytes = largest
                return filling
        self.serial += 1
        key, segment = keys.segment(index, time_ms, self.serial), Segment([], tag, size)
        filling = self._filling[name] = key, segment
        self._create(index, key, segment)
        return filling

    def _create(self, index: bytes, key: bytes, segment: Segment) -> None:
        self._segments[key] = segment
        self.created.append(key)
        head = self._head(index)
        if key < head.lowest_new:
            head.lowest_new = key
            if key < head.floor:
                head.floor = key

    def _head(self, index: bytes) -> Head:
        if (head := self.heads.get(index)) is None:
            head = self.heads[index] = read_head(self._store, index)
        return head
