"""The token bucket behind every limit on starts."""

from math import ceil

from msgspec import Struct

from raftsched.core.catalog.settings import Rate

_ROUNDING = 1e-9


class TokenBucket(Struct, array_like=True, gc=False):
    """It holds what is missing, not a time, so that a new rate applies to it at once."""

    missing: float = 0.0
    at_us: int = 0

    def refill(self, rate: Rate, now_us: int) -> None:
        gained = max(now_us - self.at_us, 0) * rate.count / rate.period_us
        self.missing = max(min(self.missing, rate.burst) - gained, 0.0)
        self.at_us = max(self.at_us, now_us)

    def tokens(self, rate: Rate) -> int:
        return int(rate.burst - self.missing + _ROUNDING)

    def time_of(self, rate: Rate, tokens: int) -> int:
        """When it will hold this many, which is at most the burst."""
        short = max(self.missing + tokens - rate.burst, 0)
        return self.at_us + ceil(short * rate.period_us / rate.count)
