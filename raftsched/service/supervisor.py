"""Runs a service's nodes, each in its own process, and replaces those that die."""

import os
import select
import signal
import sys
import time
from functools import partial

from raftsched import server, supervision
from raftsched.errors import FailedPrecondition, RaftschedError
from raftsched.log import log
from raftsched.node.identity import REMOVED
from raftsched.server import ServerConfig
from raftsched.service import layout
from raftsched.supervision import Child

# A process that has not drained after this long is stuck, and is killed.
STOP_S = 15
_REMOVED_WHILE_RUNNING = "REMOVED_WHILE_RUNNING"


def run(service: ServerConfig, processes: int) -> None:
    """Serve until SIGTERM or SIGINT, or until every node has been removed from the cluster."""
    os.umask(0o077)
    if processes == 1:
        layout.check_directories(service.data_dir, processes)
        server.run(service)
        return
    configs = layout.configs_of(service, processes)
    with layout.claiming_ports(configs):
        layout.check_directories(service.data_dir, processes)
        server.start_logging(service.log_as_json)
        was_removed_before = _supervise(configs, service)
    if was_removed_before:
        server.run(service)  # The first node is refused again, and does what --if-removed says.


def _supervise(configs: list[ServerConfig], service: ServerConfig) -> bool:
    """Returns whether every node was refused at its start, as one that has been removed."""
    signals: list[int] = []
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop_signal, lambda number, _: signals.append(number))
    watched = [sys.stdin] if service.supervised else []
    log.info("starting", processes=len(configs), address=str(service.address))
    with supervision.running(partial(_run_node, config) for config in configs) as children:
        wanted = dict(enumerate(children, 1))
        try:
            while wanted and not select.select(watched, [], [], supervision.POLL_S)[0]:
                if signals:
                    break
                wanted = {n: child for n, child in wanted.items() if _keep_running(n, child)}
        finally:
            deadline = time.monotonic() + STOP_S
            if not supervision.drain(children, lambda: time.monotonic() > deadline):
                log.error("killing the processes that have not stopped")
    failures = [child.read_failure() for child in children]
    return not signals and all(each and each.reason == REMOVED for each in failures)


def _keep_running(number: int, child: Child) -> bool:
    """Restarts the process if it has ended. Returns False once its node has been removed."""
    is_due = child.is_due_for_restart  # Read first, so that a failure is not missed in between.
    failure = child.read_failure()
    if failure and failure.reason in (REMOVED, _REMOVED_WHILE_RUNNING):
        log.warning("this process stays down", process=number, cause=failure.message)
        return False
    # A node that cannot start ends a service that is starting, but not one that already serves.
    if failure and not child.restarts:
        raise layout.about_process(number, failure)
    if is_due:
        cause = failure.message if failure else supervision.describe_exit(child.process.exitcode)
        log.warning("restarting a process that ended", process=number, cause=cause)
        child.restart()
    return True


def _run_node(config: ServerConfig) -> None:
    progress = server.Progress()
    try:
        server.run(config, progress=progress)
    except RaftschedError as error:
        if not progress.has_served:
            raise
        log.critical("the node failed", cause=error.message)
        sys.exit(1)
    if progress.was_removed:
        raise FailedPrecondition("its node has been removed", _REMOVED_WHILE_RUNNING)
