"""Helpers for the processes that a worker spawns: dying with the parent, and describing exits."""

import fcntl
import multiprocessing
import os
import signal
import sys
import threading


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
