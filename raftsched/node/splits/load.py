"""Watches a partition's size and writes on its leader, and finds out whether a split would help.

A key's tasks all have one slot, so no split can part them.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from itertools import islice

from msgspec import msgpack

from raftsched.core.machine.entry import Applied
from raftsched.core.splits.rows import BY_ID, root_of_row, slot_of_root
from raftsched.core.tasks.counters import Holdings
from raftsched.limits import MIB
from raftsched.node.messages import Load, OneKey
from raftsched.node.replication.group import Group
from raftsched.node.splits.splitter import last_child_of
from raftsched.storage import keys

CHECK_S = 5
HOT_WRITES_PER_S = 1000
SAMPLE_EVERY = 17  # A prime, so that it does not fall in step with a batch's size.
# Finding the largest key reads all the rows, in steps that take about a tenth of the time.
SCAN_ROWS = 500
SCAN_BYTES = MIB
SCAN_REST_S = 0.01
RESCAN_S = 3600


class LoadWatch:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._writes = 0
        self._sampled: Counter[bytes] = Counter()  # writes, by tenant and root
        self.load = Load(last_child_of(group), self._stored_bytes())

    def observe(self, applied: Applied) -> None:
        if (first := -self._writes % SAMPLE_EVERY) < len(applied.tasks):
            self._sampled.update(map(root_of_row, islice(applied.tasks, first, None, SAMPLE_EVERY)))
        self._writes += len(applied.tasks)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        largest: OneKey | None = None
        scanned_bytes, scanned_at = 0, 0.0
        while True:
            self._writes, self._sampled, began = 0, Counter(), loop.time()
            await asyncio.sleep(CHECK_S)
            hot_key, size = self._hot_key(loop.time() - began), self._stored_bytes()
            limit = self._group.host.topology.map.policy.size_limit
            load = Load(self.load.last_child, size, hot_key)
            if size <= limit:
                self.load, scanned_bytes = load, 0
                if not self._writes and self._group.replica.is_quiet:
                    await self._group.woke.wait()  # A new limit ends the quiet too.
                continue
            if abs(size - scanned_bytes) > limit // 4 or loop.time() > scanned_at + RESCAN_S:
                largest = await self._largest_key()
                scanned_bytes, scanned_at = size, loop.time()
            # It is worth splitting only if the other keys would half fill a partition themselves.
            if largest is None or size * (100 - largest.percent) // 100 > limit // 2:
                load.split_above_bytes = limit
            else:
                load.large_key = largest
            self.load = load

    def _stored_bytes(self) -> int:
        rows = self._group.store.scan(keys.HOLDINGS, keys.end_of(keys.HOLDINGS))
        return sum(msgpack.decode(row, type=Holdings).stored_bytes for _, row in rows)

    def _hot_key(self, elapsed_s: float) -> OneKey | None:
        if self._writes < HOT_WRITES_PER_S * elapsed_s:
            return None
        [(root, count)] = self._sampled.most_common(1)
        total = self._sampled.total()
        return _one_key(root, count, total) if 2 * count > total else None

    async def _largest_key(self) -> OneKey | None:
        """The key whose slot has the most bytes. Counting by slot keeps the memory bounded."""
        sizes: Counter[int] = Counter()
        leading: dict[int, tuple[bytes, int]] = {}  # Boyer and Moore's majority vote, in each slot
        async for key, size in self._row_sizes():
            root = root_of_row(key)
            sizes[slot := slot_of_root(root)] += size
            candidate, lead = leading.get(slot, (root, 0))
            lead += size if root == candidate else -size
            leading[slot] = (candidate, lead) if lead >= 0 else (root, -lead)
        if not sizes:
            return None
        [(slot, size)] = sizes.most_common(1)
        return _one_key(leading[slot][0], size, sizes.total())

    async def _row_sizes(self) -> AsyncIterator[tuple[bytes, int]]:
        for kind in sorted(BY_ID):
            start, end = bytes([kind]), bytes([kind + 1])
            while step := _first_sizes(self._group.store.scan(start, end)):
                for row in step:
                    yield row
                start = step[-1][0] + b"\0"
                await asyncio.sleep(SCAN_REST_S)


def _first_sizes(rows: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, int]]:
    sizes, total = [], 0
    for key, value in islice(rows, SCAN_ROWS):
        sizes.append((key, len(key) + len(value)))
        if (total := total + len(value)) >= SCAN_BYTES:
            break
    return sizes


def _one_key(root: bytes, part: int, whole: int) -> OneKey:
    tenant, _, key = root.decode().partition("\0")
    return OneKey(tenant, key, 100 * part // whole)
