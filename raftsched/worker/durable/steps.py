"""`Step`: runs a function under a retry policy, and records its result or its final failure."""

import contextlib
import functools
import inspect
import logging
import sys
import time
import typing
import uuid
from collections import abc
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Generic, TypedDict, TypeVar

from raftsched import limits, tracing
from raftsched.client.tasks import caller
from raftsched.client.tasks.options import options_message
from raftsched.client.values import codecs, payloads
from raftsched.client.values.conversion import Converter
from raftsched.client.values.signature import Mismatch
from raftsched.client.values.times import Seconds, set_duration
from raftsched.errors import InvalidArgument
from raftsched.timing.backoff import retry_delay_us
from raftsched.v1 import journal_service_pb2 as pb
from raftsched.v1.task_pb2 import BACKOFF_FIXED, ENTRY_KIND_STEP, TaskOptions
from raftsched.worker.durable import exceptions
from raftsched.worker.durable.driving import Work
from raftsched.worker.durable.exceptions import DurableError
from raftsched.worker.durable.replay import Replay, RunningStep, running_step
from raftsched.worker.execution.mismatch import PayloadMismatch
from raftsched.worker.execution.tracebacks import describe
from raftsched.worker.handler import (
    AttemptFailed,
    RetryOn,
    Snooze,
    exception_classes,
    is_retried,
)

T = TypeVar("T")

logger = logging.getLogger("raftsched.worker.steps")

_KEY_NAMESPACE = uuid.UUID("6f1d1c0e-5b0a-4c43-9d6e-0a7c1b52e8a4")
_AWAITABLES = (abc.Awaitable, abc.Coroutine)


class DurableStepOptions(TypedDict, total=False):
    """How a step is retried, where that differs from its task, and the type of its result."""

    max_attempts: int | None
    backoff: str | None
    retry_delay: Seconds | None
    max_retry_delay: Seconds | None
    retry_jitter: float | None
    retry_on: RetryOn | None
    returns: Any


class Policy:
    """A step's checked options."""

    def __init__(self, options: DurableStepOptions) -> None:
        if unknown := options.keys() - (known := DurableStepOptions.__annotations__.keys()):
            raise InvalidArgument(
                f"a step has no option {min(unknown)!r}; the options are {', '.join(known)}"
            )
        given: dict[str, Any] = dict(options)
        self.returns = given.pop("returns", inspect.Parameter.empty)
        retry_on = given.pop("retry_on", None)
        self.retry_on = None if retry_on is None else exception_classes(retry_on)
        self._overrides = options_message(given)

    def over(self, task: TaskOptions) -> TaskOptions:
        options = TaskOptions()
        options.CopyFrom(task)
        if task.at_most_once:
            options.max_attempts = 1
        # Merging alone would combine the seconds of one duration with the nanos of another.
        for field, _ in self._overrides.ListFields():
            options.ClearField(field.name)  # type: ignore[arg-type]
        options.MergeFrom(self._overrides)
        return options


TASK_POLICY = Policy({})


class Step(Generic[T]):
    """The operation behind `ctx.step`."""

    def __init__(self, replay: Replay, name: str, call: functools.partial[Any], policy: Policy):
        self._replay = replay
        self._call = call
        self._policy = policy
        self._key = replay.claim(ENTRY_KIND_STEP, name)
        try:
            self._converter = _result_converter(call.func, policy.returns)
        except Mismatch as error:
            advice = "Give its result's type with ctx.options(returns=...).step(...)"
            raise replay.fail(DurableError(f"step {name!r}: {error}. {advice}")) from None

    def recorded(self) -> pb.JournalEntry | None:
        entry = self._replay.known(self._key)
        return None if entry is None or _is_due(entry) else entry

    def perform(self, may_block: bool) -> Work[pb.JournalEntry]:
        replay = self._replay
        entry = replay.entries.get(self._key)
        while True:
            replay.raise_if_stopped()
            write = replay.new_write(self._key)
            write.step.SetInParent()
            if not write.cancelled:
                yield from replay.begin(may_block)
                yield from self._try(write.step, entry.failed_tries if entry else 0)
            [entry] = yield from replay.write([write], may_block)
            if not _is_due(entry):
                return entry

    def outcome(self, entry: pb.JournalEntry) -> T:
        what = f"the recorded result of step {entry.name!r}"
        if entry.status == pb.ENTRY_STATUS_SUCCEEDED:
            result: T = read_record(self._replay, entry.result, what, self._converter.decode)
            return result
        error = read_record(self._replay, entry.error.encode(), what, bytes.decode)
        details = read_record(self._replay, entry.error_details, what, bytes)
        raise exceptions.rebuild(entry.name, entry.failed_tries, error, details)

    def _try(self, write: pb.StepWrite, failed_tries: int) -> Work[None]:
        """Run the function once, and fill in the write."""
        context, (_, name, earlier) = self._replay.context, self._key
        # An operator who retries from a step wants its effect again, so a rewind changes the key.
        task_key = f"{context.idempotency_key} {context.leased.journal_rewinds}"
        key = str(uuid.uuid5(_KEY_NAMESPACE, f"{task_key} {earlier} {name}"))
        step, value, failure = RunningStep(context, name, key), None, None
        started_s = time.monotonic()
        # On a thread that the handler made, `context()` would not be set.
        outer_context, outer_step = caller.current.set(context), running_step.set(step)
        try:
            with _span_of(name, failed_tries + 1) if tracing.is_on() else contextlib.nullcontext():
                value = yield self._call
        except Snooze:
            raise
        except Exception as error:
            failure = error
        finally:
            running_step.reset(outer_step)
            caller.current.reset(outer_context)
        set_duration(write.run_time, time.monotonic() - started_s, "run_time")
        if step.made_nested_call and isinstance(failure, DurableError):
            raise failure
        # A step that was told to stop may do so by raising, which says nothing about the step.
        if step.made_nested_call or (failure is not None and context.cancelled):
            self._replay.raise_if_stopped()
        if failure is None:
            write.result = self._encoded(value)
        else:
            self._describe_failure(write, failure, failed_tries + 1, key)

    def _encoded(self, value: object) -> bytes:
        """A result that cannot be recorded is no failure of the step, whose effect has happened."""
        subject = f"the result of step {self._key.name!r}"
        try:
            data = payloads.encode(value)
        except (TypeError, ValueError, RecursionError) as error:
            cause = f"cannot be written as JSON: {error}"
            if inspect.iscoroutine(value):
                value.close()
                cause = "is a coroutine: use `await ctx.step_async(...)`"
            raise self._replay.fail(DurableError(f"{subject} {cause}")) from None
        if value is not None:
            data = self._through_codec(data)
        if len(data) > limits.MAX_RESULT_BYTES:
            cause = f"is {len(data)} bytes; the limit is {limits.MAX_RESULT_BYTES}"
            raise self._replay.fail(DurableError(f"{subject} {cause}"))
        return data

    def _through_codec(self, data: bytes) -> bytes:
        if (codec := self._replay.context.hooks.codec) is None:
            return data
        try:
            return codecs.encode(codec, data)
        except Exception as error:
            message = f"the codec cannot encode the record of step {self._key.name!r}: {error!r}"
            raise self._replay.fail(AttemptFailed(message)) from error

    def _describe_failure(
        self, write: pb.StepWrite, error: Exception, tries: int, key: str
    ) -> None:
        context = self._replay.context
        write.failed_tries = tries
        write.error = context.encoded(describe(error), limits.MAX_ERROR_BYTES)
        options = self._policy.over(context.leased.options)
        is_final = tries >= options.max_attempts or not self._is_retried(error)
        if is_final:
            write.error_details = self._through_codec(exceptions.describe(error))
        else:
            delay_us = retry_delay_us(
                tries,
                first_us=options.retry_delay.ToMicroseconds(),
                cap_us=self._cap_us(options),
                doubling=options.backoff != BACKOFF_FIXED,
                jitter=options.retry_jitter,
                seed=f"{key} {tries}".encode(),
            )
            write.retry_after.FromMicroseconds(delay_us)
        logger.warning(
            "%s task %s: step %r failed on try %d%s",
            *(context.type, context.task_id, self._key.name, tries, ", its last" * is_final),
            exc_info=error,
        )

    @staticmethod
    def _cap_us(options: TaskOptions) -> int:
        """A step's long first delay is not cut to its task's longest one."""
        return max(options.max_retry_delay.ToMicroseconds(), options.retry_delay.ToMicroseconds())

    def _is_retried(self, error: Exception) -> bool:
        handler, retry_on = self._replay.context.handler, self._policy.retry_on
        if retry_on is None and handler is not None:
            retry_on = handler.retry_on
        return is_retried(error, retry_on)


def read_record(replay: Replay, data: bytes, what: str, decode: Callable[[bytes], T]) -> T:
    """Decode something from the journal. If that fails, the task waits for another release."""
    try:
        return decode(replay.context.decoded(data, what))
    except AttemptFailed as error:
        message = str(error)
    except (Mismatch, ValueError, RecursionError) as error:
        message = f"{what} does not fit its type: {error}. Deploy a type that fits it"
    # The task of a mismatch is offered again, but this one's handler has begun.
    kind = AttemptFailed if replay.context.leased.options.at_most_once else PayloadMismatch
    raise replay.fail(kind(message))


@contextlib.contextmanager
def _span_of(name: str, try_number: int) -> Iterator[None]:
    with tracing.span_of_step(name, try_number):
        try:
            yield
            return
        except Snooze as raised:  # It is raised outside the span, since it is not an error.
            snooze = raised
    raise snooze


def _is_due(entry: pb.JournalEntry) -> bool:
    return entry.status == pb.ENTRY_STATUS_PENDING and not entry.HasField("wake_time")


def _result_converter(function: Any, returns: Any) -> Converter:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _result_converter(function.func, returns)
    if returns is inspect.Parameter.empty:
        if isinstance(function, type):
            returns = function
        else:
            if not inspect.isroutine(function):
                function = type(function).__call__
            returns = getattr(function, "__annotations__", {}).get("return", Any)
    if typing.get_origin(returns) in _AWAITABLES:
        returns = typing.get_args(returns)[-1]
    return converter_of(returns, getattr(function, "__module__", None))


def converter_of(annotation: Any, module: str | None) -> Converter:
    """Making a converter costs more than a step, and a closure is a new function at each call."""
    try:
        return _cached_converter(annotation, module)
    except TypeError:  # The annotation cannot be hashed.
        return _cached_converter.__wrapped__(annotation, module)


@functools.lru_cache(maxsize=1024)
def _cached_converter(annotation: Any, module: str | None) -> Converter:
    names = getattr(sys.modules.get(module or ""), "__dict__", {})
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return Converter(typing.get_type_hints(holder, names, include_extras=True)["value"])
    except (NameError, TypeError, AttributeError, SyntaxError) as error:
        raise Mismatch(f"{annotation!r} cannot be used as a type: {error}") from None
