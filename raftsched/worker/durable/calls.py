"""The durable calls of a handler's context, such as `step` and `sleep`."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar, Unpack, cast, overload

from raftsched import ids, tracing
from raftsched.client.tasks import new_task
from raftsched.client.tasks.new_task import NewTask
from raftsched.client.tasks.task_type import Arguments, TaskType
from raftsched.client.values.times import Seconds
from raftsched.v1 import task_pb2
from raftsched.worker.durable.exceptions import DurableError, Restart
from raftsched.worker.durable.replay import Journals, Replay
from raftsched.worker.durable.steps import TASK_POLICY, DurableStepOptions, Policy, Step
from raftsched.worker.durable.waits import Child, Join, Receive, Sleep, Start, StartOne
from raftsched.worker.handler import Handler, is_coroutine_function
from raftsched.worker.hooks import NO_HOOKS, Hooks

if TYPE_CHECKING:
    from raftsched.v1.worker_service_pb2 import LeasedTask
    from raftsched.worker.task_context import Context

P = ParamSpec("P")
T = TypeVar("T")

_opening = threading.Lock()


class StepRunner:
    """Runs steps with one set of options. `ctx.options(...)` returns one."""

    __slots__ = ()

    def _steps(self) -> tuple[DurableCalls, Policy]:
        raise NotImplementedError

    def step(self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the function and record its result. A later attempt gets that without the call.

        The result comes back as the function's return annotation, or else as plain JSON. If the
        function raises, it is tried again as the task would be. Its last failure is recorded too,
        and raised as a `StepFailed` that is also of the original class.
        """
        context, policy = self._steps()
        replay = context._blocking("step")
        call = _bound(function, args, kwargs)
        if is_coroutine_function(call):
            message = f"step {name!r} is an `async def`: use `await ctx.step_async(...)`"
            raise replay.fail(DurableError(message))
        return replay.run(Step[T](replay, name, call, policy))

    @overload
    def step_async(
        self, name: str, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def step_async(
        self, name: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, T]: ...

    def step_async(
        self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Coroutine[Any, Any, Any]:
        """Like `step`, to be awaited. A plain `def` is called on a thread."""
        context, policy = self._steps()
        replay = context._replay()
        return replay.run_async(Step(replay, name, _bound(function, args, kwargs), policy))


class _WithOptions(StepRunner):
    def __init__(self, context: DurableCalls, policy: Policy) -> None:
        self._context = context
        self._policy = policy

    def _steps(self) -> tuple[DurableCalls, Policy]:
        return self._context, self._policy


class DurableCalls(StepRunner):
    """The part of `Context` that records a handler's progress in its task's journal.

    The `_async` forms are plain functions that return a coroutine. So calls are counted in the
    order in which they are written, whichever of them asyncio runs first.
    """

    __slots__ = ("async_task", "handler", "journals", "leased", "replay")

    leased: LeasedTask
    handler: Handler | None  # set when it is called
    journals: Journals | None
    replay: Replay | None  # made by the first durable call
    async_task: asyncio.Task[Any] | None  # the one that runs an `async def` handler

    @property
    def hooks(self) -> Hooks:
        return self.handler.hooks if self.handler else NO_HOOKS

    def options(self, **options: Unpack[DurableStepOptions]) -> StepRunner:
        """Return an object whose `step` and `step_async` use these options.

        The retry options replace the task's, and `returns` replaces the return annotation.
        """
        return _WithOptions(self, Policy(options))

    def sleep(self, duration: Seconds | datetime, *, name: str = "sleep") -> None:
        """Go on after a time, or at an instant. Meanwhile the task holds no slot and no process."""
        replay = self._blocking("sleep")
        replay.run(Sleep(replay, name, duration))

    def sleep_async(
        self, duration: Seconds | datetime, *, name: str = "sleep"
    ) -> Coroutine[Any, Any, None]:
        """Like `sleep`, to be awaited."""
        replay = self._replay()
        return replay.run_async(Sleep(replay, name, duration))

    @overload
    def receive(self, name: str, type: type[T], *, timeout: Seconds | None = None) -> T: ...

    @overload
    def receive(self, name: str, type: Any = Any, *, timeout: Seconds | None = None) -> Any: ...

    def receive(self, name: str, type: Any = Any, *, timeout: Seconds | None = None) -> Any:
        """Return the payload of the oldest signal with this name, as `type`, or wait for one.

        The wait holds no slot. Raises TimeoutError if none comes within `timeout`, and
        InvalidArgument if the payload does not fit.
        """
        replay = self._blocking("receive")
        return replay.run(Receive(replay, name, type, timeout))

    @overload
    def receive_async(
        self, name: str, type: type[T], *, timeout: Seconds | None = None
    ) -> Coroutine[Any, Any, T]: ...

    @overload
    def receive_async(
        self, name: str, type: Any = Any, *, timeout: Seconds | None = None
    ) -> Coroutine[Any, Any, Any]: ...

    def receive_async(
        self, name: str, type: Any = Any, *, timeout: Seconds | None = None
    ) -> Coroutine[Any, Any, Any]:
        """Like `receive`, to be awaited."""
        replay = self._replay()
        return replay.run_async(Receive(replay, name, type, timeout))

    def start(self, task: NewTask, *, name: str | None = None) -> Child:
        """Submit a task as a child, exactly once. `name` is by default the child's type.

        Raises AlreadyExists if the child's id belongs to a task with other content, and
        FailedPrecondition if it would wait behind this task in an ordered queue.
        """
        replay = self._blocking("start")
        return cast(Child, replay.run(StartOne(replay, [task], name)))

    def start_async(self, task: NewTask, *, name: str | None = None) -> Coroutine[Any, Any, Child]:
        """Like `start`, to be awaited."""
        replay = self._replay()
        return replay.run_async(StartOne(replay, [task], name))

    def start_many(self, tasks: Iterable[NewTask], *, name: str | None = None) -> list[Child]:
        """Like `start` for each task, but with one commit for hundreds of them."""
        replay = self._blocking("start_many")
        return replay.run(Start(replay, tasks, name))

    def start_many_async(
        self, tasks: Iterable[NewTask], *, name: str | None = None
    ) -> Coroutine[Any, Any, list[Child]]:
        """Like `start_many`, to be awaited."""
        replay = self._replay()
        return replay.run_async(Start(replay, tasks, name))

    def join(self, children: Iterable[Child], *, return_exceptions: bool = False) -> list[Any]:
        """Wait without a slot until all the children have ended, and return their results in order.

        Raises the TaskError of the first that did not succeed. With `return_exceptions`, such
        errors take the place of results instead.
        """
        replay = self._blocking("join")
        return replay.run(Join(replay, children, return_exceptions))

    def join_async(
        self, children: Iterable[Child], *, return_exceptions: bool = False
    ) -> Coroutine[Any, Any, list[Any]]:
        """Like `join`, to be awaited."""
        replay = self._replay()
        return replay.run_async(Join(replay, children, return_exceptions))

    def restart(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """End this run, and have the handler called afresh with these arguments.

        The task keeps its id and its unread signals, and gets an empty journal. This does no I/O,
        so an `async def` calls it too.
        """
        replay = self._replay()
        replay.refuse_within_step()
        replay.next_payload = self._next_payload(args, kwargs)
        raise Restart(*args, **kwargs)

    def write_child(self, task: NewTask, message: task_pb2.NewTask) -> int:
        """Fill in a child as `submit` would, with the app's hooks and codec. Returns its size."""
        hooks = self.hooks
        submit_hooks = [new_task.stamp_trace, *hooks.submit] if tracing.is_on() else hooks.submit
        if submit_hooks or hooks.codec:
            task = new_task.prepared(task, hooks.task_types, submit_hooks, hooks.codec)
        size_bytes = new_task.write(task, message, ids.new_id(), hooks.task_types)
        if task.id is None:
            message.id = ""  # The cluster derives one, which a repeated write finds again.
        return size_bytes

    def _next_payload(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        handler = self.handler
        assert handler is not None
        if handler.payload_of is not None:
            task = NewTask(handler.name, handler.payload_of(args, kwargs))
        else:
            task = NewTask(
                TaskType(handler.name, handler.signature, {}, {}),
                Arguments(handler.signature.bind(args, kwargs)),
                content_type=self.leased.options.content_type,
            )
        return new_task.checked(new_task.prepared(task, {}, (), handler.hooks.codec)).payload

    def _steps(self) -> tuple[DurableCalls, Policy]:
        return self, TASK_POLICY

    def _replay(self) -> Replay:
        if self.replay is None:
            if self.handler is not None and self.handler.batch is not None:
                raise DurableError("durable steps cannot be used in a batch handler")
            if self.journals is None:
                raise DurableError("this handler has no journal, so it cannot make durable calls")
            with _opening:
                self.replay = self.replay or Replay(cast("Context", self), self.journals)
        return self.replay

    def _blocking(self, call: str) -> Replay:
        replay = self._replay()
        if (loop := asyncio._get_running_loop()) is not None and not self._may_block(loop):
            message = f"ctx.{call} would block the event loop: use `await ctx.{call}_async(...)`"
            raise replay.fail(DurableError(message))
        return replay

    def _may_block(self, loop: asyncio.AbstractEventLoop) -> bool:
        """Only a test calls a `def` handler on an event loop."""
        return False


def _bound(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> partial[Any]:
    if not callable(function):
        raise TypeError(
            "a step takes a function and then its arguments, as in"
            f' ctx.step("charge", charge, order); got {type(function).__name__}'
        )
    return partial(function, *args, **kwargs)
