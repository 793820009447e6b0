"""Runs several worker processes, and replaces those that die."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import msgspec

from raftsched.errors import RaftschedError, error_from
from raftsched.worker.process.children import bind_to_parent, describe_exit
from raftsched.worker.process.replacing import OwnProcess, ReplaceableWorker
from raftsched.worker.process.signals import catching_stop_signals, is_repeated
from raftsched.worker.worker import INTERRUPTED

logger = logging.getLogger("raftsched.worker.supervisor")

_POLL_S = 0.05
# A process that keeps dying is started no more often than this.
_RESTART_INTERVAL_S = 1.0


def supervise(make_workers: Sequence[Callable[[], ReplaceableWorker]]) -> None:
    """Like `Worker.run`, with one process for each factory. The factories must be picklable."""
    members: list[_Member] = []
    with catching_stop_signals() as signals:
        try:
            members.extend(map(_Member, make_workers))
            while not signals and not any(member.read_failure() for member in members):
                members[:] = map(_living, members, make_workers)
                time.sleep(_POLL_S)
            for member in members:
                member.process.terminate()
            while any(member.process.is_alive() for member in members):
                if is_repeated(signals):
                    raise InterruptedError(INTERRUPTED)
                time.sleep(_POLL_S)
        finally:
            for member in members:
                member.process.kill()
                member.process.join()
    for member in members:
        if failure := member.read_failure():
            raise failure


class _Member:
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


def _living(member: _Member, make_worker: Callable[[], ReplaceableWorker]) -> _Member:
    too_soon = time.monotonic() < member.started_s + _RESTART_INTERVAL_S
    if member.process.is_alive() or too_soon or member.read_failure():
        return member
    cause = describe_exit(member.process.exitcode)
    logger.warning("worker process %s ended (%s); starting another", member.process.pid, cause)
    return _Member(make_worker)


def _serve(make_worker: Callable[[], ReplaceableWorker], failures: Connection) -> None:
    bind_to_parent()
    process = OwnProcess()
    try:
        make_worker().run_supervised(process)
    except RaftschedError as error:
        failures.send_bytes(msgspec.json.encode((error.code, error.reason, error.message)))
