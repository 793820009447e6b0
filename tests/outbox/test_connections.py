"""With every library, a task exists if and only if the work around it was committed."""

import asyncio
import sqlite3
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_async

import raftsched
from raftsched import outbox


@pytest.fixture
def delivered(cluster, ran):
    def deliver(shop):
        outbox.Relay(shop.url, cluster.client).run_once()
        cluster.advance()
        return sorted(ran)

    return deliver


def test_a_drivers_own_connection(shop, note, delivered):
    connection = shop.connect()
    note.submit_in(connection, "rolled back")
    connection.rollback()
    note.submit_in(connection, "kept")
    connection.execute("SAVEPOINT inner_work")
    note.submit_in(connection, "undone")
    connection.execute("ROLLBACK TO inner_work")
    assert delivered(shop) == []
    connection.commit()
    assert delivered(shop) == ["kept"]
    assert shop.rows() == 0


def test_psycopg_with_its_own_kind_of_rows_and_cursors(pg_shop, note, cluster):
    options = {"row_factory": dict_row, "cursor_factory": psycopg.RawCursor}
    with psycopg.connect(pg_shop.url, **options) as connection:
        note.submit_in(connection, "100% :kept")
        assert cluster.relay(connection) == 1


def test_async_psycopg(pg_shop, note, delivered):
    pg_shop.execute("DROP TABLE raftsched_outbox")

    async def work():
        async with await psycopg.AsyncConnection.connect(pg_shop.url) as connection:
            await outbox.create_table_async(connection)
            await note.submit_in_async(connection, "rolled back")
            await connection.rollback()
            await note.submit_in_async(connection, "kept")
            async with connection.transaction(force_rollback=True):
                await note.submit_in_async(connection, "undone")

    asyncio.run(work())
    assert delivered(pg_shop) == ["kept"]


@pytest.mark.parametrize(
    "opened",
    [
        sqlalchemy.Engine.connect,
        orm.Session,
        lambda engine: orm.scoped_session(orm.sessionmaker(engine)),
    ],
    ids=["connection", "session", "scoped"],
)
def test_sqlalchemy(shop, note, delivered, opened):
    shop.execute("DROP TABLE raftsched_outbox")
    engine = sqlalchemy.create_engine(shop.url.replace("postgresql:", "postgresql+psycopg:"))
    outbox.create_table(engine)
    with closing(opened(engine)) as connection:
        outbox.create_table(connection)
        note.submit_in(connection, "rolled back")
        connection.rollback()
        note.submit_in(connection, "kept")
        savepoint = connection.begin_nested()
        note.submit_in(connection, "undone")
        savepoint.rollback()
        connection.commit()
    engine.dispose()
    assert delivered(shop) == ["kept"]


@pytest.mark.parametrize(
    "opened",
    [sqlalchemy_async.AsyncEngine.connect, sqlalchemy_async.AsyncSession],
    ids=["connection", "session"],
)
def test_async_sqlalchemy(shop, note, delivered, opened):
    shop.execute("DROP TABLE raftsched_outbox")
    url = shop.url.replace("postgresql:", "postgresql+psycopg:")

    async def work():
        engine = sqlalchemy_async.create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"))
        await outbox.create_table_async(engine)
        async with opened(engine) as connection:
            await note.submit_in_async(connection, "rolled back")
            await connection.rollback()
            await note.submit_in_async(connection, "kept")
            savepoint = await connection.begin_nested()
            await note.submit_in_async(connection, "undone")
            await savepoint.rollback()
            await connection.commit()
        await engine.dispose()

    asyncio.run(work())
    assert delivered(shop) == ["kept"]


DJANGO = """
    import asyncio, sys
    import django, psycopg, raftsched
    from django.conf import settings
    from django.db import connection, connections, transaction

    given = psycopg.conninfo.conninfo_to_dict(sys.argv[1])
    postgres = {name.upper(): given[name] for name in ("host", "port", "user")}
    settings.configure(DATABASES={
        "default": {"ENGINE": "django.db.backends.postgresql", "NAME": given["dbname"], **postgres},
        "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[2]},
    })
    django.setup()
    app = raftsched.App()

    @app.task
    def note(value: str) -> None: ...

    for alias, each in [("default", connection), ("other", connections["other"])]:
        raftsched.outbox.create_table(each)
        with raftsched.testing.cluster(app) as cluster, transaction.atomic(alias):
            note.submit_in(each, "rolled back")
            assert cluster.relay(each) == 1
            transaction.set_rollback(True, alias)
        with transaction.atomic(alias):
            note.submit_in(each, f"kept in {alias}")
            with transaction.atomic(alias):
                note.submit_in(each, "undone")
                transaction.set_rollback(True, alias)
    asyncio.run(note.submit_in_async(connections["other"], "kept by a coroutine"))
"""


def test_django_on_two_aliases(pg_shop, sqlite_shop, delivered):
    """It runs in its own process, because Django is configured once in each."""
    for shop in (pg_shop, sqlite_shop):
        shop.execute("DROP TABLE raftsched_outbox")
    arguments = [pg_shop.url, sqlite_shop.url.removeprefix("sqlite:///")]
    subprocess.run([sys.executable, "-c", textwrap.dedent(DJANGO), *arguments], check=True)
    assert delivered(pg_shop) == ["kept in default"]
    assert delivered(sqlite_shop) == ["kept by a coroutine", "kept in default", "kept in other"]


DIES = """
    import os, sqlite3, sys, raftsched
    connection = sqlite3.connect(sys.argv[1])

    @raftsched.App().task
    def note(value: str) -> None: ...

    note.submit_in(connection, "kept")
    connection.commit()
    note.submit_in(connection, "not committed")
    assert not {"django", "psycopg", "sqlalchemy"} & sys.modules.keys()
    os.kill(os.getpid(), 9)
"""


def test_a_process_that_dies_at_once_and_loads_no_other_driver(sqlite_shop, delivered):
    path = sqlite_shop.url.removeprefix("sqlite:///")
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(DIES), path]).returncode == -9
    assert delivered(sqlite_shop) == ["kept"]


def test_the_table_may_be_created_at_once_and_beside_an_open_transaction(pg_shop, note):
    pg_shop.execute("DROP TABLE raftsched_outbox")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(outbox.create_table, [pg_shop.connect() for _ in range(4)]))
    note.submit_in(writing := pg_shop.connect(), 1)
    outbox.create_table(pg_shop.connect())
    writing.commit()
    assert pg_shop.rows() == 1


def test_a_bad_task_or_connection_is_refused_and_spoils_no_transaction(shop, note):
    connection = shop.connect()
    note.submit_in(connection, 1)
    with pytest.raises(raftsched.InvalidArgument, match="payload must be at most"):
        note.submit_in(connection, "x" * 300_000)
    with pytest.raises(raftsched.InvalidArgument, match="key must be"):
        note.options(key="a b").submit_in(connection, 1)
    with pytest.raises(raftsched.InvalidArgument, match="connection must be a blocking"):
        note.submit_in(connection.cursor(), 1)
    with pytest.raises(raftsched.InvalidArgument, match="without _async"):
        asyncio.run(note.submit_in_async(connection, 1))
    connection.commit()
    assert shop.rows() == 1


def test_the_test_cluster_relays_from_a_database_in_memory(cluster, note, ran):
    with closing(sqlite3.connect(":memory:")) as connection:
        outbox.create_table(connection)
        task_id = note.options(key=7, delay=60).submit_in(connection, 1)
        assert cluster.relay(connection) == 1
        cluster.advance(59.999)
        assert ran == []
        cluster.advance(0.001)
        assert cluster.client.get(task_id).state == "SUCCEEDED"
        note.options(id=task_id, key=7).submit_in(connection, 2)
        with pytest.raises(raftsched.FailedPrecondition, match="ALREADY_EXISTS"):
            cluster.relay(connection)
