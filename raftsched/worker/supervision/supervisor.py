"""Runs several worker processes, and replaces those that die."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from raftsched import supervision
from raftsched.worker.supervision.replacing import OwnProcess, ReplaceableWorker
from raftsched.worker.supervision.signals import catching_stop_signals, is_repeated
from raftsched.worker.worker import INTERRUPTED

logger = logging.getLogger("raftsched.worker.supervisor")


def supervise(make_workers: Sequence[Callable[[], ReplaceableWorker]]) -> None:
    """Like `Worker.run`, with one process for each factory. The factories must be picklable."""
    runs = [partial(serve_as_child, make_worker) for make_worker in make_workers]
    with catching_stop_signals() as signals, supervision.running(runs) as children:
        # An error that ended a worker ends them all, since a restart would only meet it again.
        while not signals and not any(child.read_failure() for child in children):
            for child in children:
                if child.is_due_for_restart and not child.read_failure():
                    pid, cause = (
                        child.process.pid,
                        supervision.describe_exit(child.process.exitcode),
                    )
                    logger.warning("worker process %s ended (%s); starting another", pid, cause)
                    child.restart()
            time.sleep(supervision.POLL_S)
        if not supervision.drain(children, lambda: is_repeated(signals)):
            raise InterruptedError(INTERRUPTED)
    for child in children:
        if failure := child.read_failure():
            raise failure


def serve_as_child(make_worker: Callable[[], ReplaceableWorker]) -> None:
    process = OwnProcess()
    make_worker().run_supervised(process)
