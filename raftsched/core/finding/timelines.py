r"""Timelines: indexes that list a tenant's task ids by a time, with many ids in each row.

    c                        every task, by when it was made
    f state                  the tasks in a finished state, by when they finished
    g group                  the dead letters of one error group, likewise
    k key                    those with one key
    l label \0 value         those with one label

A row holds one line for each task: six digits for the microsecond, then the id. The tasks of one
second share a row until it is full, and any others go to a row for their exact microsecond. So
tasks share rows whether they come singly or in batches. Unlike with a segment, a task's time leads
to its row in two reads, and its record need not grow to name the row.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby

from raftsched.limits import KIB, SECOND_US
from raftsched.storage import keys
from raftsched.storage.interface import Store

SHARED_ROW_BYTES = 4 * KIB
STAMP_DIGITS = 6

_SECOND_BYTES, _PART_BYTES = 5, 3
_SHARED_PART = bytes(_PART_BYTES)


@lru_cache(maxsize=1024)
def created(tenant: str) -> bytes:
    return f"N{tenant}\0c\0".encode()


@lru_cache(maxsize=1024)
def finished(tenant: str, state: int) -> bytes:
    return f"N{tenant}\0f{state:c}\0".encode()


def of_group(tenant: str, group: str) -> bytes:
    return f"N{tenant}\0g{group}\0".encode()


def of_key(tenant: str, key: str) -> bytes:
    return f"N{tenant}\0k{key}\0".encode()


def of_label(tenant: str, label: str, value: str) -> bytes:
    return f"N{tenant}\0l{label}\0{value}\0".encode()


def count_key(timeline_or_row: bytes) -> bytes | None:
    """The key of the row that counts this timeline's tasks. Only an error group has one."""
    tenant, name, _ = timeline_or_row[1:].split(b"\0", 2)
    return b"%b%b\0%b" % (keys.ERROR_GROUPS, tenant, name[1:]) if name.startswith(b"g") else None


def shared_row(timeline: bytes, time_us: int) -> bytes:
    return timeline + (time_us // SECOND_US).to_bytes(_SECOND_BYTES) + _SHARED_PART


def exact_row(timeline: bytes, time_us: int) -> bytes:
    second, microsecond = divmod(time_us, SECOND_US)
    return timeline + second.to_bytes(_SECOND_BYTES) + (microsecond + 1).to_bytes(_PART_BYTES)


def lines(time_us: int, task_keys: list[bytes]) -> bytes:
    """The lines for these tasks of one tenant. It does no work in Python for each task."""
    first = task_keys[0]
    tenant_prefix = first[: first.index(0) + 1]
    return b"\n".join(task_keys).replace(tenant_prefix, b"%06d" % (time_us % SECOND_US)) + b"\n"


def row_of(kept: Iterable[bytes]) -> bytes | None:
    """A row of these lines, which lack their line ends. An empty row is not stored."""
    joined = b"\n".join(kept)
    return joined + b"\n" if joined else None


def walk(
    store: Store, timeline: bytes, since_us: int, until_us: int, *, backward: bool
) -> Iterator[tuple[int, str]]:
    """Yields each time in the range with a task's id. Ids with the same time are in order."""
    if since_us >= until_us:
        return
    start, end = shared_row(timeline, since_us), exact_row(timeline, until_us)
    rows = store.scan_back(start, end) if backward else store.scan(start, end)
    for second, own in groupby(rows, key=lambda row: row[0][len(timeline) : -_PART_BYTES]):
        second_us = int.from_bytes(second) * SECOND_US
        # A busy second has many large rows, so each is taken apart only when its turn comes.
        texts: defaultdict[int, list[bytes]] = defaultdict(list)
        for key, row in own:
            for text in row.splitlines() if key.endswith(_SHARED_PART) else [row[:-1]]:
                texts[second_us + int(text[:STAMP_DIGITS])].append(text)
        for time_us in sorted(texts, reverse=backward):
            if since_us <= time_us < until_us:
                for line in sorted(b"\n".join(texts[time_us]).splitlines()):
                    yield time_us, line[STAMP_DIGITS:].decode()
