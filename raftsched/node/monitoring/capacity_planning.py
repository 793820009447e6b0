"""Computes how many worker slots a queue needs to stay within its lateness budget."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from math import ceil
from operator import sub

_WINDOWS_S = 1, 2, 4, 8, 16, 32
_ROUNDING = 1e-6


def slots_by_minute(
    minutes: Mapping[int, Sequence[float]], count: int, run_s: float, budget_s: float
) -> Iterator[tuple[int, int]]:
    """Yields each minute that has tasks, with the slots that it needs.

    `minutes` holds the tasks due in each second, for those of the first `count` minutes that have
    any. The tasks of any window must have started by its last second plus the budget, and a slot
    starts one at once and another after each run. The window that needs the most slots decides.
    """

    def slots(tasks: float, window_s: int) -> float:
        return tasks / ((window_s - 1 + budget_s) // run_s + 1)

    before = [0, *accumulate(sum(minutes.get(minute, ())) for minute in range(count))]
    for minute in sorted(minutes):
        sums = [0, *accumulate(minutes[minute])]
        short = (slots(max(map(sub, sums[w:], sums)), w) for w in _WINDOWS_S)
        spans = (min(1 << power, minute + 1) for power in range(minute.bit_length() + 2))
        long = (slots(before[minute + 1] - before[minute + 1 - n], 60 * n) for n in spans)
        yield minute, ceil(max(*short, *long) - _ROUNDING)
