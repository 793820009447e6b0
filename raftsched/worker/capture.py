"""Copies what a handler logs or prints into its attempt's notes. It still goes where it would."""

import contextlib
import copy
import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from raftsched.worker.task_context import current

_FORMAT = logging.Formatter("%(levelname)s %(name)s: %(message)s")

_lock = threading.Lock()
_undo = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """It holds for the whole process, so the workers in one share it."""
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


def _copy_records() -> None:
    """A handler on the root logger would turn `basicConfig` off, and miss some loggers."""
    call_handlers = logging.Logger.callHandlers  # which comes after the logger's filters

    def copy_and_call(self: logging.Logger, record: logging.LogRecord) -> None:
        if (context := current.get(None)) is not None:
            with contextlib.suppress(Exception):  # `logging` reports a bad format by itself.
                # Formatting caches the traceback's text, which the program may format otherwise.
                context.open_notes().write(_FORMAT.format(copy.copy(record)) + "\n")
        call_handlers(self, record)

    def restore() -> None:
        if logging.Logger.callHandlers is copy_and_call:
            logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign]

    logging.Logger.callHandlers = copy_and_call  # type: ignore[method-assign]
    _undo.callback(restore)


def _copy_stream(name: str) -> None:
    def restore() -> None:
        if getattr(sys, name) is tee:
            setattr(sys, name, stream)

    if (stream := getattr(sys, name)) is not None:
        setattr(sys, name, tee := _Tee(stream))
        _undo.callback(restore)


class _Tee:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        context = current.get(None)
        # What `logging` writes has been copied already, as a record.
        if context is not None and sys._getframe(1).f_globals is not vars(logging):
            context.open_notes().write(text)
        return written

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)
