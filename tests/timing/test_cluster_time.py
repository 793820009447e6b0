import itertools

import pytest

from raftsched.limits import DAY_US, HOUR_US, MILLISECOND_US, SECOND_US
from raftsched.timing.cluster_time import ClockReadings, JumpDetector

EPOCH_US = 1_800_000_000 * SECOND_US
VOTERS = [0, 1, 2]
WRONG_US = [-30 * DAY_US, -3 * SECOND_US, -150_000, 150_000, 3 * SECOND_US, 30 * DAY_US]


class Clock:
    def __init__(self, offset_us=0):
        self.offset_us, self.elapsed_us = offset_us, 0

    def wall_us(self):
        return EPOCH_US + self.elapsed_us + self.offset_us

    def monotonic_us(self):
        return self.elapsed_us


def readings_of(own_offset_us, *peer_offsets_us):
    clock = Clock(own_offset_us)
    readings = ClockReadings(0, clock, fresh_us=SECOND_US)
    for node, offset_us in enumerate(peer_offsets_us, 1):
        readings.record(node, EPOCH_US + offset_us)
    return clock, readings


@pytest.mark.parametrize("wrong_node", VOTERS)
@pytest.mark.parametrize("wrong_us", WRONG_US)
def test_one_wrong_clock_in_three_moves_neither_time(wrong_node, wrong_us):
    _, readings = readings_of(*(wrong_us * (node == wrong_node) for node in VOTERS))
    assert readings.cluster_time_us(VOTERS) == readings.agreed_time_us(VOTERS) == EPOCH_US


def test_two_wrong_clocks_in_five_do_not_move_cluster_time():
    for first_us, second_us in itertools.product(WRONG_US, repeat=2):
        _, readings = readings_of(first_us, second_us, 0, 0, 0)
        assert readings.cluster_time_us(range(5)) == EPOCH_US


@pytest.mark.parametrize("wrong_us", [-DAY_US, DAY_US])
def test_with_a_node_down_a_wrong_clock_can_only_delay_and_nothing_is_agreed(wrong_us):
    _, readings = readings_of(0, wrong_us)
    assert readings.cluster_time_us(VOTERS) == EPOCH_US + min(wrong_us, 0)
    assert readings.agreed_time_us(VOTERS) is None


def test_a_reading_runs_on_until_it_is_stale():
    clock, readings = readings_of(0, 0)
    clock.elapsed_us = SECOND_US
    assert readings.cluster_time_us(VOTERS) == EPOCH_US + SECOND_US
    clock.elapsed_us += 1
    assert readings.cluster_time_us(VOTERS) is None


def test_a_slow_frame_does_not_lower_the_bound_but_a_step_back_does():
    clock, readings = readings_of(0, 0)
    clock.elapsed_us = 500 * MILLISECOND_US
    readings.record(1, EPOCH_US + 1)
    assert readings.ahead_us(1) == 0
    readings.record(1, clock.wall_us() - DAY_US)
    assert readings.ahead_us(1) == -DAY_US


def test_delay_on_the_way_does_not_shorten_a_delay():
    _, readings = readings_of(0, -5000, -7000)
    assert readings.cluster_time_us(VOTERS) == EPOCH_US - 5000
    assert readings.agreed_time_us(VOTERS) == EPOCH_US


@pytest.mark.parametrize("step_us", [-101_000, 101_000, 30 * DAY_US])
def test_a_jump_is_noticed_until_it_is_undone_or_has_stood_for_an_hour(step_us):
    jumps = JumpDetector(clock := Clock())
    seen = []
    for offset_us, wait_us in [(step_us, 0), (0, 0), (step_us, 0), (step_us, HOUR_US - 1)]:
        clock.offset_us, clock.elapsed_us = offset_us, clock.elapsed_us + wait_us
        seen.append(jumps.has_jumped())
    clock.elapsed_us += 1
    assert [*seen, jumps.has_jumped()] == [True, False, True, True, False]


def test_slewing_is_no_jump():
    jumps = JumpDetector(clock := Clock())
    for _ in range(1000):
        clock.offset_us += 500
        clock.elapsed_us += SECOND_US
        assert not jumps.has_jumped()
