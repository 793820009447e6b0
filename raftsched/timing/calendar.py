"""Works out when a schedule ticks, from its rule, time zone, start, end and excluded dates."""

import reprlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from enum import StrEnum
from functools import lru_cache
from hashlib import blake2b
from typing import Self, TypeVar

from msgspec import Raw, Struct, msgpack, structs

from raftsched import limits
from raftsched.errors import InvalidArgument
from raftsched.timing.cron_syntax import (
    Dialect,
    check_cron,
    has_hash,
    is_beyond_format_1,
    looks_like_eventbridge,
    parse_every_us,
    split_zone,
)
from raftsched.timing.rolling import Roll
from raftsched.timing.rrule_syntax import split_start
from raftsched.timing.rrule_times import (
    RecurrenceRule,
    check_rrule,
    instant_s_of,
    wall_s_at,
    wall_s_of,
)
from raftsched.timing.rules import (
    LocalDaysRule,
    Missing,
    Pattern,
    RateRule,
    Repeated,
    WallClockRule,
)
from raftsched.timing.zones import DAY_S, is_known_zone, start_of_day_s, zone_name

__all__ = ["Calendar", "Dialect", "Missing", "Repeated", "Roll"]

Choice = TypeVar("Choice", bound=StrEnum)

_FORMAT_1_FIELDS = 11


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
    # Format 2 added the rest: see `stored`.
    rrule: RecurrenceRule | None = None
    roll: Roll = Roll.SKIP
    hashed_cron: str = ""  # The expression as it was given, if `cron` has values in place of its H.

    depends_on_name = staticmethod(has_hash)

    @classmethod
    def of(
        cls,
        *,
        cron: str | None = None,
        rrule: str | None = None,
        every_us: int | None = None,
        after_each_us: int | None = None,
        zone: str | None = None,
        dialect: str | None = None,
        start_us: int | None = None,
        end_us: int | None = None,
        excluded: Iterable[date | str] = (),
        missing: str | None = None,
        repeated: str | None = None,
        roll: str | None = None,
        name: str | None = None,
    ) -> Self:
        """Check a definition and put it in one form.

        A `CRON_TZ=` prefix or a DTSTART line's TZID overrides `zone`. The schedule's `name` decides
        the value of an H.
        """
        if [cron, rrule, every_us, after_each_us].count(None) != 3:
            raise InvalidArgument(
                "a schedule must have exactly one of cron, rrule, every and after_each"
            )
        zone = zone_name(zone or "UTC")
        given_dialect = _choice(Dialect, dialect, "dialect") if dialect else None
        text = ""
        if cron is not None:
            prefix, text = split_zone(cron)
            zone = prefix or zone
            every_us = parse_every_us(text)
        _check_bounds(start_us, end_us)
        is_cron = cron is not None and every_us is None
        text, plain, told_dialect = (
            check_cron(text, given_dialect, name) if is_cron else ("", "", None)
        )
        recurrence, direction = None, _choice(Roll, roll or Roll.SKIP, "roll")
        if direction is not Roll.SKIP and (after_each_us or (every_us or 0) % limits.DAY_US):
            raise InvalidArgument("roll needs cron, rrule, or an every of whole days")
        if start_us and (rrule is not None or (every_us and direction is not Roll.SKIP)):
            start_us -= start_us % limits.SECOND_US  # It is a tick, and these have whole seconds.
        if rrule is not None:
            recurrence, zone, start_us = _recurrence(rrule, zone, start_us)
            _check_bounds(start_us, end_us)
        calendar = cls(
            cron=plain,
            dialect=told_dialect,
            zone=zone,
            every_us=_interval_us(every_us, "every"),
            after_each_us=_interval_us(after_each_us, "after_each"),
            start_us=start_us,
            end_us=end_us,
            excluded=_dates(excluded),
            missing=_choice(Missing, missing or Missing.AUTO, "missing"),
            repeated=_choice(Repeated, repeated or Repeated.AUTO, "repeated"),
            rrule=recurrence,
            roll=direction,
            hashed_cron="" if text == plain else text,
        )
        return calendar.with_local_time(keeps=True)

    def stored(self) -> Raw:
        """Its encoding, which has the bytes of format 1 if it uses no later field.

        Replicas on both releases must agree during an upgrade, and msgspec writes every field.
        """
        is_format_1 = not (self.rrule or self.rolls or self.hashed_cron)
        return Raw(
            msgpack.encode(structs.astuple(self)[:_FORMAT_1_FIELDS] if is_format_1 else self)
        )

    @property
    def rolls(self) -> bool:
        return self.roll is not Roll.SKIP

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
        is_local = self.cron or self.rrule or self.excluded or self.keeps_local_time
        return self.zone != "UTC" and bool(is_local)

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
        if self.rrule or self.rolls or self.hashed_cron or is_beyond_format_1(self.cron):
            return 2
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
        """How many ticks have after < tick <= until. The cost grows with time, not ticks."""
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
        if not (self.cron or self.rrule or self.rolls):
            return self.every_us or self.after_each_us
        following_us = self._rule().first_from(tick_us + 1)
        return None if following_us is None else following_us - tick_us

    def _rule(self) -> WallClockRule | LocalDaysRule | RateRule:
        anchor_us = self.anchor_us if self.start_us is None else self.start_us
        if self.cron or self.rrule or self.rolls:
            return WallClockRule(self._pattern(anchor_us), self.zone, self.missing, self.repeated)
        if self.keeps_local_time:
            return LocalDaysRule(self.every_us, anchor_us, self.zone)
        return RateRule(self.every_us, anchor_us)

    def _pattern(self, anchor_us: int) -> Pattern:
        rule = self.rrule
        if self.every_us:  # Only wall-clock times can roll, so the rate is written as a rule.
            days = self.every_us // limits.DAY_US
            first_s = wall_s_at(anchor_us // limits.SECOND_US, self.zone)
            rule = RecurrenceRule(f"FREQ=DAILY;INTERVAL={days}", first_s)
        elif rule and rule.until_s and not self.rolls:
            # `_bounds_us` ends it at that instant, even if the clock shows that time twice.
            rule = structs.replace(rule, last_wall_s=rule.until_s + DAY_S)
        excluded = self.excluded if self.rolls else ()
        return Pattern(rule or self.cron, self.dialect, self.roll, excluded)

    def _bounds_us(self) -> tuple[int, int]:
        stop_us = limits.LATEST_TIME_US if self.end_us is None else self.end_us + 1
        if self.rrule and self.rrule.until_s and not self.rolls:
            stop_us = min(stop_us, self.rrule.until_s * limits.SECOND_US + 1)
        # A rule that counts from its start must not lose its first tick by rolling it back.
        is_open = self.roll is Roll.BACK and not self.cron
        return 0 if is_open else self.start_us or 0, stop_us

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


def _recurrence(
    given: str, zone: str, start_us: int | None
) -> tuple[RecurrenceRule, str, int | None]:
    """The checked rule, and its zone and start, which a DTSTART line may set."""
    text, line, line_zone = split_start(given)
    zone = line_zone or zone
    if line is None:
        wall_s = None if start_us is None else wall_s_at(start_us // limits.SECOND_US, zone)
        return check_rrule(text, wall_s, zone), zone, start_us
    line_us = instant_s_of(line, zone) * limits.SECOND_US
    if start_us not in (None, line_us):
        raise InvalidArgument("rrule: its DTSTART differs from start; give only one of them")
    return check_rrule(text, wall_s_of(line, zone), zone), zone, line_us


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
