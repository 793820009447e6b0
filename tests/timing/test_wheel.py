from random import Random

import pytest

from raftsched.timing.wheel import TimingWheel

SPAN_S = 600


@pytest.mark.parametrize("seed", range(20))
def test_the_wheel_gives_back_what_a_sorted_list_would(seed):
    random = Random(seed)
    now_ms = random.randrange(2 * 10**12)
    wheel, timers = TimingWheel(now_ms, SPAN_S), []
    for number in range(1000):
        reach_ms = random.choice([2, 1000, 3000, (SPAN_S - 1) * 1000])
        if random.random() < 0.6:
            timer = now_ms + random.randrange(-reach_ms // 4, reach_ms), b"%d" % number
            wheel.add(*timer)
            timers = sorted([*timers, timer])
        else:
            now_ms += random.randrange(-reach_ms // 4, reach_ms) * random.choice([0, 1, 1, 3])
            limit = random.choice([1, 1000])
            due = [name for due_ms, name in timers if due_ms <= now_ms][:limit]
            assert wheel.pop_due(now_ms, limit) == due
            del timers[: len(due)]
        assert len(wheel) == len(timers)
        if timers:
            assert timers[0][0] - 1000 < wheel.next_due_ms() <= timers[0][0]
        else:
            assert wheel.next_due_ms() is None


def test_a_leap_of_years_passes_every_timer():
    wheel = TimingWheel(0, SPAN_S)
    wheel.add(SPAN_S * 1000 - 1, b"last")
    wheel.add(1, b"first")
    assert wheel.pop_due(10**13, 10) == [b"first", b"last"]
