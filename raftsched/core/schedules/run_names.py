"""What follows `name~` in the id of a run. These names sort by tick.

20300131T090000-1f                             a tick, in UTC, and the incarnation
20300131T090000.250000-1f-trigger-9a0c...      with a digest of the request's id
20300131T090000-1f-backfill-9a0c...
"""

import hashlib
from datetime import UTC, datetime, timedelta
from enum import IntEnum
from functools import lru_cache

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

AFTER_ALL = b":"  # follows the digits


class Cause(IntEnum):
    """The numbers are those of the public API."""

    TICK = 1
    TRIGGER = 2
    BACKFILL = 3


@lru_cache(maxsize=256)
def stamp(tick_us: int) -> bytes:
    tick = _EPOCH + timedelta(microseconds=tick_us)
    return tick.strftime("%Y%m%dT%H%M%S.%f" if tick.microsecond else "%Y%m%dT%H%M%S").encode()


def name_of(tick_us: int, incarnation: int, tag: bytes = b"") -> bytes:
    return b"%b-%x%b" % (stamp(tick_us), incarnation, tag)


def tag_of(cause: Cause, request_id: str) -> bytes:
    digest = hashlib.blake2b(request_id.encode(), digest_size=6).hexdigest()
    return f"-{cause.name.lower()}-{digest}".encode()


def run_cause_of(run: bytes) -> Cause:
    _, _, *tag = run.split(b"-")
    return Cause[tag[0].decode().upper()] if tag else Cause.TICK
