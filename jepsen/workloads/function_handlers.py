"""Durable functions that carry out a random plan through the SDK, and record what they are told."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import raftsched
from jepsen.history import Decided, Place, Tried
from jepsen.random_functions import COMPENSATION, ORIGIN_LABEL, STEP_TRIES, Operation, Plan
from jepsen.recorder import Recorder, now_us
from jepsen.rig.arguments import DIRECTORY_VARIABLE
from jepsen.workloads.handlers import PlannedFailure
from jepsen.workloads.session import instant
from raftsched.client.enums import EntryKind, EntryStatus
from raftsched.limits import SECOND_US

app = raftsched.App()
_durable = app.task(retry_delay=0.1, max_retry_delay=0.5, max_attempts=99, max_lost_leases=99)


@_durable
def function(plan: Plan) -> int:
    attempt = _Attempt(plan, is_async=False)
    try:
        for operation in plan.operations:
            with attempt.watching(operation):
                attempt.note(operation, attempt.call(operation))
    except raftsched.Cancelled:
        with attempt.watching(COMPENSATION):
            attempt.note(COMPENSATION, attempt.call(COMPENSATION))
        raise
    return attempt.end()


@_durable
async def async_function(plan: Plan) -> int:
    attempt = _Attempt(plan, is_async=True)
    try:
        for operation in plan.operations:
            with attempt.watching(operation):
                attempt.note(operation, await attempt.call(operation))
    except raftsched.Cancelled:
        with attempt.watching(COMPENSATION):
            attempt.note(COMPENSATION, await attempt.call(COMPENSATION))
        raise
    return attempt.end()


class _Attempt:
    def __init__(self, plan: Plan, is_async: bool) -> None:
        self._plan = plan
        self._is_async = is_async
        self._context = context = raftsched.context()
        self._lease = context.task_id, context.fencing_token
        self._children: list[raftsched.Child] = []

    def call(self, operation: Operation) -> Any:
        """Make the durable call. In an `async def`, the caller awaits what this returns."""
        context, is_async, name = self._context, self._is_async, operation.name
        place, seconds = Place.of(operation, self._plan.round), operation.seconds
        until_us = now_us() + round((seconds or 0) * SECOND_US)
        if operation.kind in (EntryKind.SLEEP, EntryKind.RECEIVE):
            _recorder().record(Tried(*self._lease, place, now_us(), until_us=until_us))
        match operation.kind:
            case EntryKind.STEP:
                steps = context.options(max_attempts=STEP_TRIES)
                step: Any = steps.step_async if is_async else steps.step
                return step(name, self._work, operation, place)
            case EntryKind.SLEEP:
                end = instant(until_us) if operation.until_instant else seconds or 0
                return (context.sleep_async if is_async else context.sleep)(end, name=name)
            case EntryKind.RECEIVE:
                receive: Any = context.receive_async if is_async else context.receive
                return receive(name, int, timeout=seconds)
            case EntryKind.CHILD:
                start = context.start_async if is_async else context.start
                return start(self._new_child(operation), name=name)
        join = context.join_async if is_async else context.join
        return join(self._children, return_exceptions=True)

    @contextmanager
    def watching(self, operation: Operation) -> Iterator[None]:
        """Record what a call raises. Only a cancel ends the function."""
        place = Place.of(operation, self._plan.round)
        try:
            yield
        except PlannedFailure as failure:
            self._record(place, EntryStatus.FAILED, str(failure))
        except TimeoutError:
            self._record(place, EntryStatus.TIMED_OUT)
        except raftsched.Cancelled:
            joined = [place.of_joined(child.id) for child in self._children]
            for each in joined if operation.kind is EntryKind.JOIN else [place]:
                self._record(each, EntryStatus.CANCELLED)
            raise

    def note(self, operation: Operation, result: Any) -> None:
        """Record what a call returned."""
        place = Place.of(operation, self._plan.round)
        if operation.kind is EntryKind.CHILD:
            self._children.append(result)
            self._record(place, EntryStatus.STARTED, result.id)
        elif operation.kind is EntryKind.JOIN:
            for child, end in zip(self._children, result, strict=True):
                if isinstance(end, Exception):
                    self._record(place.of_joined(child.id), EntryStatus.FAILED)
                else:
                    self._record(place.of_joined(child.id), EntryStatus.SUCCEEDED, str(end))
        else:
            self._record(place, EntryStatus.SUCCEEDED, "" if result is None else str(result))

    def end(self) -> int:
        if plan := self._plan.next:
            self._context.restart(plan)
        if self._plan.fails:
            raise raftsched.PermanentError("as planned")
        return self._context.fencing_token

    def _work(self, step: Operation, place: Place) -> int:
        time.sleep(step.seconds or 0)
        value = random.getrandbits(48)
        _recorder().record(Tried(*self._lease, place, now_us(), str(value)))
        if random.random() < step.failure_share:
            raise PlannedFailure(value)
        return value

    def _new_child(self, start: Operation) -> raftsched.NewTask:
        assert start.child is not None
        parent = self._context.task_id, self._plan.round
        handler = function if self._is_async else async_function
        labels = {ORIGIN_LABEL: start.origin_of_child(*parent)}
        return handler.options(key=start.key_of_child(*parent), labels=labels).new_task(start.child)

    def _record(self, place: Place, status: EntryStatus, value: str = "") -> None:
        _recorder().record(Decided(*self._lease, place, now_us(), status, value))


@cache
def _recorder() -> Recorder:
    return Recorder(Path(os.environ[DIRECTORY_VARIABLE]), f"functions-{os.getpid()}-{now_us()}")
