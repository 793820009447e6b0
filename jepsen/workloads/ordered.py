"""A workload on an ordered queue, whose tasks differ in priority and due time, and often retry."""

from collections.abc import Iterable
from itertools import count

from jepsen.checkers import OF_ORDER
from jepsen.history import Event, Ordered
from jepsen.workloads.handlers import ordered_work
from jepsen.workloads.session import Session, due_in_us
from jepsen.workloads.workload import Workload
from raftsched import Client, Priority, ids

QUEUE = "ordered"
KEYS = [f"account{number}" for number in range(6)]


class OrderedKeys(Workload):
    name = "order"
    threads = 1  # The order of one thread's calls is known.
    steps_per_s = 2
    exercises = OF_ORDER
    format_version = 2

    def __init__(self) -> None:
        self._positions = count()

    def configure(self, client: Client) -> Iterable[Event]:
        client.set_queue(QUEUE, ordered=True)
        return ()

    def step(self, session: Session) -> None:
        random = session.random
        key = random.choice(KEYS)
        session.submit(ordered_work.new_task(0, 0), due_in_us(0))  # With no key, it must not wait.
        for _ in range(random.randint(1, 5)):
            name = f"entry{(position := next(self._positions))}"
            session.recorder.record(Ordered(ids.keyed_id(key, name), key, position))
            submitter = ordered_work.options(id=name, key=key, priority=random.choice([*Priority]))
            task = submitter.new_task(random.choice([0, 0.05, 0.2]), random.choice([0, 0, 0, 1]))
            session.submit(task, due_in_us(random.uniform(-0.2, 0.3)))
