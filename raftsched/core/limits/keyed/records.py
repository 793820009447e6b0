"""What a partition stores for limits by key. Fields are stored by position."""

from msgspec import Struct, field, msgpack

from raftsched.core.catalog.settings import Limits
from raftsched.core.limits.token_bucket import TokenBucket
from raftsched.storage import keys
from raftsched.storage.interface import Store

UNLIMITED = 1 << 30
NO_KEY = ""  # Tasks without a key share one turn, and have no key limits.


class KeyedQueue(Struct, array_like=True):
    """It outlasts its limits until the keys' lanes are empty."""

    limits: Limits = field(default_factory=Limits)  # the catalog's, as of a place in this log
    ready: int = 0  # tasks in the keys' lanes
    unreviewed: bytes = b""  # The states from this one on were filed under other limits.


class KeyState(Struct, array_like=True, omit_defaults=True, gc=False):
    """There is one only while the key has tasks ready or running, or tokens missing."""

    # For each of its lanes that has tasks, the segment that lists its turn, if it has one.
    turns: dict[bytes, bytes] = {}
    running: int = 0
    bucket: TokenBucket | None = None
    segment: bytes = b""  # In the history, while the bucket is all that is left to remember.

    def room(self, limits: Limits, now_us: int) -> int:
        """How many more of its tasks may start."""
        room = limits.max_running - self.running if limits.max_running else UNLIMITED
        if limits.rate is None:
            return room
        if self.bucket is None:
            return min(room, limits.rate.burst)
        self.bucket.refill(limits.rate, now_us)
        return min(room, self.bucket.tokens(limits.rate))


decode_queue = msgpack.Decoder(KeyedQueue).decode
decode_state = msgpack.Decoder(KeyState).decode


def read_queue(store: Store, tenant: str, queue: str) -> KeyedQueue:
    stored = store.get(keys.keyed_queue(tenant, queue))
    return KeyedQueue() if stored is None else decode_queue(stored)


def read_state(store: Store, tenant: str, queue: str, key: str) -> KeyState:
    stored = store.get(keys.key_state(tenant, queue, key))
    return KeyState() if stored is None else decode_state(stored)
