"""Reads a bulk submission's input in chunks, and sorts each chunk's tasks by slot.

A call is divided among the partitions of its tasks, and each part has a fixed cost. So calls of
random ids would cost more as a cluster grows. A partition owns a range of slots, so a call of
neighbouring slots reaches few partitions, and the client need not know where their ranges end.

The sort is stable. Tasks with the same id or key have the same slot, and so keep their order.
"""

import random
import time
from collections.abc import Callable, Iterator

from raftsched import ids, limits
from raftsched.client.tasks.batch import MAX_TASKS, Batch, SubmittedTask
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.tasks.records import Task
from raftsched.client.transport.items import Refusal
from raftsched.errors import InvalidArgument

MAX_BATCHES = 8
# A batch holds less than 2 MiB, so a chunk that stops growing here is within a call's limit.
MAX_GROWING_BYTES = limits.MAX_CALL_BYTES - 2 * limits.MIB
# An input that takes longer than this to fill a batch is not waited for to fill more.
SLOW_INPUT_S = 0.5

Prepare = Callable[[NewTask], NewTask]


class Chunk:
    """Consecutive items of the input: batches, and the invalid items that were left out of them."""

    def __init__(self, new_batch: Callable[[], Batch], start: int) -> None:
        self.batches: list[Batch] = []
        self.end = start  # the position in the input after its last item
        self._new_batch = new_batch
        self._start = start
        self._invalid: list[Refusal] = []
        self._bytes = 0
        self._places: list[int] = []  # for each task of the batches, its position in the input
        self.is_worth_growing = True

    @property
    def is_full(self) -> bool:
        return len(self.batches) == MAX_BATCHES

    def read_batch(self, tasks: Iterator[NewTask], prepare: Prepare | None) -> bool:
        """Add one batch. Return False if the input has ended."""
        self.batches.append(batch := self._new_batch())
        began_s = time.monotonic()
        for task in tasks:
            try:
                batch.add(task if prepare is None else prepare(task))
            except InvalidArgument as error:
                self._invalid.append(Refusal(self.end, getattr(task, "id", None), error))
            else:
                self._places.append(self.end)
            self.end += 1
            if batch.full or len(self._invalid) == MAX_TASKS:
                is_quick = time.monotonic() - began_s < SLOW_INPUT_S
                self.is_worth_growing = is_quick and self._has_room_after(batch)
                return True
        return False

    def sort(self) -> None:
        """Replace the batches with ones that each hold a run of slots."""
        # A task must not be sent before one that it depends on, which may have any slot.
        if len(self.batches) < 2 or any(batch.has_dependencies for batch in self.batches):
            return
        tasks = [(batch, index) for batch in self.batches for index in range(batch.count)]
        task_ids = [task.id for batch in self.batches for task in batch.request.tasks]
        # Each chunk begins at a random slot, or all clients would begin at the same leader.
        first = random.randrange(limits.SLOTS)
        tenant = self.batches[0].request.tenant
        ranks = [(slot - first) % limits.SLOTS for slot in ids.slots_of(tenant, task_ids)]
        order = sorted(range(len(tasks)), key=ranks.__getitem__)
        self._places = [self._places[each] for each in order]
        self.batches = []
        for start in range(0, len(order), MAX_TASKS):
            self.batches.append(batch := self._new_batch())
            for each in order[start : start + MAX_TASKS]:
                batch.add_from(*tasks[each])

    def outcomes(self) -> list[Task | Refusal]:
        """One for each item, in the input's order. Every batch must have its final answers."""
        outcomes: dict[int, Task | Refusal] = {each.index: each for each in self._invalid}
        done = 0
        for batch in self.batches:
            places = self._places[done : done + batch.count]
            done += batch.count
            receipt = batch.receipt
            for index, place in enumerate(places):
                outcomes[place] = SubmittedTask(receipt, index)
            for index, error in batch.errors.items():
                task_id = batch.request.tasks[index].id
                outcomes[places[index]] = Refusal(places[index], task_id, error)
        return [outcomes[place] for place in range(self._start, self.end)]

    def _has_room_after(self, batch: Batch) -> bool:
        if batch.count < MAX_TASKS or batch.has_dependencies or batch.has_one_leader:
            return False
        # Sorting may put all the largest tasks in one call, so the whole chunk must fit in one.
        self._bytes += int(batch.request.ByteSize())
        return self._bytes < MAX_GROWING_BYTES
