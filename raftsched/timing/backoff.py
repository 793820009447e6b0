"""Computes the delay before a task's retry: fixed or exponential backoff, with jitter.

core/tasks/leases.py calls this with the task's retry options when an attempt has failed.
"""

import zlib


def retry_delay_us(
    failures: int, *, first_us: int, cap_us: int, doubling: bool, jitter: float, seed: bytes
) -> int:
    """The delay after this many failures. Jitter comes from `seed`, so all replicas agree."""
    delay_us = min(first_us << min(failures - 1, 63) if doubling else first_us, cap_us)
    spread_us = int(delay_us * jitter) * zlib.crc32(seed) >> 32
    # Near the cap the jitter is subtracted, so that tasks that failed together still spread out.
    if delay_us + spread_us > cap_us:
        return max(delay_us - spread_us, first_us)
    return delay_us + spread_us
