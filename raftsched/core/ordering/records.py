"""What a partition stores for order by key. Fields are stored by position."""

from msgspec import Struct, msgpack

from raftsched.core.catalog.records import NO_VERSION, Version
from raftsched.storage import keys
from raftsched.storage.interface import Store

# A rank is a time in this many bytes. A task that was stored before its queue became ordered has a
# longer one, which also tells it from the other tasks of the same log entry.
RANK_BYTES = 8


class OrderedQueue(Struct, array_like=True):
    """A copy of a queue's setting. The row outlasts the setting until no task has a place."""

    is_ordered: bool = False
    passes_dead_letters: bool = False
    settings_version: Version = NO_VERSION  # of the catalog, when the two above were copied
    last_us: int = 0  # the latest rank that was given out
    switched_us: int = 0  # what that was when `is_ordered` last changed
    # Stored tasks from this key on may be older than the setting, and lack their places.
    unsorted: bytes = b""

    def next_us(self, now_us: int) -> int:
        """The time, or a little later if that makes it greater than every earlier answer."""
        self.last_us = max(self.last_us + 1, now_us)
        return self.last_us

    def is_sorted(self, tenant: str, key: str) -> bool:
        """Whether all of a key's tasks have their places. None of them may start before."""
        return not self.unsorted or self.unsorted > keys.end_of(keys.task(tenant, f"{key}~"))

    def is_newer_than(self, version: Version) -> bool:
        """Versions of two epochs, as before and after a restore, cannot be compared."""
        return self.settings_version[0] == version[0] and self.settings_version > version


class KeyOrder(Struct, array_like=True, gc=False):
    """The summary of one key's places. It exists only while the key has unfinished tasks."""

    first: bytes = b""  # the head's place: its rank and then its id
    head: str = ""
    size: int = 0
    # Tasks that are running and are not the head, which waits for them. Such a task was cancelled,
    # or started before the queue was ordered, or has had an earlier task replayed in front of it.
    out_of_turn: list[str] = []
    is_held: bool = False  # The head is a dead letter.


decode_queue = msgpack.Decoder(OrderedQueue).decode
decode_order = msgpack.Decoder(KeyOrder).decode


def read_ordered_queue(store: Store, tenant: str, queue: str) -> OrderedQueue:
    stored = store.get(keys.ordered_queue(tenant, queue))
    return OrderedQueue() if stored is None else decode_queue(stored)
