"""What a partition stores for limits by key. Fields are stored by position."""

from msgspec import Struct, field, msgpack

from raftsched.core.catalog.settings import Limits
from raftsched.core.limits.token_bucket import TokenBucket
from raftsched.storage import keys
from raftsched.storage.interface import Store

UNLIMITED = 1 << 30
NO_KEY = ""  # Tasks without a key share one turn, and have no key limits.


class KeyedQueue(Struct, array_like=True):
    """A queue's key limits. The row outlasts the limits until the keys' own lanes are empty."""

    limits: Limits = field(default_factory=Limits)  # copied from the catalog by SetKeyLimits
    ready: int = 0  # tasks in the keys' lanes
    unreviewed: bytes = b""  # Key states from this row on still have turns from earlier limits.


class KeyState(Struct, array_like=True, omit_defaults=True, gc=False):
    """One key's use of its limits. It exists only while the key has tasks or has spent tokens."""

    # For each of its lanes that has tasks, the segment that lists its turn, if it has one.
    turns: dict[bytes, bytes] = {}
    running: int = 0
    bucket: TokenBucket | None = None
    segment: bytes = b""  # where history lists an idle key, to delete it once its bucket is full

    def room(self, limits: Limits, now_us: int) -> int:
        """How many more of this key's tasks may start now."""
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
