"""Submits a stream of tasks of any length, with several batches in flight at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from raftsched.client.tasks.batch import MAX_TASKS, Batch, SubmittedTask
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.tasks.records import Task
from raftsched.client.transport.failover import Nodes, Tries
from raftsched.client.transport.items import Refusal
from raftsched.client.transport.steps import Pages, Steps, run_in_background
from raftsched.errors import InvalidArgument, Unavailable

CALLS_IN_FLIGHT = 4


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
    while fault is None and not lost_cluster:
        chunk = _Chunk(new_batch(), taken)
        try:
            chunk.fill(remaining, prepare)
        except Exception as error:
            fault = error
        if not len(chunk):
            break
        taken += len(chunk)
        # Tasks that name the same id must take effect in order, so their calls cannot overlap.
        chosen_ids = chunk.batch.chosen_ids
        while any(not chosen_ids.isdisjoint(other.batch.chosen_ids) for other in in_flight):
            yield in_flight[0].outcomes()
            lost_cluster |= in_flight.popleft().lost_cluster
        if chunk.batch.count:
            run_in_background(chunk.batch.send(Tries(nodes)))
        in_flight.append(chunk)
        yield _yield_to_loop()
        if len(in_flight) == CALLS_IN_FLIGHT:
            yield in_flight[0].outcomes()
            lost_cluster |= in_flight.popleft().lost_cluster
    while in_flight:
        yield in_flight.popleft().outcomes()
    if fault is not None:
        raise fault


def _yield_to_loop() -> Steps[list[Task | Refusal]]:
    """An empty page, which gives an event loop its turn between two batches."""
    yield 0.0
    return []
