"""Puts the schedules that an app declares, before its worker takes any task."""

import logging
from collections.abc import Callable, Collection

from raftsched.client.clients import Client
from raftsched.client.new_schedule import NewSchedule
from raftsched.client.settings import Settings
from raftsched.errors import RaftschedError

TRY_S = 3

_log = logging.getLogger("raftsched.worker")


def put_declared(client: Client, schedules: Collection[NewSchedule]) -> None:
    """Raises the first error, with the name of its schedule."""
    for result in client.put_schedules(schedules):
        if (error := result.error) is not None:
            raise type(error)(f"schedule {result.name!r}: {error.message}", error.reason)


def declare(
    settings: Settings, schedules: Collection[NewSchedule], should_stop: Callable[[], bool]
) -> None:
    """Waits for the cluster, as the worker's stream would."""
    with Client(**settings.arguments, timeout=TRY_S) as client:
        while not should_stop():
            try:
                put_declared(client, schedules)
                return
            except RaftschedError as error:
                if not error.retryable:
                    raise
                _log.warning("cannot put the app's schedules yet: %s", error.message)
