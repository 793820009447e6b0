"""Submits a stream of tasks of any length, with several batches in flight at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from raftsched.client.tasks.batch import MAX_TASKS, Batch, SubmittedTask
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.tasks.records import Task
from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.items import Refusal
from raftsched.client.transport.steps import Pages, Steps, run_in_background
from raftsched.errors import InvalidArgument, QuotaExceeded, RaftschedError, Unavailable

CALLS_IN_FLIGHT = 4
# A full batch gets this much more of the client's timeout before its node counts as silent. Bulk
# calls queue at a busy cluster, and sending them again would only make it busier.
FULL_BATCH_SHARE = 0.2


Prepare = Callable[[NewTask], NewTask]


class _Chunk:
    """Consecutive items of the input: one batch, and the invalid items that were left out of it."""

    def __init__(self, batch: Batch, start: int) -> None:
        self.batch = batch
        self.start = start
        self.invalid: list[Refusal] = []

    def __len__(self) -> int:
        return self.batch.count + len(self.invalid)

    @property
    def lost_cluster(self) -> bool:
        return any(isinstance(error, Unavailable) for error in list(self.batch.errors.values()))

    def fill(self, tasks: Iterator[NewTask], prepare: Prepare | None) -> None:
        batch = self.batch
        for task in tasks:
            try:
                batch.add(task if prepare is None else prepare(task))
            except InvalidArgument as error:
                self.invalid.append(
                    Refusal(self.start + len(self), getattr(task, "id", None), error)
                )
                if len(self.invalid) == MAX_TASKS:
                    return
            if batch.full:
                return

    def outcomes(self) -> Steps[list[Task | Refusal]]:
        batch = self.batch
        outcomes: list[Task | Refusal] = []
        if batch.count:
            yield from batch.settled()
            receipt = batch.receipt
            outcomes = [SubmittedTask(receipt, index) for index in range(batch.count)]
        for refusal in self.invalid:
            outcomes.insert(refusal.index - self.start, refusal)
        if batch.errors:
            places = [place for place, outcome in enumerate(outcomes) if isinstance(outcome, Task)]
            for index, error in batch.errors.items():
                task_id = batch.request.tasks[index].id
                outcomes[places[index]] = Refusal(self.start + places[index], task_id, error)
        return outcomes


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
    remaining = iter(tasks)
    in_flight: deque[_Chunk] = deque()
    taken = 0
    lost_cluster = False
    fault: Exception | None = None
    order = _KeyOrder()

    def must_follow(batch: Batch, earlier: Batch) -> bool:
        """Tasks that name one id take effect in order, and so do those of an ordered key."""
        shares_id = not batch.chosen_ids.isdisjoint(earlier.chosen_ids)
        return shares_id or order.must_follow(batch, earlier)

    def finish_oldest() -> Pages[Task | Refusal]:
        nonlocal lost_cluster
        yield in_flight[0].outcomes()
        oldest = in_flight.popleft()
        lost_cluster |= oldest.lost_cluster
        order.note_answers(oldest.batch)

    while fault is None and not lost_cluster:
        chunk = _Chunk(new_batch(), taken)
        try:
            chunk.fill(remaining, prepare)
        except Exception as error:
            fault = error
        if not len(chunk):
            break
        taken += len(chunk)
        while any(must_follow(chunk.batch, other.batch) for other in in_flight):
            yield from finish_oldest()
        order.withhold_followers(chunk.batch)
        if chunk.batch.count:
            hold_s = FULL_BATCH_SHARE * nodes.timeout_s * chunk.batch.count / MAX_TASKS
            run_in_background(chunk.batch.send(Tries(nodes, hold_s=hold_s)))
        in_flight.append(chunk)
        yield _yield_to_loop()
        if len(in_flight) == CALLS_IN_FLIGHT:
            yield from finish_oldest()
    while in_flight:
        yield in_flight.popleft().outcomes()
    if fault is not None:
        raise fault


def _yield_to_loop() -> Steps[list[Task | Refusal]]:
    """An empty page, which gives an event loop its turn between two batches."""
    yield 0.0
    return []
