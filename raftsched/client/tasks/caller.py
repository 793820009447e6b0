"""Lets the client find the handler that is calling it, without importing the worker.

`wait` uses this to return when the handler is cancelled, and to tell the worker what it waits for.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from raftsched.client.tasks.records import Task


class Caller(Protocol):
    """What the client needs of a handler's context."""

    @property
    def cancelled(self) -> bool: ...

    def on_cancel(self, listener: Callable[[], object]) -> AbstractContextManager[None]: ...

    def note_awaited(self, task: Task | None) -> None: ...


current: ContextVar[Caller] = ContextVar("raftsched.context")
