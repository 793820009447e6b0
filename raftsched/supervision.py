"""Child processes that are replaced when they die, and that never outlive their parent.

`raftctl worker --processes` and `raftctl serve --processes` are built on this.
"""

import fcntl
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import msgspec

from raftsched.errors import RaftschedError, error_from

POLL_S = 0.05
# A process that keeps dying is started no more often than this.
_RESTART_INTERVAL_S = 1.0


class Child:
    """Runs a picklable function in a process of its own, and again at each `restart`."""

    def __init__(self, run: Callable[[], None]) -> None:
        self._run = run
        self.restarts = 0
        self._failure: RaftschedError | None = None
        self._start()

    @property
    def is_due_for_restart(self) -> bool:
        too_soon = time.monotonic() < self._started_s + _RESTART_INTERVAL_S
        return not (self.process.is_alive() or too_soon)

    def restart(self) -> None:
        self._failures.close()
        self.restarts += 1
        self._start()

    def read_failure(self) -> RaftschedError | None:
        """The error that the function raised in the latest process, if any."""
        if not self._failures.closed and self._failures.poll():
            with self._failures:
                try:
                    self._failure = error_from(*msgspec.json.decode(self._failures.recv_bytes()))
                except EOFError:
                    return None
        return self._failure

    def _start(self) -> None:
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        self._failures, far_end = spawn.Pipe(duplex=False)
        self._failure = None
        self.process = spawn.Process(target=_run_as_child, args=(self._run, far_end))
        with far_end:
            self.process.start()
        self._started_s = time.monotonic()


@contextmanager
def running(runs: Iterable[Callable[[], None]]) -> Iterator[list[Child]]:
    """Starts a child for each function, and kills those that still run when the block ends."""
    children: list[Child] = []
    try:
        children.extend(map(Child, runs))
        yield children
    finally:
        for child in children:
            child.process.kill()
            child.process.join()


def drain(children: list[Child], should_give_up: Callable[[], bool]) -> bool:
    """Sends SIGTERM to all the children at once. Returns whether they have all ended."""
    for child in children:
        child.process.terminate()
    while any(child.process.is_alive() for child in children):
        if should_give_up():
            return False
        time.sleep(POLL_S)
    return True


def _run_as_child(run: Callable[[], None], failures: Connection) -> None:
    bind_to_parent()
    try:
        run()
    except RaftschedError as error:
        failures.send_bytes(msgspec.json.encode((error.code, error.reason, error.message)))


def bind_to_parent() -> None:
    """Make this spawned process, and all that it starts, die when its parent does.

    It also leaves the terminal's process group, so that Ctrl-C reaches only the parent.
    """
    os.setsid()
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        # The kernel sends SIGKILL when the parent's end of this pipe closes, whoever holds the GIL.
        lifeline = parent.sentinel
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)

    # This covers other systems, and a parent that has died already.
    def follow_parent() -> None:
        parent.join()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_parent, name="raftsched-lifeline", daemon=True).start()


def describe_exit(exit_code: int | None) -> str:
    if exit_code is not None and exit_code < 0:
        return f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exit code {exit_code}"
