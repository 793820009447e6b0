"""`Handler`, and the exceptions that a handler raises to choose how its attempt ends."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any

from raftsched import limits
from raftsched.client.values.item_signature import ItemSignature
from raftsched.client.values.signature import Signature
from raftsched.errors import InvalidArgument
from raftsched.worker.hooks import NO_HOOKS, Hooks

RetryOn = type[BaseException] | Iterable[type[BaseException]]


@dataclass(frozen=True)
class BatchLimits:
    """When a batch handler's batch is complete: at the first of these that it reaches."""

    max_size: int
    max_wait_s: float
    max_bytes: int


@dataclass(frozen=True)
class Handler:
    """The function that runs the tasks of one type."""

    name: str
    function: Callable[..., Any]
    queue: str = limits.DEFAULT_QUEUE
    isolate: bool = False
    # The handlers of its app, whose return annotations give the types of its inputs.
    app_handlers: Mapping[str, "Handler"] = field(default_factory=dict, compare=False, repr=False)
    # The argument names that the function allows, if it takes `**kwargs` and checks them itself.
    fields: tuple[str, ...] | None = None
    hooks: Hooks = field(default=NO_HOOKS, compare=False, repr=False)
    # The exceptions that are worth another attempt. None stands for all.
    retry_on: tuple[type[BaseException], ...] | None = None
    # Set if the function takes a list of items, each of which is a task.
    batch: BatchLimits | None = None
    # Makes a payload of a call's `args` and `kwargs`, if the function's signature does not say how.
    payload_of: Callable[[tuple[Any, ...], dict[str, Any]], object] | None = None

    def takes(self, name: str) -> bool:
        return self.signature.accepts(name) if self.fields is None else name in self.fields

    @cached_property
    def signature(self) -> Signature:
        return (Signature if self.batch is None else ItemSignature)(self.name, self.function)

    @cached_property
    def is_async(self) -> bool:
        """Whether it is an `async def`, with or without plain decorators round it."""
        return is_coroutine_function(inspect.unwrap(self.function, stop=is_coroutine_function))

    @cached_property
    def has_plain_wrapper(self) -> bool:
        return self.is_async and not is_coroutine_function(self.function)


def hooks_of(handlers: Iterable[Handler]) -> Hooks:
    """The hooks of the app that these handlers belong to."""
    return next((each.hooks for each in handlers if each.hooks is not NO_HOOKS), NO_HOOKS)


def is_coroutine_function(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def exception_classes(given: RetryOn) -> tuple[type[BaseException], ...]:
    classes: Any = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise InvalidArgument(f"retry_on must be exception classes; got {given!r}")
    return tuple(classes)


def is_retried(error: BaseException, retry_on: tuple[type[BaseException], ...] | None) -> bool:
    if isinstance(error, PermanentError):
        return False
    if retry_on is None:
        return True
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(retry_on) is not None
    return isinstance(error, retry_on)


class PermanentError(Exception):
    """Raise this from a handler to make the task a dead letter without further attempts."""


class AttemptFailed(Exception):
    """A failure whose message says enough, so the task's error gets no traceback."""

    def __init__(
        self, message: str, *, permanent: bool = False, retry_after: timedelta | None = None
    ) -> None:
        super().__init__(message)
        self.permanent = permanent
        self.retry_after = retry_after


class Snooze(Exception):
    """Raise this from a handler to run the task again after `delay`, without using up an attempt.

    `delay` is a timedelta or a number of seconds.
    """

    def __init__(self, delay: timedelta | float) -> None:
        delay_s = delay.total_seconds() if isinstance(delay, timedelta) else delay
        if not 0 <= delay_s * limits.SECOND_US <= limits.MAX_DURATION_US:
            longest_days = limits.MAX_DURATION_US // limits.DAY_US
            raise InvalidArgument(f"delay must be from 0 to {longest_days} days; got {delay}")
        super().__init__(delay)
        self.delay = timedelta(seconds=delay_s)
