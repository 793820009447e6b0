"""Lists the non-empty indexes under a prefix, so that a new leader can find unfinished work."""

import asyncio
from collections.abc import AsyncIterator
from itertools import islice

from raftsched.core.machine.segments import read_heads
from raftsched.storage.interface import Store

LOAD_STEP = 500


async def indexes_in(store: Store, prefix: bytes) -> AsyncIterator[bytes]:
    after = b""
    while heads := list(islice(read_heads(store, prefix, after), LOAD_STEP)):
        for after, _ in heads:
            yield after
        await asyncio.sleep(0)
