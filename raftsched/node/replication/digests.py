"""Hashes a replica's whole state as of a mark in its log, so that replicas can be compared."""

import asyncio
import hashlib
from collections.abc import Iterator

from raftsched.errors import Unavailable
from raftsched.limits import MIB
from raftsched.node.messages import Digest
from raftsched.node.replication.group import Group

STEP_KEYS = 200
STEP_BYTES = MIB
POLL_S = 0.05
MARK_WAIT_POLLS = 100


class Digests:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._mark = 0
        self._hashing: asyncio.Task[Digest | None] | None = None

    def begin(self, mark: int) -> None:
        """Starts hashing at a mark that has just been applied, and abandons any earlier one."""
        if self._hashing is not None:
            self._hashing.cancel()
        group = self._group
        self._mark = mark
        self._hashing = group.tasks.spawn(self._hash(group.position.index, group.store.freeze()))

    @property
    def is_hashing(self) -> bool:
        return self._hashing is not None and not self._hashing.done()

    async def digest(self, mark: int) -> Digest:
        for _ in range(MARK_WAIT_POLLS):
            if self._mark == mark and (hashing := self._hashing) is not None:
                await asyncio.wait([hashing])
                if not (hashing.cancelled() or hashing.exception()) and (done := hashing.result()):
                    return done
                break
            await asyncio.sleep(POLL_S)
        raise Unavailable("this replica has no digest for that mark")

    async def _hash(self, index: int, items: Iterator[tuple[bytes, bytes]]) -> Digest | None:
        store, digest = self._group.store, hashlib.blake2b(digest_size=16)
        step_keys = step_bytes = 0
        for key, value in items:
            digest.update(b"%d %d %b%b" % (len(key), len(value), key, value))
            step_keys, step_bytes = step_keys + 1, step_bytes + len(value)
            if step_keys == STEP_KEYS or step_bytes >= STEP_BYTES:
                step_keys = step_bytes = 0
                await asyncio.sleep(0)
        # A checkpoint that replaces the store cuts the items short.
        return Digest(index, digest.hexdigest()) if store is self._group.store else None
