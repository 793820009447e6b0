"""Tells the leader how many tasks the keys in a line could start, so that it can offer them."""

from raftsched.core.catalog.settings import Limits
from raftsched.core.limits.keyed.records import NO_KEY, read_queue, read_state
from raftsched.core.machine.segments import read_head
from raftsched.core.tasks.spec import Lane
from raftsched.storage.interface import Store


def startable(store: Store, turns: list[bytes], now_us: int) -> list[int]:
    """For each of these turns of one line, the most tasks that its key could start now."""
    first = Lane.of(turns[0])
    limits, counts = read_queue(store, first.tenant, first.queue).limits, []
    for index in turns:
        lane = Lane.of(index)
        state = read_state(store, lane.tenant, lane.queue, lane.key)
        room = state.room(Limits() if lane.key == NO_KEY else limits, now_us)
        counts.append(min(read_head(store, index).count, room))
    return counts
