"""What a group does first when it has lost the end of its history, to a restore or a recovery."""

from msgspec import msgpack

from raftsched.core.cluster_map import ClusterMap
from raftsched.core.commands import Request
from raftsched.core.transaction import read_counters
from raftsched.storage import keys
from raftsched.storage.interface import Changes, Store


class Revive(Request[None], tag="revive"):
    """Only a recovery writes it to a log. The map is for a catalog that has lost everything."""

    cluster_map: ClusterMap


def revive_partition(store: Store, now_us: int, as_of_us: int | None = None) -> Changes:
    """Lifts the counter of fencing tokens above all that the lost history can have given out.

    A partition grants far fewer than one lease a microsecond. So the time is above them all, unless
    a wrong clock once lifted the counter past it; adding the time that has passed covers that too.
    """
    counters = read_counters(store)
    passed_us = max(now_us - (counters.stamp_us if as_of_us is None else as_of_us), 0)
    counters.token, counters.stamp_us = max(now_us, counters.token + passed_us), now_us
    return {
        keys.COUNTERS: msgpack.encode(counters),
        keys.REVIVAL_TOKEN: msgpack.encode(counters.token),
    }


def read_revival_token(store: Store) -> int:
    """A lease up to this token may have ended in the lost history, so it is not sent again."""
    stored = store.get(keys.REVIVAL_TOKEN)
    return 0 if stored is None else msgpack.decode(stored, type=int)
