"""Has a submission follow Django's transaction, through the outbox where there is one."""

from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, Error, connections

from raftsched import ids, outbox
from raftsched.client.clients import Client
from raftsched.client.tasks.new_task import NewTask, checked
from raftsched.django.project import setting
from raftsched.errors import Unavailable
from raftsched.outbox.drivers import POSTGRES, SQLITE
from raftsched.v1.task_service_pb2 import SubmitTaskRequest

VENDORS = (POSTGRES, SQLITE)


def outbox_aliases() -> list[str]:
    """The databases whose outbox is written and relayed."""
    default = [DEFAULT_DB_ALIAS] if connections[DEFAULT_DB_ALIAS].vendor in VENDORS else []
    aliases = list(setting("OUTBOX_DATABASES", default))
    for alias in aliases:
        if alias not in connections or connections[alias].vendor not in VENDORS:
            raise ImproperlyConfigured(
                f"RAFTSCHED['OUTBOX_DATABASES']: {alias!r} is no Postgres or SQLite database"
            )
    return aliases


def create_outbox(connection: Any) -> None:
    outbox.create_table(connection)
    with connection.cursor() as cursor:  # `find_waiting` must stay quick during a backlog.
        cursor.execute(
            "CREATE INDEX IF NOT EXISTS raftsched_outbox_task ON raftsched_outbox (task_id)"
        )


def submit_with_transaction(client: Client, task: NewTask) -> str:
    """Submit the task if this thread's transaction commits, or now if it has none."""
    for alias in outbox_aliases():
        if _is_in_transaction(connection := connections[alias]):
            return outbox.submit_in(connection, client, task)
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:
            task.id = ids.new_id()
            checked(task)  # A bad task must fail while the transaction can still roll back.
            connection.on_commit(partial(submit_now, client, task))
            return task.id
    return submit_now(client, task)


def _is_in_transaction(connection: Any) -> bool:
    if connection.connection is None:  # Asking it would open it.
        return not connection.settings_dict["AUTOCOMMIT"]
    return not connection.get_autocommit()


def submit_now(client: Client, task: NewTask) -> str:
    return client.submit(task.type, task.payload, id=task.id, at=task.at, **task.options).id


def find_waiting(task_id: str) -> tuple[SubmitTaskRequest, str | None] | None:
    """The task's row in an outbox, with its error if the cluster has refused it."""
    for alias in outbox_aliases():
        with connections[alias].cursor() as cursor:
            sql = "SELECT request, refused, error FROM raftsched_outbox WHERE task_id = %s"
            cursor.execute(sql, [task_id])
            if row := cursor.fetchone():
                request, refused, error = row
                return SubmitTaskRequest.FromString(bytes(request)), error if refused else None
    return None


def relay_for(alias: str, client: Client) -> outbox.Relay:
    """A relay that connects as Django does, with its options and role, but outside any pool."""
    shared = connections[alias]
    if shared.Database.__name__ == "psycopg2":
        raise ImproperlyConfigured(
            "Relaying the outbox needs psycopg 3: pip install 'raftsched[postgres]'"
        )
    unpooled = shared.settings_dict | {"OPTIONS": shared.settings_dict["OPTIONS"].copy()}
    unpooled["OPTIONS"].pop("pool", None)

    def connect() -> Any:
        own = type(shared)(unpooled, alias)
        try:
            own.connect()
        except Error as error:  # The relay knows only the driver's own errors.
            raise Unavailable(f"the outbox's database failed: {error}", "DATABASE") from None
        return own.connection

    return outbox.Relay(connect, client)
