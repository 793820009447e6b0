import pytest

from raftsched.timing.backoff import retry_delay_us


def delay(failures, doubling=True, jitter=0.0, seed=b""):
    return retry_delay_us(
        failures, first_us=1000, cap_us=10_000, doubling=doubling, jitter=jitter, seed=seed
    )


def test_the_wait_doubles_up_to_the_cap():
    assert [delay(n) for n in (1, 2, 3, 4, 5, 10_000)] == [1000, 2000, 4000, 8000, 10_000, 10_000]


def test_a_fixed_wait_stays_the_same():
    assert {delay(n, doubling=False) for n in range(1, 100)} == {1000}


@pytest.mark.parametrize(("failures", "low", "high"), [(2, 2000, 3000), (50, 5000, 10_000)])
def test_jitter_spreads_waits_over_its_range_and_never_past_the_cap(failures, low, high):
    waits = [delay(failures, jitter=0.5, seed=b"task %d" % n) for n in range(500)]
    margin = (high - low) / 20
    assert low <= min(waits) < low + margin and high - margin < max(waits) <= high


def test_jitter_is_part_of_the_log_format():
    assert delay(1, jitter=1, seed=b"123456789") == 1796  # its CRC-32 is 0.796 of the range
