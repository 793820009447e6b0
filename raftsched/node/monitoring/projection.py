"""Projects when a recurring schedule's tasks will fall due, for the forecast."""

from collections.abc import Iterator

from raftsched.core.monitoring.forecast_counters import Recurrence
from raftsched.limits import MAX_DEFAULT_JITTER_US, MINUTE_US, SECOND_US
from raftsched.timing.zones import is_known_zone


def project(
    recurrence: Recurrence, jitter_us: int | None, now_us: int, end_us: int
) -> Iterator[tuple[int, int, float]]:
    """Yields (first second, length in seconds, ticks) for one schedule, at most once a minute."""
    calendar, first_s = recurrence.calendar, now_us // SECOND_US
    if calendar.reads_zone and not is_known_zone(calendar.zone):
        return
    if calendar.after_each_us:  # Its runs are taken to need no time.
        from_s = max(first_s, (calendar.start_us or 0) // SECOND_US)
        for start_s in range(from_s, min(end_us, calendar.end_us or end_us) // SECOND_US, 60):
            yield start_s, 60, MINUTE_US / calendar.after_each_us
        return
    tick_us = calendar.next_after(now_us)
    while tick_us is not None and tick_us < end_us:
        next_us, last_us = (
            calendar.next_after(tick_us),
            tick_us - tick_us % MINUTE_US + MINUTE_US - 1,
        )
        if next_us is not None and next_us <= last_us:
            seconds = last_us // SECOND_US - tick_us // SECOND_US + 1
            yield tick_us // SECOND_US, seconds, calendar.count(tick_us - 1, last_us)
            next_us = calendar.next_after(last_us)
        else:
            period_us = MAX_DEFAULT_JITTER_US * 10 if next_us is None else next_us - tick_us
            spread_us = (
                min(MAX_DEFAULT_JITTER_US, period_us // 10) if jitter_us is None else jitter_us
            )
            yield tick_us // SECOND_US, max(min(spread_us, period_us) // SECOND_US, 1), 1
        tick_us = next_us
