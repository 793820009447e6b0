"""Weighted fair sharing: whose task goes next when there are too few workers or permits.

Tenants take turns by weight, and so do a tenant's queues. Within a queue the highest priority goes
first, and within a priority the task types take turns by weight.

Each contender has a virtual time, which each of its tasks advances by 1 / weight, and the earliest
goes next. One that was idle rejoins at the others' time, so it cannot save up credit.
"""

import heapq
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

# Past this many, all virtual times are reset, so that departed contenders do not leak memory.
MAX_REMEMBERED = 20_000


class WorkClass(NamedTuple):
    tenant: str
    queue: str
    priority: int
    type: str


Path = tuple[Any, ...]  # a prefix of a WorkClass, such as (tenant, queue)

_DEPTH = len(WorkClass._fields)
_PRIORITY_DEPTH = 1 + WorkClass._fields.index("priority")


class Rotation:
    """Holds the virtual times, so that shares stay fair from one call of `deal` to the next."""

    def __init__(self, weight_of: Callable[[Path], int]) -> None:
        self._weight_of = weight_of
        self._times: dict[Path, float] = {}
        self._floors: dict[Path, float] = {}  # the earliest time among a path's children

    def deal(self, classes: Iterable[WorkClass], give: Callable[[WorkClass], int | None]) -> None:
        """Call `give` for each class of work in fair order, until it returns None or all are done.

        `give` returns how many tasks the class took. Zero drops the class from this deal.
        """
        if len(self._times) > MAX_REMEMBERED:
            self._times, self._floors = {}, {}
        heaps = self._build_heaps(classes)
        while heaps.get(()):
            path: Path = ()
            while len(path) < _DEPTH:
                path = heaps[path][0][1]
            if (count := give(WorkClass(*path))) is None:
                return
            if count:
                self._charge(heaps, path, count)
                continue
            while path:
                heapq.heappop(heap := heaps[path[:-1]])
                path = () if heap else path[:-1]

    def refund(self, work_class: WorkClass, count: int) -> None:
        """Undo the charge for tasks that a class was dealt but did not get."""
        for depth in range(1, _DEPTH + 1):
            if (path := work_class[:depth]) in self._times:
                self._times[path] -= count / self._weight_of(path)

    def _build_heaps(self, classes: Iterable[WorkClass]) -> dict[Path, list[tuple[float, Path]]]:
        """For each path, a heap of its children."""
        heaps: dict[Path, list[tuple[float, Path]]] = {}
        for work_class in classes:
            path: Path = work_class
            while path:
                parent = path[:-1]
                time = max(self._times.get(path, 0.0), self._floors.get(parent, 0.0))
                heapq.heappush(heap := heaps.setdefault(parent, []), (time, path))
                path = parent if len(heap) == 1 else ()
        return heaps

    def _charge(self, heaps: dict[Path, list[tuple[float, Path]]], path: Path, count: int) -> None:
        while path:
            parent = path[:-1]
            if len(path) != _PRIORITY_DEPTH:
                heap = heaps[parent]
                self._times[path] = time = heap[0][0] + count / self._weight_of(path)
                heapq.heapreplace(heap, (time, path))
                self._floors[parent] = heap[0][0]
            path = parent
