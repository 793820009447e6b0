"""Lets each client call be written once, for both the blocking and the asyncio client.

A call is a generator, of type `Steps`, that never blocks. It yields a future to wait for, or a
number of seconds to sleep, and returns its result. `run`, `run_async` and `run_in_background` drive
it. These steps have nothing to do with those of a workflow.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar, cast

T = TypeVar("T")
Steps: TypeAlias = Generator[Future[Any] | float, None, T]
# A listing: one `Steps` for each page. Run each to its end before taking the next.
Pages: TypeAlias = Iterator[Steps[Iterable[T]]]

_waiters: dict[tuple[asyncio.AbstractEventLoop, Future[Any]], list[asyncio.Future[None]]] = {}


def result_of(future: Future[T]) -> Steps[T]:
    yield future
    return future.result()


def collect(pages: Pages[T]) -> Steps[list[T]]:
    items: list[T] = []
    for page in pages:
        items += yield from page
    return items


def run(steps: Steps[T]) -> T:
    """Run steps on this thread."""
    while True:
        try:
            step = next(steps)
        except StopIteration as end:
            return cast(T, end.value)
        if isinstance(step, Future):
            step.exception()  # Waits, and leaves the raising to the steps.
        else:
            time.sleep(step)


async def run_async(steps: Steps[T]) -> T:
    """Run steps on the current event loop."""
    while True:
        try:
            step = next(steps)
        except StopIteration as end:
            return cast(T, end.value)
        await (done(step) if isinstance(step, Future) else asyncio.sleep(step))


def run_in_background(steps: Steps[None]) -> None:
    """Run steps on whichever threads finish their futures."""
    for step in steps:
        if not isinstance(step, Future):
            timer = threading.Timer(step, run_in_background, [steps])
            timer.daemon = True
            timer.start()
            return
        if not step.done():
            step.add_done_callback(lambda _: run_in_background(steps))
            return


def iterate(pages: Pages[T]) -> Iterator[T]:
    for page in pages:
        yield from run(page)


async def iterate_async(pages: Pages[T]) -> AsyncIterator[T]:
    for page in pages:
        for item in await run_async(page):
            yield item


def done(future: Future[Any]) -> asyncio.Future[None]:
    """Wrap a future for this loop, so that cancelling one waiter leaves it to the others.

    Unlike `asyncio.wrap_future`, this wakes the loop once however many coroutines wait.
    """
    loop = asyncio.get_running_loop()
    key = (loop, future)

    def wake() -> None:
        for waiter in _waiters.pop(key):
            if not waiter.cancelled():
                waiter.set_result(None)

    def wake_from_any_thread(_: object) -> None:
        try:
            loop.call_soon_threadsafe(wake)
        except RuntimeError:  # The loop has closed.
            del _waiters[key]

    if key not in _waiters:
        _waiters[key] = []
        future.add_done_callback(wake_from_any_thread)
    waiter: asyncio.Future[None] = loop.create_future()
    _waiters[key].append(waiter)
    return waiter
