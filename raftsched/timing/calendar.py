"""Works out when a schedule ticks, from its rule, time zone, start, end and excluded dates."""

import reprlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from enum import StrEnum
from functools import lru_cache
from hashlib import blake2b
from typing import Self, TypeVar

from msgspec import Struct, structs

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.timing.cron_syntax import (
    Dialect,
    check_cron,
    looks_like_eventbridge,
    parse_every_us,
    split_zone,
)
from raftsched.timing.rules import CronRule, LocalDaysRule, Missing, RateRule, Repeated
from raftsched.timing.zones import is_known_zone, start_of_day_s, zone_name

__all__ = ["Calendar", "Dialect", "Missing", "Repeated"]

Choice = TypeVar("Choice", bound=StrEnum)


class Calendar(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The timing of one schedule.

    Make one with `of`, which checks it. Decoding a stored one checks nothing and reads no zone.
    Instants are Unix microseconds, and a tick may fall on `start_us` and on `end_us`. A fixed delay
    (`after_each_us`) depends on when runs end, so it has a next tick but no past ones to count.
    """

    cron: str = ""
    dialect: Dialect | None = None
    zone: str = "UTC"
    every_us: int = 0
    after_each_us: int = 0
    anchor_us: int = 0
    start_us: int | None = None
    end_us: int | None = None
    excluded: tuple[date, ...] = ()
    missing: Missing = Missing.AUTO
    repeated: Repeated = Repeated.AUTO

    @classmethod
    def of(
        cls,
        *,
        cron: str | None = None,
        every_us: int | None = None,
        after_each_us: int | None = None,
        zone: str | None = None,
        dialect: str | None = None,
        start_us: int | None = None,
        end_us: int | None = None,
        excluded: Iterable[date | str] = (),
        missing: str | None = None,
        repeated: str | None = None,
    ) -> Self:
        """Check a definition and put it in one form. A `CRON_TZ=` prefix overrides `zone`."""
        if [cron, every_us, after_each_us].count(None) != 2:
            raise InvalidArgument("a schedule must have exactly one of cron, every and after_each")
        zone = zone_name(zone or "UTC")
        given_dialect = _choice(Dialect, dialect, "dialect") if dialect else None
        text = ""
        if cron is not None:
            prefix, text = split_zone(cron)
            zone = prefix or zone
            every_us = parse_every_us(text)
        is_cron = every_us is None and after_each_us is None
        _check_bounds(start_us, end_us)
        text, told_dialect = check_cron(text, given_dialect) if is_cron else ("", None)
        calendar = cls(
            cron=text,
            dialect=told_dialect,
            zone=zone,
            every_us=_interval_us(every_us, "every"),
            after_each_us=_interval_us(after_each_us, "after_each"),
            start_us=start_us,
            end_us=end_us,
            excluded=_dates(excluded),
            missing=_choice(Missing, missing or Missing.AUTO, "missing"),
            repeated=_choice(Repeated, repeated or Repeated.AUTO, "repeated"),
        )
        return calendar.with_local_time(keeps=True)

    @property
    def keeps_local_time(self) -> bool:
        """Whether it is a rate of whole days that follows the zone's clock, as cron does.

        Such a rate is marked by having a dialect, which no rate of format 1 has. A field of its own
        would change the bytes of every calendar, and those are part of stored keys.
        """
        return self.every_us > 0 and self.dialect is not None

    def with_local_time(self, *, keeps: bool) -> Self:
        """A copy with `keeps_local_time` set. Only a rate of whole days in a zone is affected."""
        if not self.is_whole_days_in_zone:
            return self
        return structs.replace(self, dialect=Dialect.UNIX if keeps else None)

    @property
    def is_whole_days_in_zone(self) -> bool:
        return self.every_us > 0 and self.every_us % limits.DAY_US == 0 and self.zone != "UTC"

    @property
    def reads_zone(self) -> bool:
        """Whether the ticks depend on time-zone data, which can be missing or be updated."""
        return self.zone != "UTC" and bool(self.cron or self.excluded or self.keeps_local_time)

    @property
    def lacks_zone(self) -> bool:
        """Whether the ticks cannot be worked out here, because tzdata does not have the zone."""
        return self.reads_zone and not is_known_zone(self.zone)

    @property
    def is_probably_misread(self) -> bool:
        """Whether release 0.1.0 stored an EventBridge expression as one with seconds first."""
        return self.dialect is not Dialect.EVENTBRIDGE and looks_like_eventbridge(self.cron.split())

    @property
    def since_format(self) -> int:
        """The first storage format whose nodes can read this calendar."""
        return 2 if self.dialect is Dialect.EVENTBRIDGE or self.keeps_local_time else 1

    def anchored_at(self, now_us: int) -> Self:
        """Count a fixed rate that has no start from this second. Any other is unchanged."""
        if not self.every_us or self.start_us is not None:
            return self
        return structs.replace(self, anchor_us=now_us - now_us % limits.SECOND_US)

    def next_after(self, instant_us: int) -> int | None:
        """The first tick strictly after the instant. For a fixed delay, give the last run's end."""
        earliest_us, stop_us = self._bounds_us()
        if self.after_each_us:
            tick_us = earliest_us if instant_us < earliest_us else instant_us + self.after_each_us
            if span := self._excluded_span(tick_us):
                tick_us = span.stop
            return tick_us if tick_us < stop_us else None
        rule, from_us = self._rule(), max(instant_us + 1, earliest_us)
        while from_us < stop_us:
            found_us = rule.first_from(from_us)
            if found_us is None or found_us >= stop_us:
                break
            span = self._excluded_span(found_us)
            if span is None:
                return found_us
            from_us = span.stop
        return None

    def last_at_or_before(self, instant_us: int) -> int | None:
        if self.after_each_us:
            return None
        earliest_us, stop_us = self._bounds_us()
        rule, before_us = self._rule(), min(instant_us + 1, stop_us)
        while before_us > earliest_us:
            found_us = rule.last_before(before_us)
            if found_us is None or found_us < earliest_us:
                break
            span = self._excluded_span(found_us)
            if span is None:
                return found_us
            before_us = span.start
        return None

    def ticks(self, after_us: int, until_us: int = limits.LATEST_TIME_US) -> Iterator[int]:
        """The ticks with after < tick <= until, lazily. A fixed delay's runs take no time here."""
        while (tick_us := self.next_after(after_us)) is not None and tick_us <= until_us:
            yield (after_us := tick_us)

    def count(self, after_us: int, until_us: int) -> int:
        """How many ticks have after < tick <= until. The cost grows with months, not ticks."""
        earliest_us, stop_us = self._bounds_us()
        from_us, to_us = max(after_us + 1, earliest_us), min(until_us + 1, stop_us)
        if self.after_each_us or from_us >= to_us:
            return 0
        if to_us - from_us > limits.MAX_DURATION_US:
            longest = limits.MAX_DURATION_US // limits.DAY_US
            raise InvalidArgument(f"a range of ticks must be at most {longest} days long")
        rule = self._rule()
        return rule.count_in(from_us, to_us) - sum(
            rule.count_in(max(from_us, span.start), min(to_us, span.stop))
            for span in _spans(self.zone, self.excluded)
            if span.start < to_us and span.stop > from_us
        )

    def jitter_us(self, tick_us: int, seed: bytes, up_to_us: int | None = None) -> int:
        """How long after the tick its run is due: the seed's share of what is allowed.

        That is `up_to_us`, or else a tenth of the period and at most 30 s. It is always less than
        the period, which is the time to the rule's next tick.
        """
        allowed_us = limits.MAX_DEFAULT_JITTER_US if up_to_us is None else up_to_us
        if allowed_us <= 0:
            return 0
        if period_us := self._period_us(tick_us):
            allowed_us = min(allowed_us, period_us // 10 if up_to_us is None else period_us)
        jitter_us = allowed_us * int.from_bytes(blake2b(seed, digest_size=8).digest()) >> 64
        return jitter_us - jitter_us % limits.MILLISECOND_US

    def _period_us(self, tick_us: int) -> int | None:
        if not self.cron:
            return self.every_us or self.after_each_us
        following_us = self._rule().first_from(tick_us + 1)
        return None if following_us is None else following_us - tick_us

    def _rule(self) -> CronRule | LocalDaysRule | RateRule:
        if self.cron:
            return CronRule(self.cron, self.dialect, self.zone, self.missing, self.repeated)
        anchor_us = self.anchor_us if self.start_us is None else self.start_us
        if self.keeps_local_time:
            return LocalDaysRule(self.every_us, anchor_us, self.zone)
        return RateRule(self.every_us, anchor_us)

    def _bounds_us(self) -> tuple[int, int]:
        return self.start_us or 0, limits.LATEST_TIME_US if self.end_us is None else self.end_us + 1

    def _excluded_span(self, instant_us: int) -> range | None:
        if not self.excluded:
            return None
        spans = _spans(self.zone, self.excluded)
        position = bisect_right(spans, instant_us, key=lambda span: span.start)
        return spans[position - 1] if position and instant_us in spans[position - 1] else None


@lru_cache(maxsize=256)
def _spans(zone: str, dates: tuple[date, ...]) -> list[range]:
    """The ranges of instants that the dates cover. Consecutive dates make one range."""
    spans: list[range] = []
    for day in dates:
        start_us = start_of_day_s(zone, day) * limits.SECOND_US
        if spans and spans[-1].stop == start_us:
            start_us = spans.pop().start
        spans.append(range(start_us, start_of_day_s(zone, day + timedelta(1)) * limits.SECOND_US))
    return spans


def _choice(kind: type[Choice], value: str, field: str) -> Choice:
    try:
        return kind(value.strip().lower())
    except ValueError:
        raise InvalidArgument(
            f"{field} must be one of {', '.join(kind)}; got {reprlib.repr(value)}"
        ) from None


def _interval_us(interval_us: int | None, field: str) -> int:
    if interval_us is None:
        return 0
    if not limits.MIN_INTERVAL_US <= interval_us <= limits.MAX_DURATION_US:
        raise InvalidArgument(
            f"{field} must be from {limits.MIN_INTERVAL_US // limits.MILLISECOND_US} ms"
            f" to {limits.MAX_DURATION_US // limits.DAY_US} days"
        )
    return interval_us


def _check_bounds(start_us: int | None, end_us: int | None) -> None:
    for field, instant_us in (("start", start_us), ("end", end_us)):
        if instant_us is not None and not 0 <= instant_us < limits.LATEST_TIME_US:
            raise InvalidArgument(f"{field} must be in the years 1970 to 8999")
    if start_us is not None and end_us is not None and end_us < start_us:
        raise InvalidArgument("end must not be before start")


def _dates(given: Iterable[date | str]) -> tuple[date, ...]:
    dates = set()
    for each in given:
        try:
            day = date.fromisoformat(str(each).strip())
        except ValueError:
            day = date.min
        if not 1970 <= day.year < 9000:
            raise InvalidArgument(
                "exclude must list dates such as 2030-12-25, in the years 1970 to 8999;"
                f" got {reprlib.repr(str(each))}"
            )
        dates.add(day)
        if len(dates) > limits.MAX_EXCLUDED_DATES:
            raise InvalidArgument(f"exclude must list at most {limits.MAX_EXCLUDED_DATES} dates")
    return tuple(sorted(dates))
