"""The token bucket behind every rate: task starts, a tenant's submissions and replica moves."""

from math import ceil

from msgspec import Struct

from raftsched.core.catalog.settings import Rate

_ROUNDING = 1e-9


class TokenBucket(Struct, array_like=True, gc=False):
    """A bucket that starts full. To spend tokens, add them to `missing`.

    The rate and the time are arguments, so the state machine can store a bucket. It records how
    many tokens are missing, and not when it will be full, so that a new rate applies at once.
    """

    missing: float = 0.0
    at_us: int = 0

    def refill(self, rate: Rate, now_us: int, *, keep_debt: bool = False) -> None:
        """Adds the tokens gained since the last refill.

        Tokens that were spent beyond the burst are forgiven, unless `keep_debt` is set.
        """
        gained = max(now_us - self.at_us, 0) * rate.count / rate.period_us
        missing = self.missing if keep_debt else min(self.missing, rate.burst)
        self.missing = max(missing - gained, 0.0)
        self.at_us = max(self.at_us, now_us)

    def tokens(self, rate: Rate) -> int:
        return int(rate.burst - self.missing + _ROUNDING)

    def time_of(self, rate: Rate, tokens: int) -> int:
        """When the bucket will hold this many tokens, which must be at most the burst."""
        short = max(self.missing + tokens - rate.burst, 0)
        return self.at_us + ceil(short * rate.period_us / rate.count)
