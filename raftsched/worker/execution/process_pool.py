"""Runs `isolate=True` handlers in processes that can be killed."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

import psutil

from raftsched import limits
from raftsched.client.settings import Settings
from raftsched.supervision import describe_exit
from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_LEASE_LOST
from raftsched.v1.worker_service_pb2 import Report, WorkRequest, WorkResponse
from raftsched.worker.batching.calling import RAN
from raftsched.worker.batching.context import BatchContext
from raftsched.worker.execution import isolated
from raftsched.worker.execution.attempt import NEVER, Attempt, AttemptTracker
from raftsched.worker.execution.invoke import Ending, report_of
from raftsched.worker.execution.relaying import Ended, Loaded, Message, WorkerLogging
from raftsched.worker.execution.thread_pool import ThreadPool
from raftsched.worker.handler import Handler
from raftsched.worker.supervision.signals import STOP_SIGNALS
from raftsched.worker.task_context import Context

logger = logging.getLogger("raftsched.worker.process_pool")

# How often a runner forwards a cancel or a lease renewal to its process, and checks that it lives.
_RELAY_S = 0.025
# How long an idle process has to run its exit hooks, which flush logs and error reports.
_EXIT_S = 3.0
_CLOSING_S = 0.5


class ProcessPool(ThreadPool):
    """A pool whose runners are threads that each borrow a child process and wait for it."""

    def __init__(
        self,
        tracker: AttemptTracker,
        handlers: Collection[Handler],
        settings: Settings,
        load_handlers: isolated.Loader | None = None,
    ) -> None:
        """Each process calls `load_handlers`, or else imports the modules of the handlers."""
        super().__init__(tracker)
        self._load_handlers = load_handlers or isolated.importer_of(handlers)
        self._settings = settings
        self._lock = threading.Lock()
        self._idle: list[_Process] = []
        self._borrowed: dict[Attempt, _Process] = {}

    def interrupt(self, attempt: Attempt) -> None:
        with self._lock:
            if process := self._borrowed.get(attempt):
                process.kill()

    def pids(self) -> list[int]:
        with self._lock:
            return [each.pid for each in (*self._idle, *self._borrowed.values())]

    def close(self) -> None:
        super().close()
        with self._lock:
            idle, self._idle = self._idle, []
            for process in self._borrowed.values():
                process.kill()
        for thread in [process.retire() for process in idle]:
            thread.join()

    def _run(self, attempt: Attempt) -> Ending | None:
        if attempt.cancelled:
            return None
        try:
            process = self._borrow(attempt)
        except OSError as error:
            return _failure(attempt, f"cannot start a process: {error}")
        try:
            # Starting a process is slow, so the handler's timeout begins only once it is ready.
            if not process.wait_until_ready(attempt) or not self._tracker.begin(attempt):
                return None
            return process.run(attempt)
        except _CannotLoad as error:
            process.kill()
            return _failure(attempt, f"the handler's process could not import the app: {error}")
        except (EOFError, OSError):
            return _report_of_death(attempt, process.wait_for_exit())
        finally:
            self._give_back(attempt)

    def _borrow(self, attempt: Attempt) -> "_Process":
        with self._lock:
            while self._idle:
                process = self._borrowed[attempt] = self._idle.pop()
                if process.is_usable():
                    return process
                self._borrowed.pop(attempt).discard()
        process = _Process(self._load_handlers, self._settings)
        with self._lock:
            self._borrowed[attempt] = process
            if self._closed:
                process.kill()
        return process

    def _give_back(self, attempt: Attempt) -> None:
        with self._lock:
            process = self._borrowed.pop(attempt)
        if not process.is_usable():
            process.discard()
            return
        leak = process.leak_after(attempt) if attempt.started else None
        with self._lock:
            if leak is None and not self._closed:
                self._idle.append(process)
                return
        if leak is not None:
            logger.warning(
                "replacing isolated process %d after a %s task: it has %s",
                *(process.pid, attempt.type, leak),
            )
        process.retire()


def _failure(attempt: Attempt, error: str) -> Report:
    logger.error("%s task %s failed: %s", attempt.type, attempt.task_id, error)
    return report_of(attempt.leased, OUTCOME_FAILED, error)


def _report_of_death(attempt: Attempt, exit_code: int) -> Report | None:
    cause = describe_exit(exit_code)
    if attempt.started:
        return report_of(attempt.leased, OUTCOME_LEASE_LOST, f"the handler's process died: {cause}")
    if -exit_code in STOP_SIGNALS:
        return None  # The signal was meant for the worker, and came before it could be ignored.
    return _failure(
        attempt,
        f"the handler's process ended before the handler began: {cause}. The worker's standard"
        ' error may say why. A script must start its worker under `if __name__ == "__main__":`',
    )


class _CannotLoad(Exception):
    pass


class _Footprint(NamedTuple):
    memory_bytes: int
    open_files: int


class _Process:
    """The worker's handle on one child. Its methods raise EOFError or OSError if that dies."""

    def __init__(self, load_handlers: isolated.Loader, settings: Settings) -> None:
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        self._pipe, far_end = spawn.Pipe()
        self._safe_until_s = spawn.RawValue("d", NEVER)
        arguments = far_end, load_handlers, self._safe_until_s, WorkerLogging.read(), settings
        self._process = spawn.Process(target=isolated.serve, args=arguments)
        with far_end:
            self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid
        self._ready = False
        self._killed = False
        self._types_run: set[str] = set()
        self._footprint = self._growth = _Footprint(0, 0)

    def is_usable(self) -> bool:
        return not self._killed and self._process.is_alive()

    def wait_until_ready(self, attempt: Attempt) -> bool:
        """Wait until the process has loaded its handlers. False if the attempt is stopped first."""
        while not self._ready and not attempt.cancelled:
            if isinstance(message := self._receive(None), Loaded):
                if message.error is not None:
                    raise _CannotLoad(message.error)
                self._ready = True
        return self._ready

    def run(self, attempt: Attempt) -> Ending:
        self._safe_until_s.value = attempt.safe_until_s
        if not isinstance(attempt, BatchContext):
            self._pipe.send_bytes(attempt.leased.SerializeToString())
            return Report.FromString(self._follow(attempt, []))
        if not (items := [each for each in attempt.members if not each.cancelled]):
            return RAN
        tasks = WorkResponse(tasks=[each.leased for each in items])
        self._pipe.send_bytes(isolated.BATCH + tasks.SerializeToString())
        reports = WorkRequest.FromString(self._follow(attempt, items)).reports
        attempt.endings = dict(zip(items, reports, strict=True))
        attempt.given = [i for i, r in zip(items, reports, strict=True) if not r.payload_mismatch]
        return RAN

    def _follow(self, attempt: Attempt, items: list[Context]) -> bytes:
        """Pass on drains, cancels and renewals until the handler ends. Return how it did."""
        told = warned = False
        untold = dict(enumerate(items))
        while not isinstance(message := self._receive(attempt), Ended):
            self._safe_until_s.value = attempt.safe_until_s
            if attempt.draining and not warned:
                self._pipe.send_bytes(isolated.DRAIN)
                warned = True
            if attempt.cancelled and not told:
                self._pipe.send_bytes(isolated.CANCEL)
                told = True
            for position in [position for position, each in untold.items() if each.cancelled]:
                del untold[position]
                if not told:
                    self._pipe.send_bytes(isolated.CANCEL_ITEM + b"%d" % position)
        return message.report

    def leak_after(self, attempt: Attempt) -> str | None:
        """Describe the memory or files that the process has leaked, if they exceed the limit.

        The first task of each type does not count, since it may load what later ones reuse.
        """
        try:
            process = psutil.Process(self.pid)
            now = _Footprint(process.memory_info().rss, process.num_fds())
        except psutil.Error:
            return None
        before, self._footprint = self._footprint, now
        if attempt.type in self._types_run:
            self._growth = _Footprint(
                self._growth.memory_bytes + now.memory_bytes - before.memory_bytes,
                self._growth.open_files + now.open_files - before.open_files,
            )
        self._types_run.add(attempt.type)
        if self._growth.memory_bytes > limits.MAX_LEAKED_BYTES:
            return f"grown by {self._growth.memory_bytes // limits.MIB} MiB"
        if self._growth.open_files > limits.MAX_LEAKED_FILES:
            return f"left {self._growth.open_files} files open"
        return None

    def kill(self) -> None:
        """Kill the process and whatever it started."""
        if self._killed:
            return
        self._killed = True
        self._process.kill()
        # There is no such group before the process has set itself up, or once all of it is gone.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def wait_for_exit(self) -> int:
        """Return the exit code of a process whose pipe has closed.

        The pipe closes just before the exit, so wait briefly: a kill would hide the real code.
        """
        self._process.join(0 if self._killed else _CLOSING_S)
        self.kill()
        self._process.join()
        assert self._process.exitcode is not None
        return self._process.exitcode

    def retire(self) -> threading.Thread:
        """Ask an idle process to exit cleanly. The returned thread ends when the process has."""
        thread = threading.Thread(target=self._exit_cleanly, name="raftsched-retire", daemon=False)
        thread.start()
        return thread

    def discard(self) -> None:
        self.kill()
        self._process.join()
        self._pipe.close()

    def _exit_cleanly(self) -> None:
        deadline_s = time.monotonic() + _EXIT_S
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send_bytes(isolated.EXIT)
            while self._ready and time.monotonic() < deadline_s:
                self._receive(None)
        if self._ready:
            self._process.join(max(0.0, deadline_s - time.monotonic()))
        self.discard()

    def _receive(self, attempt: Attempt | None) -> Loaded | Ended | None:
        """Wait briefly for a message. Output, progress and log records are dealt with here."""
        if not self._pipe.poll(_RELAY_S):
            # A fork of the process can keep the pipe open after it.
            if not self._process.is_alive() and not self._pipe.poll():
                raise EOFError
            return None
        message: Message = self._pipe.recv()
        if isinstance(message, Loaded | Ended):
            return message
        message.deliver(attempt)
        return None
