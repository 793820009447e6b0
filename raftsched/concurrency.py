"""Small helpers for asyncio code. They keep a fixed order, so that a simulation can be replayed."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


def resolve(future: "asyncio.Future[T]", value: T) -> None:
    if not future.done():
        future.set_result(value)


def reject(future: "asyncio.Future[Any]", error: Exception) -> None:
    if not future.done():
        future.set_exception(error)
        future.exception()  # Its waiter may be cancelled next, which is no cause for a warning.


class Wakeup:
    """Wakes the coroutines that are waiting at the moment of `notify`.

    A notification is not remembered, so check your condition and then call `wait` with no other
    `await` in between.
    """

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}

    @property
    def is_awaited(self) -> bool:
        return bool(self._waiters)

    def notify(self) -> None:
        for waiter in self._waiters:
            resolve(waiter, None)

    async def wait(self, timeout_s: float | None = None) -> None:
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        self._waiters[waiter] = None
        timer = None if timeout_s is None else loop.call_later(timeout_s, resolve, waiter, None)
        try:
            await waiter
        finally:
            del self._waiters[waiter]
            if timer is not None:
                timer.cancel()


class Window:
    """Limits the total size of the work in progress, and admits waiters in order of arrival."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._used = 0
        self._first_in_line = asyncio.Lock()
        self._freed = Wakeup()

    @asynccontextmanager
    async def admit(self, size: int) -> AsyncIterator[None]:
        async with self._first_in_line:
            while self._used and self._used + size > self._size:
                await self._freed.wait()
            self._used += size
        try:
            yield
        finally:
            self._used -= size
            self._freed.notify()


class Tasks:
    """A group of background asyncio tasks that are cancelled together and report every failure."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._running: dict[asyncio.Task[Any], None] = {}
        self._cancelled = False

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        if self._cancelled:
            task.cancel()
        return task

    def cancel(self) -> None:
        self._cancelled = True
        for task in self._running:
            task.cancel()

    def _finished(self, task: "asyncio.Task[Any]") -> None:
        del self._running[task]
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._on_failure(error)
