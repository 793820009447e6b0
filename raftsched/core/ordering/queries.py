"""Reads what a key's tasks are waiting for, and which keys are held, for `explain` and alerts."""

from itertools import islice

from msgspec import Struct

from raftsched.core.machine.requests import Inspection
from raftsched.core.machine.segments import read_head
from raftsched.core.monitoring.queries import MAX_BLOCKERS_LISTED
from raftsched.core.monitoring.queue_scans import PAGE_ROWS, QueueCursor, QueuePage, queue_rows
from raftsched.core.ordering.records import KeyOrder, decode_order, read_ordered_queue
from raftsched.core.tasks.records import State, decode_record
from raftsched.ids import root_of
from raftsched.limits import MAX_COUNTED_HELD_KEYS, MAX_LISTED_HELD_KEYS
from raftsched.storage import keys
from raftsched.storage.interface import Store

_SCAN_ROWS = 10  # A scan costs about as much as this many rows.


class KeyFront(Struct, array_like=True):
    """The front of one key's order."""

    is_sorted: bool
    size: int  # how many tasks have places, the head included
    out_of_turn: list[str]
    head: str = ""
    head_state: State | None = None
    head_due_us: int = 0


class ReadKeyFront(Inspection[KeyFront], tag="order.front"):
    tenant: str
    queue: str
    id: str  # of any task with the key

    @property
    def since_format(self) -> int:
        return 2

    def answer(self, store: Store, now_us: int) -> KeyFront:
        key = root_of(self.id)
        stored = store.get(keys.key_order(self.tenant, self.queue, key))
        order = KeyOrder() if stored is None else decode_order(stored)
        is_sorted = read_ordered_queue(store, self.tenant, self.queue).is_sorted(self.tenant, key)
        front = KeyFront(is_sorted, order.size, order.out_of_turn[:MAX_BLOCKERS_LISTED])
        if order.head:
            head = decode_record(store.get(keys.task(self.tenant, order.head)) or b"")
            front.head, front.head_state = order.head, head.state_at(now_us)
            front.head_due_us = head.due_us
        return front


class OrderSummary(Struct, array_like=True):
    behind: int = 0  # tasks that are due, and wait for earlier ones
    held_keys: int = 0
    dead_letters: list[str] = []  # the first few of those that hold keys
    is_capped: bool = False  # More keys may be held than were counted.

    def add(self, other: "OrderSummary") -> None:
        self.behind += other.behind
        self.held_keys += other.held_keys
        self.dead_letters = (self.dead_letters + other.dead_letters)[:MAX_LISTED_HELD_KEYS]
        self.is_capped |= other.is_capped


class ReadOrderSummaries(Inspection[QueuePage[OrderSummary]], tag="order.summaries"):
    """Reports on the ordered queues in which tasks are behind or keys are held."""

    tenant: str = ""  # Empty for all tenants.
    place: QueueCursor = QueueCursor()

    @property
    def since_format(self) -> int:
        return 2

    def answer(self, store: Store, now_us: int) -> QueuePage[OrderSummary]:
        found, cost = [], 0
        queues = keys.ordered_queue(self.tenant, "") if self.tenant else keys.ORDERED_QUEUES
        for place, _ in queue_rows(store, queues, self.place):
            name = keys.tenant_and_queue(place.after)
            prefix = keys.of_queue(keys.HELD_KEYS, *name)
            held = list(islice(store.scan(prefix, keys.end_of(prefix)), MAX_COUNTED_HELD_KEYS))
            if (behind := read_head(store, keys.behind(*name)).count) or held:
                listed = [task_id.decode() for _, task_id in held[:MAX_LISTED_HELD_KEYS]]
                is_capped = len(held) == MAX_COUNTED_HELD_KEYS
                found.append((name, OrderSummary(behind, len(held), listed, is_capped)))
            if (cost := cost + _SCAN_ROWS + len(held)) >= PAGE_ROWS:
                return QueuePage(found, place)
        return QueuePage(found)
