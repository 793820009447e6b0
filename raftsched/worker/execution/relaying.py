"""The messages in which an isolated process sends its worker output, progress and log records."""

import contextlib
import contextvars
import logging
import os
import pickle
import threading
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

from raftsched.v1.worker_service_pb2 import Report, WorkRequest
from raftsched.worker.execution.capture import loggers_reached_from, skip_current_record
from raftsched.worker.execution.notes import Awaited, Notes
from raftsched.worker.task_context import Context, current

_BATCH_S = 0.1
# The first writes in each batch period are sent at once, so that a crash loses none of them.
_PROMPT_WRITES = 100


class Loaded(NamedTuple):
    """A process's first message. If it has an error, the process then exits."""

    error: str | None = None


class Ended(NamedTuple):
    """The last message about an attempt, with its serialized Report or a batch's reports."""

    report: bytes


class Output(NamedTuple):
    data: bytes

    def deliver(self, attempt: Context | None) -> None:
        if attempt is not None:
            attempt.open_notes().write(self.data)


class ProgressUpdate(NamedTuple):
    fraction: float | None
    message: str

    def deliver(self, attempt: Context | None) -> None:
        if attempt is not None:
            attempt.open_notes().set_progress(self.fraction, self.message)


class Waiting(NamedTuple):
    awaited: Awaited | None

    def deliver(self, attempt: Context | None) -> None:
        if attempt is not None:
            attempt.open_notes().set_awaited(self.awaited)


class Record(NamedTuple):
    """A log record for the worker's own log handlers."""

    pickled_fields: bytes
    is_from_handler: bool
    root_only: bool  # The process has given it to the handlers below the root logger already.

    def deliver(self, attempt: Context | None) -> None:
        # A filter that raises must not end the thread that runs the attempt.
        with contextlib.suppress(Exception):
            contextvars.Context().run(self._log, attempt)

    def _log(self, attempt: Context | None) -> None:
        if attempt is not None and self.is_from_handler:
            current.set(attempt)
        record = logging.makeLogRecord(pickle.loads(self.pickled_fields))
        if self.root_only:
            logging.root.callHandlers(record)
        else:
            logging.getLogger(record.name).handle(record)


Message = Loaded | Ended | Output | ProgressUpdate | Waiting | Record


class Relay(Notes):
    """The child's end of the pipe. It acts as the running attempt's notes, and forwards changes."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe
        self._sending = threading.RLock()
        self._unsent = bytearray()
        self._unsent_states: dict[type, ProgressUpdate | Waiting] = {}  # the latest of each kind
        self._writes = 0
        self._has_unsent = threading.Event()
        threading.Thread(target=self._send_batches, name="raftsched-relay", daemon=True).start()

    def write(self, text: str | bytes) -> None:
        data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
        with self._sending:
            self._unsent += data
            self._writes += 1
            if self._writes <= _PROMPT_WRITES:
                self._flush()
                self._has_unsent.set()

    def set_progress(self, progress: float | None, message: str) -> None:
        self._send_soon(ProgressUpdate(progress, message))

    def set_awaited(self, awaited: Awaited | None) -> None:
        self._send_soon(Waiting(awaited))

    def end(self, attempt: Context, report: Report | WorkRequest) -> None:
        # A thread that the handler has left behind must not write to the next attempt's log.
        attempt.notes = Notes()
        with self._sending:
            self._writes = 0
            self.send(Ended(report.SerializeToString()))

    def send(self, message: Message) -> None:
        with self._sending:
            self._flush()
            self._pipe.send(message)

    def _send_soon(self, state: ProgressUpdate | Waiting) -> None:
        with self._sending:
            self._unsent_states[type(state)] = state
            self._has_unsent.set()

    def _flush(self) -> None:
        if self._unsent:
            data, self._unsent = bytes(self._unsent), bytearray()
            self._pipe.send(Output(data))
        while self._unsent_states:
            self._pipe.send(self._unsent_states.popitem()[1])

    def _send_batches(self) -> None:
        while self._has_unsent.wait():
            time.sleep(_BATCH_S)
            with self._sending:
                self._has_unsent.clear()
                self._writes = 0
                self._flush()


class WorkerLogging(NamedTuple):
    """How logging is set up in the worker, for a process whose imports do not set it up."""

    levels: dict[str, int]
    disabled_up_to: int
    has_handlers: bool

    @classmethod
    def read(cls) -> "WorkerLogging":
        loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
        levels = {
            each.name: each.level
            for each in loggers
            if isinstance(each, logging.Logger) and (each.level or each is logging.root)
        }
        return cls(levels, logging.root.manager.disable, bool(logging.root.handlers))

    def apply(self, relay: Relay) -> None:
        """Copy the worker's logging setup to this process. Call this after the imports.

        A script often sets logging up under `if __name__ == "__main__":`, which this process does
        not run. Its records are then forwarded to the worker, and pass through the filters and
        formatters there.
        """
        for name, level in self.levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self.disabled_up_to)
        if self.has_handlers and not logging.root.handlers:
            logging.root.addHandler(_Forwarder(relay))


class _Forwarder(logging.Handler):
    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self._relay = relay
        self._pid = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        skip_current_record()  # The worker captures it, once its filters have seen it.
        if os.getpid() != self._pid:  # A forked child's writes would garble the pipe.
            return
        was_handled = any(
            not isinstance(handler, _Forwarder | logging.NullHandler)
            for logger in loggers_reached_from(logging.getLogger(record.name))
            for handler in logger.handlers
        )
        context = current.get(None)
        is_from_handler = context is not None and context.notes is self._relay
        try:
            self._relay.send(Record(_pickled(record), is_from_handler, was_handled))
        except Exception:
            self.handleError(record)


def _pickled(record: logging.LogRecord) -> bytes:
    """Pickle a record's fields, unchanged where possible, since a filter may read any of them."""
    fields = vars(record).copy()
    if not _survives_pickling((record.msg, record.args)):
        fields.update(msg=record.getMessage(), args=None)
    if record.exc_info:
        exception = (*record.exc_info[:2], None)  # A traceback can travel only as text.
        fields["exc_text"] = record.exc_text or logging.Formatter().formatException(record.exc_info)
        fields["exc_info"] = exception if _survives_pickling(exception) else None
    return pickle.dumps({k: v if _survives_pickling(v) else repr(v) for k, v in fields.items()})


def _survives_pickling(value: object) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True
