"""A handler, and the exceptions by which it chooses how an attempt ends."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from raftsched import limits
from raftsched.errors import InvalidArgument


@dataclass(frozen=True, slots=True)
class Handler:
    """The function that runs the tasks of one type."""

    name: str
    function: Callable[..., Any]
    queue: str = limits.DEFAULT_QUEUE
    isolate: bool = False

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(
            type(self.function).__call__
        )

    def accepted(self, params: dict[str, Any]) -> dict[str, Any]:
        """Those of a run's parameters that it has arguments for."""
        arguments = inspect.signature(self.function).parameters
        if any(each.kind is each.VAR_KEYWORD for each in arguments.values()):
            return params
        return {name: value for name, value in params.items() if name in arguments}


class PermanentError(Exception):
    """Raise this from a handler to make the task a dead letter without further attempts."""


class AttemptFailed(Exception):
    """A failure that its message explains, so that no traceback is kept."""

    def __init__(
        self, message: str, *, permanent: bool = False, retry_after: timedelta | None = None
    ) -> None:
        super().__init__(message)
        self.permanent = permanent
        self.retry_after = retry_after


class Snooze(Exception):
    """Raise this from a handler to run the task again after `delay`, without spending an attempt.

    A number counts seconds.
    """

    def __init__(self, delay: timedelta | float) -> None:
        delay_s = delay.total_seconds() if isinstance(delay, timedelta) else delay
        if not 0 <= delay_s * limits.SECOND_US <= limits.MAX_DURATION_US:
            longest_days = limits.MAX_DURATION_US // limits.DAY_US
            raise InvalidArgument(f"delay must be from 0 to {longest_days} days; got {delay}")
        super().__init__(delay)
        self.delay = timedelta(seconds=delay_s)
