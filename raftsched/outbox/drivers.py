"""One way to run SQL on a connection of sqlite3, psycopg, SQLAlchemy or Django."""

import re
import sqlite3
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from raftsched.errors import InvalidArgument

POSTGRES, SQLITE = "postgresql", "sqlite"

Parameters = Mapping[str, object]
Rows = Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Database:
    dialect: str
    # Runs a statement whose parameters are written as `:name`.
    execute: Callable[[str, Parameters], Rows]
    # Joins the connection's open transaction. If there is none, the block is one of its own.
    transaction: Callable[[], AbstractContextManager[object]]

    def __post_init__(self) -> None:
        if self.dialect not in (POSTGRES, SQLITE):
            raise InvalidArgument(f"an outbox needs Postgres or SQLite; got {self.dialect}")


def is_a(value: object, module: str, *classes: str) -> bool:
    """`isinstance` that imports nothing: a library that is not loaded has made no objects."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def is_django(connection: object) -> bool:
    return is_a(connection, "django.db.backends.base.base", "BaseDatabaseWrapper") or is_a(
        connection, "django.utils.connection", "ConnectionProxy"
    )


def database_of(connection: Any) -> Database:
    if isinstance(connection, sqlite3.Connection):
        return Database(
            SQLITE, partial(_on_sqlite, connection), partial(_sqlite_transaction, connection)
        )
    if is_a(connection, "psycopg", "Connection"):
        return Database(POSTGRES, partial(_on_psycopg, connection), connection.transaction)
    if is_a(connection, "sqlalchemy.orm", "scoped_session"):
        return database_of(connection())
    if is_a(connection, "sqlalchemy.orm", "Session"):
        return _of_sqlalchemy(connection, connection.get_bind().dialect.name)
    if is_a(connection, "sqlalchemy", "Connection"):
        return _of_sqlalchemy(connection, connection.dialect.name)
    if is_django(connection):
        from django.db.transaction import atomic

        return Database(
            connection.vendor, partial(_on_django, connection), partial(atomic, connection.alias)
        )
    raise InvalidArgument(
        "connection must be a blocking connection of sqlite3, psycopg 3, SQLAlchemy or Django, or"
        " a SQLAlchemy session. An async one goes to the function that ends in _async; got"
        f" {type(connection).__module__}.{type(connection).__name__}"
    )


def in_pyformat(sql: str) -> str:
    return re.sub(r":(\w+)", r"%(\1)s", sql)


def _on_sqlite(connection: sqlite3.Connection, sql: str, parameters: Parameters) -> Rows:
    with closing(connection.cursor()) as cursor:
        cursor.row_factory = None
        return cursor.execute(sql, parameters).fetchall()


@contextmanager
def _sqlite_transaction(connection: sqlite3.Connection) -> Iterator[None]:
    with nullcontext() if connection.in_transaction else connection:
        yield


def _on_psycopg(connection: Any, sql: str, parameters: Parameters) -> Rows:
    from psycopg import Cursor
    from psycopg.rows import tuple_row

    # The connection's own kind of cursor may write parameters or rows in another way.
    with Cursor(connection, row_factory=tuple_row) as cursor:
        cursor.execute(in_pyformat(sql), parameters)
        return cursor.fetchall() if cursor.description else []


def _of_sqlalchemy(connection: Any, dialect: str) -> Database:
    from sqlalchemy import text

    def execute(sql: str, parameters: Parameters) -> Rows:
        result = connection.execute(text(sql), parameters)
        return list(result) if result.returns_rows else []

    return Database(
        dialect,
        execute,
        lambda: nullcontext() if connection.in_transaction() else connection.begin(),
    )


def _on_django(connection: Any, sql: str, parameters: Parameters) -> Rows:
    with connection.cursor() as cursor:
        cursor.execute(in_pyformat(sql), parameters or None)
        return list(cursor.fetchall()) if cursor.description else []
