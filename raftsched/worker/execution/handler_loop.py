"""`HandlerLoop`, the event loop of a process's `async def` handlers and lifespans."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_CLOSE_S = 1.0


class HandlerLoop:
    """The caller's loop if one is lent, or else a loop on a new thread, started on first use."""

    def __init__(self, lent: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = lent
        self._thread: threading.Thread | None = None
        self._closed = False

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._thread = threading.Thread(target=self._run, name="raftsched-loop", daemon=True)
            self._thread.start()
        return self._loop

    @property
    def is_current(self) -> bool:
        """Whether the caller is on the loop's own thread."""
        return threading.current_thread() is self._thread

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def close(self) -> None:
        """Stop the loop, unless it was lent."""
        if self._thread is not None:
            self.loop.call_soon_threadsafe(self._stop)
            self._thread.join(_CLOSE_S)  # a handler may be blocking the loop

    def _run(self) -> None:
        # On exit, asyncio.Runner cancels what is left on the loop, and closes it.
        with asyncio.Runner(loop_factory=lambda: self.loop):
            asyncio.set_event_loop(self.loop)
            while not self._closed:
                # These two escape the loop from any asyncio task that a handler has made.
                with contextlib.suppress(SystemExit, KeyboardInterrupt):
                    self.loop.run_forever()

    def _stop(self) -> None:
        self._closed = True
        self.loop.stop()
