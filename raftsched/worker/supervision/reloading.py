"""Restarts a worker whenever its source files change, for `raftctl worker run --reload`."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import watchfiles

from raftsched import supervision
from raftsched.worker.supervision.replacing import ReplaceableWorker
from raftsched.worker.supervision.signals import catching_stop_signals, is_repeated
from raftsched.worker.supervision.supervisor import serve_as_child
from raftsched.worker.worker import INTERRUPTED

logger = logging.getLogger("raftsched.worker.reloading")

_POLL_MS = 100


def reload_on_change(make_worker: Callable[[], ReplaceableWorker], directory: Path) -> None:
    """Run a worker in a child process, and replace it when a Python file in `directory` changes.

    Only the child imports the app, so code that fails to import ends nothing but the child.
    """
    watch = watchfiles.watch(
        directory,
        watch_filter=watchfiles.PythonFilter(),
        rust_timeout=_POLL_MS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    next(watch)  # Watching begins here, before the child reads any file.
    logger.info("watching the Python files in %s", directory)
    run = partial(serve_as_child, make_worker)
    with catching_stop_signals() as signals, supervision.running([run]) as children:
        [child] = children
        is_broken = False
        while not signals:
            if changes := next(watch):
                names = sorted({os.path.relpath(path, directory) for _, path in changes})
                logger.info("reloading, since %s changed", ", ".join(names))
                if supervision.drain(children, lambda: is_repeated(signals)) and not signals:
                    child.restart()
                    is_broken = False
            elif child.is_due_for_restart and not is_broken:
                if failure := _failure_of(child):
                    logger.error("the worker ended (%s); it starts again on a change", failure)
                    is_broken = True
                else:
                    child.restart()  # It ended to be rid of a stuck handler.
        if not supervision.drain(children, lambda: is_repeated(signals)):
            raise InterruptedError(INTERRUPTED)


def _failure_of(child: supervision.Child) -> str:
    if error := child.read_failure():
        return error.message
    return supervision.describe_exit(child.process.exitcode) if child.process.exitcode else ""
