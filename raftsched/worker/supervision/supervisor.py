"""Runs several worker processes, and replaces those that die."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import msgspec

from raftsched.errors import RaftschedError, error_from
from raftsched.worker.supervision.children import bind_to_parent, describe_exit
from raftsched.worker.supervision.replacing import OwnProcess, ReplaceableWorker
from raftsched.worker.supervision.signals import catching_stop_signals, is_repeated
from raftsched.worker.worker import INTERRUPTED

logger = logging.getLogger("raftsched.worker.supervisor")

_POLL_S = 0.05
# A process that keeps dying is started no more often than this.
_RESTART_INTERVAL_S = 1.0


def supervise(make_workers: Sequence[Callable[[], ReplaceableWorker]]) -> None:
    """Like `Worker.run`, with one process for each factory. The factories must be picklable."""
    children: list[_Child] = []
    with catching_stop_signals() as signals:
        try:
            children.extend(map(_Child, make_workers))
            while not signals and not any(child.read_failure() for child in children):
                children[:] = map(_restart_if_dead, children, make_workers)
                time.sleep(_POLL_S)
            for child in children:
                child.process.terminate()
            while any(child.process.is_alive() for child in children):
                if is_repeated(signals):
                    raise InterruptedError(INTERRUPTED)
                time.sleep(_POLL_S)
        finally:
            for child in children:
                child.process.kill()
                child.process.join()
    for child in children:
        if failure := child.read_failure():
            raise failure


class _Child:
    """One worker process."""

    def __init__(self, make_worker: Callable[[], ReplaceableWorker]) -> None:
        spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        self._failures, far_end = spawn.Pipe(duplex=False)
        self._failure: RaftschedError | None = None
        self.process = spawn.Process(target=_serve, args=(make_worker, far_end))
        with far_end:
            self.process.start()
        self.started_s = time.monotonic()

    def read_failure(self) -> RaftschedError | None:
        """The error that ended the worker, if any. A restart would only meet it again."""
        if not self._failures.closed and self._failures.poll():
            with self._failures:
                try:
                    self._failure = error_from(*msgspec.json.decode(self._failures.recv_bytes()))
                except EOFError:
                    return None
        return self._failure


def _restart_if_dead(child: _Child, make_worker: Callable[[], ReplaceableWorker]) -> _Child:
    too_soon = time.monotonic() < child.started_s + _RESTART_INTERVAL_S
    if child.process.is_alive() or too_soon or child.read_failure():
        return child
    cause = describe_exit(child.process.exitcode)
    logger.warning("worker process %s ended (%s); starting another", child.process.pid, cause)
    return _Child(make_worker)


def _serve(make_worker: Callable[[], ReplaceableWorker], failures: Connection) -> None:
    bind_to_parent()
    process = OwnProcess()
    try:
        make_worker().run_supervised(process)
    except RaftschedError as error:
        failures.send_bytes(msgspec.json.encode((error.code, error.reason, error.message)))
