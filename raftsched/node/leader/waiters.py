"""Holds calls that wait for a task to finish, and wakes them when it does."""

import asyncio
from collections.abc import Callable

from raftsched import limits
from raftsched.concurrency import Wakeup
from raftsched.core.machine.entry import Applied
from raftsched.core.tasks.commands import TaskSnapshot
from raftsched.core.tasks.records import FINISHED
from raftsched.errors import ResourceExhausted
from raftsched.node.messages import Wait
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys


class Waiters:
    def __init__(
        self, proposals: Proposals, read: Callable[[str, str], TaskSnapshot | None]
    ) -> None:
        self._proposals = proposals
        self._read = read
        self._finished: dict[bytes, Wakeup] = {}
        self._count = 0

    async def wait(self, request: Wait) -> TaskSnapshot | None:
        loop, key = asyncio.get_running_loop(), keys.task(request.tenant, request.id)
        until = loop.time() + request.wait_us / limits.SECOND_US
        while True:
            await self._proposals.confirm()
            seen, left_s = self._read(request.tenant, request.id), until - loop.time()
            if seen is None or seen.state in FINISHED or left_s < 0.001:
                return seen
            if self._count >= limits.MAX_WAITERS:
                raise ResourceExhausted(
                    "the partition has too many waits", retry_after_us=limits.OVERLOAD_RETRY_US
                )
            finished = self._finished.setdefault(key, Wakeup())
            self._count += 1
            try:
                await finished.wait(left_s)
            finally:
                self._count -= 1
                if not finished.is_awaited:
                    del self._finished[key]

    def is_awaited(self, task_key: bytes) -> bool:
        return task_key in self._finished

    def observe(self, applied: Applied) -> None:
        for key, record in applied.tasks.items() if self._finished else ():
            if key in self._finished and (record is None or record.state in FINISHED):
                self._finished[key].notify()

    def close(self) -> None:
        for finished in self._finished.values():
            finished.notify()
