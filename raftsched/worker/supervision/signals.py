"""Catches the signals that stop a worker, and restores their usual effect in forked children."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from raftsched.worker.task_context import current

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Signal handlers belong to the whole process, and so does this state.
_received: list[int] = []
_previous_handlers: dict[int, Any] = {}
_forking = threading.local()


@contextlib.contextmanager
def catching_stop_signals() -> Iterator[list[int]]:
    """Yields a list that collects the stop signals, in place of their usual effect.

    It must be used on the main thread.
    """
    global _received
    received = _received = []
    for signum in STOP_SIGNALS:
        # `nohup` ignores SIGHUP, and a program may use it to reopen its logs. Both are left alone.
        if signum != signal.SIGHUP or signal.getsignal(signum) in (signal.SIG_DFL, _exit_now):
            _previous_handlers[signum] = signal.signal(signum, lambda n, _: received.append(n))
    try:
        yield received
    finally:
        _restore_handlers()


def was_terminated() -> bool:
    """Whether this process has caught a SIGTERM, and is stopping."""
    return signal.SIGTERM in _received


def is_repeated(received: list[int]) -> bool:
    """Whether a second stop signal came. SIGHUP is not counted: a closing terminal sends two."""
    return sum(signum != signal.SIGHUP for signum in received) > 1


def block_stop_signals() -> None:
    """Call just before an exec, so that a stop signal stays pending for the new program.

    The mask is this thread's alone. A signal that another thread takes before the exec has its
    usual effect, since a handler of ours would record it where nobody looks again.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    _restore_handlers()


def unblock_stop_signals() -> None:
    """After such an exec, exit with 0 on a stop signal until `catching_stop_signals` takes over."""
    if signal.pthread_sigmask(signal.SIG_BLOCK, ()) >= set(STOP_SIGNALS):
        for signum in STOP_SIGNALS:
            if signal.getsignal(signum) != signal.SIG_IGN:
                signal.signal(signum, _exit_now)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _exit_now(_signum: int, _frame: object) -> None:
    os._exit(0)  # The worker holds no task, so there is nothing to drain.


def _restore_handlers() -> None:
    global _received
    _received = []
    while _previous_handlers:
        signal.signal(*_previous_handlers.popitem())


def _before_fork() -> None:
    # Python drops a signal that reaches a child before the child has run any code. Blocking the
    # signals keeps such a one pending until the child has its usual handlers back.
    concerns_us = _previous_handlers or current.get(None) is not None
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS if concerns_us else ())


def _after_fork_in_parent() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    """Let a handler's forked child die of SIGTERM, which `multiprocessing.Pool` relies on."""
    _restore_handlers()
    if current.get(None) is not None:
        # A program that embeds a worker may catch SIGTERM too, as a web server does. Through the
        # wakeup descriptor, the child's signal would even stop that program.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
