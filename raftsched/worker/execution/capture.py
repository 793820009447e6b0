"""Copies what a handler logs or prints into its attempt's log, and still lets it through.

Anyone who can read a task can read its log. So a log record is copied only if the program's own
logging emits it, and only after that logging has redacted it.
"""

import contextlib
import copy
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from logging.handlers import MemoryHandler, QueueHandler, QueueListener
from typing import Any, NamedTuple, TextIO

from raftsched.worker.task_context import current

_FORMAT = logging.Formatter("%(levelname)s %(name)s: %(message)s")
_MESSAGE_FORMAT = logging.Formatter()

# This logger's records are not copied, since the attempt's error already holds the failure.
_FAILURE_LOGGER = "raftsched.worker.invoke"

_lock = threading.Lock()
_undo = contextlib.ExitStack()
_users = 0


class _Emission(NamedTuple):
    """A log handler that emits a record, and the record as that handler's filters have left it."""

    handler: logging.Handler
    record: logging.LogRecord


class _Dispatch(threading.local):
    """The record that this thread is passing to log handlers, and those that have taken it."""

    record: logging.LogRecord | None = None
    taken: list[_Emission]


_dispatch = _Dispatch()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Capture output within the block. The hooks are process-wide, so users of them are counted."""
    global _users
    with _lock:
        if (_users := _users + 1) == 1:
            _copy_records()
            _copy_stream("stdout")
            _copy_stream("stderr")
    try:
        yield
    finally:
        with _lock:
            if not (_users := _users - 1):
                _undo.close()


def skip_current_record() -> None:
    """Keep the current record out of the attempt's log. Call it from the last log handler."""
    _dispatch.taken = []


def _stop_in_forked_child() -> None:
    """Stop capturing after a fork: nobody reads the child's copy, and a lock may be held."""
    global _lock, _users
    _lock, _users = threading.Lock(), 0
    _undo.close()


os.register_at_fork(after_in_child=_stop_in_forked_child)


def _copy_records() -> None:
    """Patch `logging` to observe it, so that no filter runs twice and no configuration changes.

    A log handler of our own could not see what the others drop, and would turn `basicConfig` off.
    """
    call_handlers = logging.Logger.callHandlers  # which comes after the logger's level and filters
    apply_filters = logging.Handler.filter  # which comes after the handler's level

    def call_and_copy(logger: logging.Logger, record: logging.LogRecord) -> None:
        context = current.get(None)
        if context is None or _dispatch.record is not None:
            call_handlers(logger, record)
            return
        _dispatch.record, _dispatch.taken = record, []
        try:
            call_handlers(logger, record)
            with contextlib.suppress(Exception):  # `logging` reports a bad format by itself.
                if record.name != _FAILURE_LOGGER and (text := _emitted_text(logger)):
                    context.open_notes().write(text + "\n")
        finally:
            _dispatch.record, _dispatch.taken = None, []

    def filter_and_note(handler: logging.Handler, record: logging.LogRecord) -> Any:
        verdict = apply_filters(handler, record)
        if verdict and record is _dispatch.record:
            with contextlib.suppress(Exception):  # If a filter cannot be tried, nothing is copied.
                _dispatch.taken += _follow(_emission(handler, record, verdict))
        return verdict

    _replace(logging.Logger, "callHandlers", call_and_copy)
    _replace(logging.Handler, "filter", filter_and_note)


def _emission(handler: logging.Handler, record: logging.LogRecord, verdict: object) -> _Emission:
    # From Python 3.12 on, a filter may return another record to be used in place of the first.
    return _Emission(handler, verdict if isinstance(verdict, logging.LogRecord) else record)


def _emitted_text(logger: logging.Logger) -> str | None:
    """The text to copy: the record in our format, or in a formatter's if that hid any of it."""
    emissions = _dispatch.taken
    # A file may be meant for few readers. If there is a console, only what it shows is copied.
    if any(map(_is_console, _handlers_of(logger))):
        emissions = [each for each in emissions if _is_console(each.handler)]
    if not emissions:
        return None
    # Formatting caches the traceback's text in the record, hence the copies.
    texts = [handler.format(copy.copy(record)) for handler, record in emissions]
    plain = copy.copy(emissions[0].record)
    lines = _MESSAGE_FORMAT.format(plain).splitlines()
    for text in texts:
        if not all(line in text or json.dumps(line)[1:-1] in text for line in lines):
            return text
    return _FORMAT.format(plain)


def _follow(emission: _Emission) -> Iterator[_Emission]:
    """Follow a record through queues and buffers, to the handlers that will write it.

    Those run later, perhaps after the attempt has ended, so their verdict is worked out now. It is
    worked out on copies, since a filter may alter the record or remember what it has seen.
    """
    targets = _targets_of(emission.handler)
    if targets is None:
        yield emission
        return
    record = copy.copy(emission.record)
    if isinstance(emission.handler, QueueHandler):
        record = emission.handler.prepare(record)
    for target in targets:
        filterer = logging.Filterer()
        filterer.filters = copy.deepcopy(target.filters)
        if record.levelno >= target.level and (verdict := filterer.filter(record)):
            yield from _follow(_emission(target, record, verdict))


def _targets_of(handler: logging.Handler) -> list[logging.Handler] | None:
    """The handlers to which a queue or buffer handler forwards records; None for other handlers."""
    if isinstance(handler, MemoryHandler):
        return [] if handler.target is None else [handler.target]
    if not isinstance(handler, QueueHandler):
        return None
    # A queue has no reference to its listener, so find the listener through its thread's target.
    methods = (getattr(thread, "_target", None) for thread in threading.enumerate())
    return [
        target
        for owner in (getattr(method, "__self__", None) for method in methods)
        if isinstance(owner, QueueListener) and owner.queue is handler.queue
        for target in owner.handlers
    ]


def loggers_reached_from(logger: logging.Logger) -> Iterator[logging.Logger]:
    """The logger, and the ancestors that its records propagate to."""
    yield logger
    if logger.propagate and logger.parent is not None:
        yield from loggers_reached_from(logger.parent)


def _handlers_of(logger: logging.Logger) -> Iterator[logging.Handler]:
    for each in loggers_reached_from(logger):
        for handler in each.handlers:
            yield from _targets_of(handler) or [handler]


def _is_console(handler: logging.Handler) -> bool:
    consoles = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return isinstance(handler, logging.StreamHandler) and (
        handler.stream is not None and _unwrapped(handler.stream) in map(_unwrapped, consoles)
    )


def _unwrapped(stream: object) -> object:
    return stream._stream if isinstance(stream, _Tee) else stream


def _copy_stream(name: str) -> None:
    if (stream := getattr(sys, name)) is not None:
        _replace(sys, name, _Tee(stream))


def _replace(owner: object, name: str, replacement: "_Tee | Callable[..., Any]") -> None:
    """Replace an attribute until capturing ends. If the program also does, its value stays."""
    original = getattr(owner, name)

    def restore() -> None:
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)

    setattr(owner, name, replacement)
    _undo.callback(restore)


class _Tee:
    """Wraps stdout or stderr, and copies what a handler writes into its attempt's log."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        context = current.get(None)
        # What `logging` writes is copied as a record, also when a buffer is flushed later.
        by_logging = _dispatch.record is not None or sys._getframe(1).f_globals is vars(logging)
        if context is not None and not by_logging:
            context.open_notes().write(text)
        return written

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)
