"""What an application does on its own connection: create the table, and write tasks to it."""

from collections.abc import Callable, Sequence
from typing import Any

from raftsched import ids
from raftsched.client.clients import BaseClient
from raftsched.client.tasks.new_task import NewTask
from raftsched.errors import InvalidArgument
from raftsched.outbox import table
from raftsched.outbox.drivers import (
    POSTGRES,
    Parameters,
    database_of,
    in_pyformat,
    is_a,
    is_django,
)

_SQLALCHEMY_ASYNC = "sqlalchemy.ext.asyncio"


def create_table(connection: Any) -> None:
    """Create the table `raftsched_outbox`, unless it exists.

    This joins the connection's open transaction, or commits by itself if there is none. It also
    takes a SQLAlchemy engine.
    """
    if is_a(connection, "sqlalchemy", "Engine"):
        with connection.connect() as opened:
            return create_table(opened)
    database = database_of(connection)
    with database.transaction():
        for statement in table.CREATE[database.dialect]:
            database.execute(statement, {})
    return None


async def create_table_async(connection: Any) -> None:
    """Like `create_table`, for an async connection, session or engine."""
    if is_a(connection, _SQLALCHEMY_ASYNC, "AsyncEngine"):
        async with connection.connect() as opened:
            await create_table_async(opened)
    elif is_a(connection, "psycopg", "AsyncConnection"):
        async with connection.transaction():
            await _on_async_psycopg(connection, table.CREATE[POSTGRES], {})
    else:
        await _on_blocking_side(connection, create_table)


def submit_in(connection: Any, client: BaseClient, task: NewTask) -> str:
    """Write a task to the outbox in the connection's transaction, and return the task's id.

    `client` gives the tenant, and is not called. A task function's `submit_in` is the usual way in.
    """
    values = _values_for(client, task)
    _insert(connection, values)
    return str(values["task_id"])


async def submit_in_async(connection: Any, client: BaseClient, task: NewTask) -> str:
    """Like `submit_in`, for an async connection or session."""
    values = _values_for(client, task)
    if is_a(connection, "psycopg", "AsyncConnection"):
        await _on_async_psycopg(connection, [table.INSERT[POSTGRES]], values)
    else:
        await _on_blocking_side(connection, lambda blocking: _insert(blocking, values))
    return str(values["task_id"])


def _values_for(client: BaseClient, task: NewTask) -> Parameters:
    """The row holds the task exactly as `submit` would send it, so a relay needs no app."""
    request = client.operations.prepare(task)
    request.task.outbox_row.id = ids.new_id()
    return table.values_of(request)


def _insert(connection: Any, values: Parameters) -> None:
    database = database_of(connection)
    database.execute(table.INSERT[database.dialect], values)


async def _on_async_psycopg(connection: Any, statements: Sequence[str], values: Parameters) -> None:
    from psycopg import AsyncCursor

    async with AsyncCursor(connection) as cursor:
        for statement in statements:
            await cursor.execute(in_pyformat(statement), values)


async def _on_blocking_side(connection: Any, work: Callable[[Any], None]) -> None:
    """Have the connection's library run `work` with the blocking connection behind it."""
    if is_a(connection, _SQLALCHEMY_ASYNC, "async_scoped_session"):
        await connection().run_sync(work)
    elif is_a(connection, _SQLALCHEMY_ASYNC, "AsyncConnection", "AsyncSession"):
        await connection.run_sync(work)
    elif is_django(connection):
        from asgiref.sync import sync_to_async
        from django.db import connections

        # Django has a connection for each thread, and its async queries use this thread's.
        alias = connection.alias
        await sync_to_async(lambda: work(connections[alias]))()
    else:
        raise InvalidArgument(
            "connection must be an async connection of psycopg 3 or SQLAlchemy, an async session,"
            " or Django's. A blocking one goes to the function without _async; got"
            f" {type(connection).__module__}.{type(connection).__name__}"
        )
