"""The wait between attempts."""

import zlib


def retry_delay_us(
    failures: int, *, first_us: int, cap_us: int, doubling: bool, jitter: float, seed: bytes
) -> int:
    """The wait after this many failures. Jitter comes from the seed, so that replicas agree."""
    delay_us = min(first_us << min(failures - 1, 63) if doubling else first_us, cap_us)
    spread_us = int(delay_us * jitter) * zlib.crc32(seed) >> 32
    # At the cap there is no room above, yet tasks that failed together must still drift apart.
    if delay_us + spread_us > cap_us:
        return max(delay_us - spread_us, first_us)
    return delay_us + spread_us
