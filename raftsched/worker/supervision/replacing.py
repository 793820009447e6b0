"""Restarts the process of `raftctl worker run` when a handler's thread is stuck."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from raftsched.errors import OutcomeUnknown
from raftsched.worker.application import Application
from raftsched.worker.supervision.signals import (
    block_stop_signals,
    catching_stop_signals,
    is_repeated,
    unblock_stop_signals,
)
from raftsched.worker.worker import INTERRUPTED, Worker

if TYPE_CHECKING:
    from raftsched.worker.execution.isolated import Loader

logger = logging.getLogger("raftsched.worker.replacing")

# Waits for the process whose id it is given, for 10 s at most. Exit code 4 is "outcome unknown".
_AWAIT_REPORTER = """
import os, signal, sys
signal.signal(signal.SIGALRM, lambda *_: os._exit(4))
signal.alarm(10)
try:
    sys.exit(4 if os.waitpid(int(sys.argv[1]), 0)[1] else 0)
except ChildProcessError:
    pass
"""


class OwnProcess:
    """Restarts or ends the process of `raftctl worker run`.

    Make it before the app is imported, so that it records the original directory and environment.
    """

    def __init__(self) -> None:
        unblock_stop_signals()
        self._directory = Path.cwd()
        self._environment = dict(os.environ)
        # These were started by what ran here before an exec: a wrapper script, or a worker that
        # was replaced. They are not this worker's to kill, but no one else can reap them.
        self._inherited = psutil.Process().children()
        for child in self._inherited:
            threading.Thread(target=child.wait, name="raftsched-reaper", daemon=True).start()

    def replace(self, signals: list[int]) -> NoReturn:
        """Exec the same command, or exit if a stop signal has been added to `signals`.

        The pid stays the same, so a service manager notices nothing.
        """
        self._clean_up()
        os.chdir(self._directory)
        block_stop_signals()
        if signals:  # The worker was told to stop while it was cleaning up.
            os._exit(0)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._environment)

    def exit(self, reporter_pid: int | None) -> NoReturn:
        """End the handlers' threads and processes, for which a normal exit would wait, and exit.

        The reporter hands their tasks back once they are gone. A container's runtime or systemd
        would kill it as soon as this process exits, so an exec ends the threads and waits for it.
        """
        self._clean_up()
        if reporter_pid is None:
            os._exit(0)
        block_stop_signals()
        arguments = [sys.executable, "-I", "-S", "-c", _AWAIT_REPORTER, str(reporter_pid)]
        os.execv(sys.executable, arguments)

    def _clean_up(self) -> None:
        logging.shutdown()
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        # Kill what the handler started, which would otherwise run beside its retry. A process in a
        # POSIX session of its own, such as the heartbeat process, is meant to outlive this one.
        for child in psutil.Process().children():
            if child not in self._inherited:
                _kill_within_session(child)


class ReplaceableWorker(Worker):
    """A worker that has its process to itself. Its isolated processes call `load_handlers`."""

    def __init__(self, app: Application, load_handlers: "Loader", **options: Any) -> None:
        super().__init__(app, **options)
        self._load_handlers = load_handlers

    def run_alone(self, process: OwnProcess) -> None:
        """Like `run`, but after a handler has got stuck it goes on in a fresh process."""
        with catching_stop_signals() as signals:
            self._serve_until(signals, should_halt=lambda: is_repeated(signals))
            if not signals:
                logger.warning("worker %s is replacing its process", self.name)
                process.replace(signals)
        if is_repeated(signals):
            raise InterruptedError(INTERRUPTED)
        self._exit_if_stuck(process)

    def run_supervised(self, process: OwnProcess) -> None:
        """Run under `supervise`, which starts the next process and handles a second signal."""
        # A service manager's signal comes here twice, directly and passed on. Both mean drain.
        with catching_stop_signals() as signals:
            self._serve_until(signals, should_halt=lambda: False)
            self._exit_if_stuck(process)

    def _serve_until(self, signals: list[int], should_halt: Callable[[], bool]) -> None:
        """Serve until a signal comes, or until a stuck handler has caused a drain."""
        try:
            self._serve(lambda: bool(signals), should_halt, self._load_handlers, replaceable=True)
        except OutcomeUnknown as error:
            if signals or self._session is None or not self._session.needs_replacing:
                raise
            # No one has asked the worker to stop, so an outage during that drain must not end it.
            logger.error("%s", error.message)

    def _exit_if_stuck(self, process: OwnProcess) -> None:
        if self._session is not None and self._session.stuck:
            process.exit(self._session.reporter_pid)


def _kill_within_session(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error, OSError):
        if os.getsid(process.pid) == os.getsid(0):
            process.suspend()  # so that it starts no more
            for child in process.children():
                _kill_within_session(child)
            process.kill()
