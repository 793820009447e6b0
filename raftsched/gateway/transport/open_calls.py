"""Tracks the unary calls under way, so that a stopping node can end them with a clear error.

Otherwise gRPC would end them by closing their connections, which its clients log as an error.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from raftsched.errors import OutcomeUnknown

T = TypeVar("T")


class OpenCalls:
    """Runs each call under a timeout that is set only when the node stops."""

    def __init__(self) -> None:
        self._timeouts: set[asyncio.Timeout] = set()
        self._end_at: float | None = None

    async def run(self, call: Awaitable[T]) -> T:
        timeout = asyncio.timeout_at(self._end_at)
        try:
            async with timeout:
                self._timeouts.add(timeout)
                return await call
        except TimeoutError:
            if timeout.expired():
                raise OutcomeUnknown("the node is stopping") from None
            raise
        finally:
            self._timeouts.discard(timeout)

    def end_within(self, seconds: float) -> None:
        self._end_at = asyncio.get_running_loop().time() + seconds
        for timeout in self._timeouts:
            timeout.reschedule(self._end_at)
