"""Tracks the unary calls under way, so that a stopping node can end them with a clear error.

Otherwise gRPC would end them by closing their connections, which its clients log as an error.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from raftsched.errors import OutcomeUnknown, Unavailable

T = TypeVar("T")


class OpenCalls:
    """Cancels the calls' tasks when time is up, which spares each call a timeout of its own."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_over = False

    async def run(self, call: Coroutine[Any, Any, T]) -> T:
        if self._is_over:
            call.close()
            raise Unavailable("the node is stopping")
        task = asyncio.current_task()
        assert task is not None
        self._tasks.add(task)
        try:
            return await call
        except asyncio.CancelledError:
            # A cancellation by the server, whose caller has gone, must go on.
            if self._is_over and task.uncancel() == 0:
                raise OutcomeUnknown("the node is stopping") from None
            raise
        finally:
            self._tasks.discard(task)

    def end_within(self, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._end)

    def _end(self) -> None:
        self._is_over = True
        for task in self._tasks:
            task.cancel()
