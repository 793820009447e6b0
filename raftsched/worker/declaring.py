"""Puts the workflows and schedules that an app declares, before its worker takes any task."""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from raftsched.client.clients import Client
from raftsched.client.schedule import PutScheduleResult
from raftsched.client.settings import Settings
from raftsched.client.workflow import PutWorkflowResult
from raftsched.errors import RaftschedError

if TYPE_CHECKING:
    from raftsched.worker.worker import Application

TRY_S = 3

_log = logging.getLogger("raftsched.worker")


def put_declared(client: Client, app: "Application") -> None:
    """Workflows come first, since a schedule may start one."""
    _raise_first("workflow", client.put_workflows(app.workflows.values()))
    _raise_first("schedule", client.put_schedules(app.schedules.values()))


def declare(settings: Settings, app: "Application", should_stop: Callable[[], bool]) -> None:
    """Waits for the cluster, as the worker's stream would."""
    with Client(**settings.arguments, timeout=TRY_S) as client:
        while not should_stop():
            try:
                put_declared(client, app)
                return
            except RaftschedError as error:
                if not error.retryable:
                    raise
                _log.warning("cannot put the app's schedules yet: %s", error.message)


def _raise_first(kind: str, results: Iterable[PutScheduleResult | PutWorkflowResult]) -> None:
    for result in results:
        if (error := result.error) is not None:
            raise type(error)(f"{kind} {result.name!r}: {error.message}", error.reason)
