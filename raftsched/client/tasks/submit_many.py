"""Submits a stream of tasks of any length, with several batches in flight at a time."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from raftsched.client.tasks.batch import MAX_TASKS, Batch
from raftsched.client.tasks.chunks import MAX_BATCHES, Chunk, Prepare
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.tasks.records import Task
from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.items import Refusal
from raftsched.client.transport.steps import Pages, Steps, run_in_background
from raftsched.errors import QuotaExceeded, RaftschedError, Unavailable


class _KeyOrder:
    """Keeps the order of each key's tasks from one batch to the next, in ordered queues.

    A queue is taken to be ordered until an answer shows that it is not.
    """

    def __init__(self) -> None:
        self._unordered_queues: set[str] = set()
        # By queue and key: why a task that may be sent again was not stored.
        self._errors: dict[tuple[str, str], RaftschedError] = {}

    def must_follow(self, batch: Batch, earlier: Batch) -> bool:
        own = {each for each in batch.keys.values() if each[0] not in self._unordered_queues}
        return bool(own) and not own.isdisjoint(earlier.keys.values())

    def note_answers(self, batch: Batch) -> None:
        for index, (queue, key) in batch.keys.items():
            if (queue, key) in self._errors:
                continue  # The task may have been withheld, and then no answer speaks of its queue.
            error = batch.errors.get(index)
            if isinstance(error, QuotaExceeded | None) and queue not in batch.ordered_queues:
                self._unordered_queues.add(queue)
            elif isinstance(error, QuotaExceeded | Unavailable):
                self._errors.setdefault((queue, key), error)

    def withhold_followers(self, batch: Batch) -> None:
        """Refuse the tasks that would overtake one that was not stored."""
        errors = {
            index: _error_for_follower(error)
            for index, name in batch.keys.items()
            if (error := self._errors.get(name)) and name[0] not in self._unordered_queues
        }
        if errors:
            batch.withhold(errors)


def _error_for_follower(earlier: RaftschedError) -> RaftschedError:
    message = f"it was not sent, since an earlier task of its key failed: {earlier.message}"
    if isinstance(earlier, QuotaExceeded):
        return QuotaExceeded(message, earlier.reason, earlier.retry_after_us)
    return Unavailable(message)


class _Sender:
    """Sends chunks' batches in order, and yields each chunk's outcomes after its last answer."""

    def __init__(self, nodes: Nodes) -> None:
        self.outage: Unavailable | None = None  # why a batch was given up, if one was
        self._nodes = nodes
        self._window = nodes.bulk_window
        self._order = _KeyOrder()
        self._unsent: deque[tuple[Batch, Chunk]] = deque()
        self._in_flight: deque[tuple[Batch, Chunk]] = deque()

    def add(self, chunk: Chunk) -> None:
        chunk.sort()
        self._unsent.extend((batch, chunk) for batch in chunk.batches)

    def send(self, keep: int) -> Pages[Task | Refusal]:
        """Send all but the last `keep` batches, and wait until there is room for another."""
        while len(self._unsent) > keep:
            batch, _ = self._unsent[0]
            while any(self._must_follow(batch, earlier) for earlier, _ in self._in_flight):
                yield self._finish_oldest()
            if self.outage is None:
                self._order.withhold_followers(batch)
            else:
                why = f"it was not sent, since an earlier call failed: {self.outage.message}"
                batch.withhold(dict.fromkeys(range(batch.count), Unavailable(why)))
            if batch.count:
                run_in_background(self._call(batch))
            self._in_flight.append(self._unsent.popleft())
            yield _yield_to_loop()
            while len(self._in_flight) >= self._window.calls:
                yield self._finish_oldest()

    def finish(self) -> Pages[Task | Refusal]:
        yield from self.send(keep=0)
        while self._in_flight:
            yield self._finish_oldest()

    def _must_follow(self, batch: Batch, earlier: Batch) -> bool:
        """Tasks that name one id take effect in order, and so do those of an ordered key."""
        shares_id = not batch.chosen_ids.isdisjoint(earlier.chosen_ids)
        return shares_id or self._order.must_follow(batch, earlier)

    def _call(self, batch: Batch) -> Steps[None]:
        began_s = time.monotonic()
        hold_s = self._window.hold_s * batch.count / MAX_TASKS
        yield from batch.send(Tries(self._nodes, hold_s=hold_s))
        self._window.note_call(time.monotonic() - began_s)

    def _finish_oldest(self) -> Steps[list[Task | Refusal]]:
        batch, chunk = self._in_flight.popleft()
        if batch.count:
            yield from batch.settled()
        for error in batch.errors.values():
            if self.outage is None and isinstance(error, Unavailable):
                self.outage = error
        self._order.note_answers(batch)
        return chunk.outcomes() if batch is chunk.batches[-1] else []


def submit_each(
    nodes: Nodes,
    new_batch: Callable[[], Batch],
    tasks: Iterable[NewTask],
    prepare: Prepare | None,
) -> Pages[Task | Refusal]:
    """Submit `tasks`, and yield an outcome for every item taken from it, in order.

    It stops taking items once the cluster is unreachable. If `tasks` raises, the earlier items are
    still submitted and their outcomes yielded.
    """
    remaining, sender, chunk = iter(tasks), _Sender(nodes), Chunk(new_batch, 0)
    fault: Exception | None = None
    while sender.outage is None:
        try:
            if not chunk.read_batch(remaining, prepare):
                break
        except Exception as error:
            fault = error
            break
        is_growing = chunk.is_worth_growing
        if chunk.is_full or not is_growing:
            sender.add(chunk)
            chunk = Chunk(new_batch, chunk.end)
        else:
            yield _yield_to_loop()
        # One batch of a chunk goes out for each that is read of the next, so that the client and
        # the cluster work at the same time.
        yield from sender.send(keep=MAX_BATCHES - 1 - len(chunk.batches) if is_growing else 0)
    sender.add(chunk)
    yield from sender.finish()
    if fault is not None:
        raise fault


def _yield_to_loop() -> Steps[list[Task | Refusal]]:
    """An empty page, which gives an event loop its turn between two batches."""
    yield 0.0
    return []
