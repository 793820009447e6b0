"""Reads of the state of keys. Each does a bounded amount of work."""

from raftsched.core.catalog.settings import Limits
from raftsched.core.limits.keyed.records import NO_KEY, read_queue, read_state
from raftsched.core.machine.segments import read_head
from raftsched.core.tasks.spec import Lane
from raftsched.storage.interface import Store


def startable(store: Store, turns: list[bytes], now_us: int) -> list[int]:
    """For some turns of one line, at most how many tasks each one's key could start from it."""
    first = Lane.of(turns[0])
    limits, counts = read_queue(store, first.tenant, first.queue).limits, []
    for index in turns:
        lane = Lane.of(index)
        state = read_state(store, lane.tenant, lane.queue, lane.key)
        room = state.room(Limits() if lane.key == NO_KEY else limits, now_us)
        counts.append(min(read_head(store, index).count, room))
    return counts
