"""Parses one field of a cron expression into the values that it matches."""

import re
import reprlib
from dataclasses import dataclass
from hashlib import blake2b

from raftsched.errors import InvalidArgument

_TERM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>[0-9]+))?", re.ASCII)
_RANDOM = re.compile(r"R(?:[(/].*)?|.*~.*")
_HASHED = re.compile(r"H(?:\((?P<range>\w+-\w+)\))?(?:/(?P<step>[0-9]+))?", re.ASCII)
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_WEEKDAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"


@dataclass(frozen=True)
class CronField:
    """The range and names of one field. Its methods expect terms in upper case."""

    name: str
    low: int
    high: int
    names: tuple[str, ...] = ()
    # Whether `high + 1` is another way to write `low`, as 7 is for Sunday.
    has_alias: bool = False
    # Where `a/n` ends, if not at `high`.
    step_end: int = 0
    wraps: bool = True
    # Where the range of a bare `H` ends, if not at `high`.
    hash_end: int = 0

    def values(self, terms: list[str]) -> tuple[int, ...]:
        return tuple(sorted({value for term in set(terms) for value in self._expand(term)}))

    def value(self, text: str) -> int:
        highest = self.high + self.has_alias
        if text.isascii() and text.isdigit() and self.low <= int(text) <= highest:
            return int(text)
        for number, name in enumerate(self.names, self.low):
            if text in (name, name[:3]):
                return number
        names = f" or {self.names[0][:3]} to {self.names[-1][:3]}" if self.names else ""
        raise self.refusal(f"must be from {self.low} to {highest}{names}", text)

    def unhashed(self, term: str, seed: str) -> str:
        """The values that Jenkins's H stands for with this seed. Any other term is unchanged."""
        if not term.startswith("H"):
            return term
        if not (match := _HASHED.fullmatch(term)):
            raise self.refusal("must write H as in H, H/15, H(0-29) or H(0-29)/10", term)
        values = self._expand(match["range"] or f"{self.low}-{self.hash_end or self.high}")
        if not 1 <= (step := int(match["step"] or 1)) <= len(values):
            raise self.refusal(f"must have a step from 1 to {len(values)} after H", term)
        step = len(values) if step == 1 else step  # Jenkins takes H/1 for H.
        # Stored schedules keep their values, and putting one again must too: never change this.
        digest = blake2b(f"{self.name} {seed}".encode(errors="replace"), digest_size=8).digest()
        return ",".join(map(str, values[int.from_bytes(digest) % step :: step]))

    def refusal(self, rule: str, text: str) -> InvalidArgument:
        return InvalidArgument(f"cron: the {self.name} {rule}; got {reprlib.repr(text)}")

    def _expand(self, term: str) -> list[int]:
        if _RANDOM.fullmatch(term):
            raise self.refusal(
                "cannot be random, since replicas would disagree: use jitter or H", term
            )
        match = _TERM.fullmatch(term)
        if match is None:
            raise self.refusal("must list values, ranges or steps, as in 1,5-8,*/15", term)
        step = int(match["step"] or 1)
        if step == 0:
            raise self.refusal("must have a step of at least 1", term)
        first, last = self.low, self.high
        if match["first"]:
            first = last = self.value(match["first"])
            if match["last"]:
                last = self.value(match["last"])
            elif match["step"]:
                last = max(first, self.step_end or self.high)
        size = self.high - self.low + 1
        if last < first:
            if not self.wraps:
                raise self.refusal("must have its lower bound first", term)
            last += size
        return [self.low + (value - self.low) % size for value in range(first, last + 1, step)]


SECOND = CronField("second", 0, 59)
MINUTE = CronField("minute", 0, 59)
HOUR = CronField("hour", 0, 23)
DAY = CronField("day of the month", 1, 31, hash_end=28)
MONTH = CronField("month", 1, 12, tuple(_MONTHS.split()))
YEAR = CronField("year", 1970, 2199, wraps=False)
UNIX_WEEKDAY = CronField("weekday", 0, 6, tuple(_WEEKDAYS.split()), has_alias=True)
SPRING_WEEKDAY = CronField("weekday", 0, 6, UNIX_WEEKDAY.names, has_alias=True, step_end=7)
QUARTZ_WEEKDAY = CronField("weekday", 1, 7, UNIX_WEEKDAY.names)
