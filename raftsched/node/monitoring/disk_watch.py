"""Notices that the disk is nearly full, while there is still room to finish what was accepted."""

import asyncio
from contextlib import suppress

from raftsched import limits
from raftsched.log import log
from raftsched.node.environment import Environment
from raftsched.storage.interface import StorageError

CHECK_S = 0.5
# The alarm clears only at this multiple of the threshold, so that it does not flap.
CLEARING_MARGIN = 1.1


def least_free_bytes(configured: int | None, total_bytes: int) -> int:
    """With less free space than this, the disk is nearly full."""
    default = min(limits.DEFAULT_MIN_FREE_BYTES, total_bytes // 10)
    return default if configured is None else configured


class DiskWatch:
    def __init__(self, env: Environment) -> None:
        self._disk = env.disk
        self._min_free_bytes = env.min_free_bytes
        self.is_nearly_full = False

    async def run(self) -> None:
        while True:
            # Any other failure of the disk stops a replica, and is reported that way.
            with suppress(StorageError):
                self._check()
            await asyncio.sleep(CHECK_S)

    def _check(self) -> None:
        free_bytes, total_bytes = self._disk.space()
        least_bytes = least_free_bytes(self._min_free_bytes, total_bytes)
        was_nearly_full = self.is_nearly_full
        self.is_nearly_full = free_bytes < least_bytes * (CLEARING_MARGIN if was_nearly_full else 1)
        if self.is_nearly_full != was_nearly_full:
            free_mib = free_bytes // limits.MIB
            log.warning("disk alarm", nearly_full=self.is_nearly_full, free_mib=free_mib)
        self._disk.reclaim_space(eagerly=self.is_nearly_full)
