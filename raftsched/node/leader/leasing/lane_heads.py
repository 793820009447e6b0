"""Summarizes the first ready tasks of a lane as counts by due time, for gateways to choose from."""

from itertools import islice, pairwise

from raftsched.core.limits.keyed.turns import startable
from raftsched.core.machine.segments import Segment, read_head, read_segments
from raftsched.core.tasks.spec import lane_of
from raftsched.limits import LATEST_TIME_US
from raftsched.node.leader.leasing.messages import ReadyRange
from raftsched.storage import keys
from raftsched.storage.interface import Store

# Gateways merge this many segments of each lane, which orders tasks across partitions.
HEAD_SEGMENTS = 16
SAMPLED_KEYS = 8
# When workers have room for several tasks of each key, a grant makes several rounds over the keys.
# Offers estimate the tasks at these numbers of rounds.
_ROUNDS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256
_AFTER_ALL_MS = LATEST_TIME_US // 1000


def first_of(store: Store, lane: bytes) -> list[tuple[bytes, Segment]]:
    return list(islice(read_segments(store, lane), HEAD_SEGMENTS))


def ready_ranges(
    store: Store, lane: bytes, segments: list[tuple[bytes, Segment]], horizon_ms: int, most: int
) -> list[ReadyRange]:
    """The due tasks in a lane's first segments, up to `most`. The first segment must be due."""
    ranges = [ReadyRange(keys.time_ms_of(key), len(segment.members)) for key, segment in segments]
    ranges[-1].count += read_head(store, lane).count - sum(ready.count for ready in ranges)
    ranges = [ready for ready in ranges if ready.due_ms <= horizon_ms]
    due = sum(ready.count for ready in ranges)
    if lane_of(lane).is_line and due < most:
        turns = (turn for _, segment in segments[: len(ranges)] for turn in segment.members)
        sample = startable(store, list(islice(turns, SAMPLED_KEYS)), horizon_ms * 1000)
        ranges += _later_rounds(sample, due)
    for position, ready in enumerate(ranges):
        if ready.count >= most:
            return [*ranges[:position], ReadyRange(ready.due_ms, most)]
        most -= ready.count
    return ranges


def _later_rounds(sample: list[int], turns: int) -> list[ReadyRange]:
    """Estimates, from a sample of keys, the tasks that can start after each key's first.

    They get a due time after all real ones, so every key in every partition has its first turn
    before any has a second.
    """
    ranges = []
    for done, rounds in pairwise(_ROUNDS):
        if tasks := sum(min(count, rounds) - done for count in sample if count > done):
            ranges.append(ReadyRange(_AFTER_ALL_MS + rounds, tasks * turns // len(sample)))
    return ranges
