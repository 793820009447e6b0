"""Runs `isolate=True` handlers in processes that can be killed."""

import contextlib
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping

from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_LEASE_LOST
from raftsched.v1.worker_service_pb2 import Report, WorkRequest
from raftsched.worker import isolated
from raftsched.worker.attempt import NEVER, Attempt, Referee
from raftsched.worker.children import describe_exit
from raftsched.worker.handler import Handler
from raftsched.worker.invoke import report_of
from raftsched.worker.thread_pool import ThreadPool
from raftsched.worker.updates import adopt

# How often a runner passes on news to its process, and looks whether it lives.
_RELAY_S = 0.025


class ProcessPool(ThreadPool):
    """Each runner is a thread that borrows a process, and waits for it."""

    can_interrupt = True

    def __init__(
        self,
        referee: Referee,
        handlers: Iterable[Handler],
        load_handlers: Callable[[], Mapping[str, Handler]] | None = None,
    ) -> None:
        """Each process calls `load_handlers`, or else imports the modules of the handlers."""
        super().__init__(referee)
        self._load_handlers = load_handlers or isolated.importer_of(handlers)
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
        for process in idle:
            process.discard()

    def _run(self, attempt: Attempt) -> Report | None:
        if attempt.cancelled:
            return None
        try:
            process = self._borrow(attempt)
        except OSError as error:
            return report_of(attempt.leased, OUTCOME_FAILED, f"cannot start a process: {error}")
        try:
            # Starting a process is slow, and is not the handler's time.
            if not process.wait_until_ready(attempt) or not self._referee.begin(attempt):
                return None
            return process.run(attempt)
        except (EOFError, OSError):
            process.kill()
            when = "died" if attempt.started else "died while it imported the handler"
            error_text = f"the handler's process {when}: {process.wait_for_exit()}"
            return report_of(attempt.leased, OUTCOME_LEASE_LOST, error_text)
        finally:
            self._give_back(attempt)

    def _borrow(self, attempt: Attempt) -> "_Process":
        with self._lock:
            while self._idle:
                process = self._borrowed[attempt] = self._idle.pop()
                if process.is_usable():
                    return process
                self._borrowed.pop(attempt).discard()
        process = _Process(self._load_handlers)
        with self._lock:
            self._borrowed[attempt] = process
            if self._closed:
                process.kill()
        return process

    def _give_back(self, attempt: Attempt) -> None:
        with self._lock:
            process = self._borrowed.pop(attempt)
            if process.is_usable() and not self._closed:
                self._idle.append(process)
                return
        process.discard()


class _Process:
    """The worker's end of one process. Its methods raise EOFError or OSError once that has died."""

    def __init__(self, load_handlers: isolated.Loader) -> None:
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        self._pipe, far_end = spawn.Pipe()
        self._safe_until_s = spawn.RawValue("d", NEVER)
        arguments = far_end, load_handlers, self._safe_until_s, logging.getLogger().level
        self._process = spawn.Process(target=isolated.serve, args=arguments)
        with far_end:
            self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid
        self._ready = False
        self._killed = False

    def is_usable(self) -> bool:
        return not self._killed and self._process.is_alive()

    def wait_until_ready(self, attempt: Attempt) -> bool:
        """False if the attempt was stopped first."""
        while not self._ready and not attempt.cancelled:
            self._ready = self._receive() is not None
        return self._ready

    def run(self, attempt: Attempt) -> Report:
        self._safe_until_s.value = attempt.safe_until_s
        self._pipe.send_bytes(attempt.leased.SerializeToString())
        told = False
        while not (answer := WorkRequest.FromString(self._receive() or b"")).reports:
            for update in answer.updates:
                adopt(attempt, update)
            self._safe_until_s.value = attempt.safe_until_s
            if attempt.cancelled and not told:
                self._pipe.send_bytes(isolated.CANCEL)
                told = True
        [report] = answer.reports
        if report.log:
            attempt.open_notes().replace_output(report.log)
        return report

    def kill(self) -> None:
        """Kill the process and whatever it started."""
        if self._killed:
            return
        self._killed = True
        self._process.kill()
        # There is no such group before the process has set itself up, or once all of it is gone.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def wait_for_exit(self) -> str:
        self._process.join()
        return describe_exit(self._process.exitcode)

    def discard(self) -> None:
        self.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self) -> bytes | None:
        if self._pipe.poll(_RELAY_S):
            return self._pipe.recv_bytes()
        # A fork of the process can keep the pipe open after it.
        if not self._process.is_alive() and not self._pipe.poll():
            raise EOFError
        return None
