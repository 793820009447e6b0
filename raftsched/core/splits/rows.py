"""Says which slot a stored row belongs to, by the layout in `storage/keys.py`."""

import re
import zlib

from raftsched.core.finding.timelines import STAMP_DIGITS
from raftsched.core.workflows.records import decode_pending_work
from raftsched.limits import SLOTS
from raftsched.storage import keys

# Rows that are copied by their slot. Each begins with a tenant and an id or a name.
BY_ID = frozenset(b"tqskfviaj")
# Segments of indexes, whose members are sorted into the halves one by one.
SEGMENTS = frozenset(b"TRKLOJSCDE")
# Rows of timelines, whose lines are sorted likewise.
TIMELINES = frozenset(keys.TIMELINES)
# Counters that each half adds up again from its own rows.
RECOUNTED = frozenset(b"UcwrzBG")
# Rows for each queue, which follow from those counters, and are written at the end.
BY_QUEUE = frozenset(b"uHp")
# What both halves need: the last token and log entry, settings, and what is known of a loss.
SHARED = frozenset(b"mndV!")
# What must not be counted or sent twice stays with the parent: past usage, and the outbox.
PARENTS = frozenset(b"yM")

_TENANT_AND_ROOT = re.compile(rb"[^\0]*\0[^\0~]*").match
_BULK_STEP = re.compile(rb"q[^\0]*\0[^\0]*\0bulk [0-9a-f]{16}").fullmatch
_SINCE_LOSS = keys.since_loss(b"")


def slot_of_row(key: bytes) -> int | None:
    """The slot of a row or of a segment's member, or None if both halves keep it."""
    if key[0] in BY_ID:
        return None if is_bulk_step(key) else _slot(key[1:])
    if key.startswith(_SINCE_LOSS):
        return slot_of_row(key.removeprefix(_SINCE_LOSS))
    tenant, _, rest = key[1:].partition(b"\0")
    match key[:1]:
        case b"l" | keys.OWN_IDS:
            task_id = rest.rpartition(b"\0")[2]
        case b"x":
            task_id = rest[1:]
        case b"o":
            task_id = b""  # The tenant's home.
        case keys.KEY_STATES | keys.KEY_LANES:
            task_id = rest.split(b"\0")[1 if key.startswith(keys.KEY_STATES) else 2]
            if not task_id:  # The tasks without a key share these, whatever their slots.
                return None
        case keys.KEY_ORDERS | keys.PLACES | keys.HELD_KEYS:
            task_id = rest.partition(b"\0")[2]
        case _ if key[0] in SHARED:
            return None
        case _:
            raise ValueError(f"no rule says where a split puts the key {key!r}")
    return _slot(b"%b\0%b" % (tenant, task_id))


def is_bulk_step(key: bytes) -> bool:
    """Whether it remembers a step of a bulk change, which covered tasks of any slot."""
    return key.startswith(b"q") and _BULK_STEP(key) is not None


def slot_of_member(segment_key: bytes, member: bytes) -> int | None:
    is_job = segment_key.startswith(keys.PENDING_WORK)
    return slot_of_row(decode_pending_work(member).key if is_job else member)


def slot_of_line(timeline_row: bytes, line: bytes) -> int:
    return _slot(timeline_row[1 : timeline_row.index(0) + 1] + line[STAMP_DIGITS:])


def root_of_row(key: bytes) -> bytes:
    """The tenant and the root of a row in `BY_ID`."""
    found = _TENANT_AND_ROOT(key, 1)
    return found[0] if found else key[1:]


def slot_of_root(tenant_and_root: bytes) -> int:
    return zlib.crc32(tenant_and_root) % SLOTS


def _slot(name: bytes) -> int:
    """What `ids.slot_of` gives, without decoding the tenant and the id."""
    found = _TENANT_AND_ROOT(name)
    return zlib.crc32(found[0] if found else name) % SLOTS
