"""Waits for a task to finish, by repeated long polls."""

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError
from typing import Any, cast

from raftsched.client.tasks import caller
from raftsched.client.tasks.records import StoredTask, Task
from raftsched.client.transport.failover import FIRST_SEND_TIMEOUT_S, Nodes, Tries
from raftsched.client.transport.steps import Steps
from raftsched.client.values.times import set_duration
from raftsched.errors import Unavailable
from raftsched.v1.task_service_pb2 import WaitTaskRequest

# A frozen node cannot be told from one that is holding a poll, so polls are kept short.
FIRST_POLL_S = 1.0
LONGEST_POLL_S = 8.0
EARLY_ANSWER_PAUSE_S = 0.001


def wait(nodes: Nodes, request: WaitTaskRequest, timeout_s: float | None) -> Steps[Task]:
    """Poll until the task finishes. In a handler that is told to stop, raise CancelledError."""
    if (handler := caller.current.get(None)) is None:
        # The test cluster asks for long polls, or a wait of a month would take 300,000 of them.
        longest_s = getattr(nodes.transports[0], "longest_poll_s", LONGEST_POLL_S)
        return (yield from _poll(nodes, request, timeout_s, longest_s, lambda task: None))
    polls = _poll(nodes, request, timeout_s, LONGEST_POLL_S, handler.note_awaited)
    try:
        while not handler.cancelled:
            try:
                step = next(polls)
            except StopIteration as end:
                return cast(Task, end.value)
            if isinstance(step, Future):
                yield from _until_done_or_cancelled(step, handler)
            else:
                yield step
    finally:
        polls.close()
        handler.note_awaited(None)
    raise CancelledError(f"the handler was told to stop while it waited for task {request.id}")


def _until_done_or_cancelled(call: Future[Any], handler: caller.Caller) -> Steps[None]:
    either: Future[None] = Future()

    def wake(_: object = None) -> None:
        with contextlib.suppress(InvalidStateError):  # The other came first.
            either.set_result(None)

    with handler.on_cancel(wake):
        call.add_done_callback(wake)
        if not handler.cancelled:
            yield either


def _poll(
    nodes: Nodes,
    request: WaitTaskRequest,
    timeout_s: float | None,
    longest_poll_s: float,
    note_unfinished: Callable[[Task], None],
) -> Steps[Task]:
    remaining_s = math.inf if timeout_s is None else timeout_s
    poll_s = FIRST_POLL_S
    task: Task | None = None
    while True:
        started = time.monotonic()
        hold_s = min(poll_s, remaining_s)
        set_duration(request.wait, hold_s, "timeout")
        call_s = min(hold_s + nodes.timeout_s, remaining_s + FIRST_SEND_TIMEOUT_S)
        tries = Tries(nodes, call_s, hold_s).prefer_leader(request.tenant, request.id)
        try:
            response = yield from nodes.read("/raftsched.v1.TaskService/WaitTask", request, tries)
        except Unavailable:
            # Wait out an outage, unless the cluster never answered: the address is likely wrong.
            if task is None or nodes.closed:
                raise
        else:
            task = StoredTask(response.task)
            if task.state.finished:
                return task
            note_unfinished(task)
        elapsed_s = time.monotonic() - started
        # In a test on virtual time a poll takes no real time, but its wait still counts.
        remaining_s -= max(elapsed_s, hold_s)
        if remaining_s <= 0:
            raise TimeoutError(f"task {task.id} is still {task.state} after {timeout_s:g} s")
        if elapsed_s < hold_s:
            yield EARLY_ANSWER_PAUSE_S
        poll_s = min(2 * poll_s, longest_poll_s)
