"""Relays that keep running, against real databases and a real node."""

import json
import logging
import signal
import subprocess
import sys
import traceback
from contextlib import ExitStack

import psycopg
import pytest
from click.testing import CliRunner

import raftsched
from raftsched.cli import main
from raftsched.ids import new_id
from raftsched.local_cluster import LocalCluster
from raftsched.outbox import Relay, relay
from tests.processes.rig import until


@pytest.fixture
def app(endpoints):
    app = raftsched.App(endpoints, tenant=new_id())
    with app.client:
        yield app


@pytest.fixture
def raftctl(endpoints, tmp_path):
    def run(*arguments, code=0):
        environment = {"RAFTSCHED_ENDPOINTS": endpoints, "XDG_CONFIG_HOME": str(tmp_path)}
        result = CliRunner(env=environment).invoke(main, ["outbox", *map(str, arguments)])
        assert result.exit_code == code, result.output
        return result.output

    handlers, level = logging.root.handlers[:], logging.root.level
    yield run
    logging.root.handlers, logging.root.level = handlers, level


def test_three_relays_apply_each_row_once_and_in_order(shop, app, note):
    connection = shop.connect()
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(Relay(shop.url, app.client))
        for value in range(100):
            for key in "ab":
                note.options(key=key, id="last", replace=True).submit_in(connection, value)
            connection.commit()
        until(lambda: shop.rows() == 0)
    for key in "ab":
        task = app.client.get(f"{key}~~last")
        assert (task.payload, task.generation) == ({"value": 99}, 100)


def test_on_postgres_an_idle_relay_asks_nothing_and_is_woken(pg_shop, app, note, monkeypatch):
    monkeypatch.setattr(relay, "IDLE_S", 3600)
    monkeypatch.setattr(relay, "RETRY_S", 3600)
    idle = """SELECT query_start FROM pg_stat_activity WHERE datname = current_database()
        AND application_name = 'raftsched outbox' AND state = 'idle' AND query = 'COMMIT'"""
    with Relay(pg_shop.url, app.client):
        asked = until(lambda: pg_shop.execute(idle))
        note.submit_in(connection := pg_shop.connect(), 1)
        assert pg_shop.execute(idle) == asked
        connection.commit()
        until(lambda: pg_shop.rows() == 0)


def test_a_relay_outlasts_a_crash_of_the_database(postgres, pg_shop, app, note, caplog):
    with Relay(pg_shop.url.replace("test@", "test:hunter2@"), app.client):
        before = pg_shop.commit(note, 1)
        until(lambda: pg_shop.rows() == 0)
        postgres.crash()
        try:
            until(lambda: "database failed" in caplog.text)
        finally:
            postgres.start()
        after = pg_shop.commit(note, 2)
        until(lambda: pg_shop.rows() == 0)
    assert {task.id for task in app.client.list()} == {before, after}
    assert "hunter2" not in caplog.text


def test_a_relay_outlasts_a_crash_of_the_cluster(pg_shop, note, app, tmp_path):
    with (
        LocalCluster(tmp_path, nodes=1, partitions=2) as cluster,
        raftsched.Client(cluster.endpoints, tenant=app.settings.tenant, timeout=1) as client,
        Relay(pg_shop.url, client) as running,
    ):
        [node] = cluster.nodes
        node.kill()
        written = {pg_shop.commit(note.options(key="k"), value) for value in range(3)}
        assert not until(running.failed_rows)[0].refused
        node.start()
        until(lambda: pg_shop.rows() == 0)
        assert {task.id for task in client.list()} == written


def test_a_relay_waits_for_its_table_and_takes_any_way_to_connect(pg_shop, app, note, caplog):
    pg_shop.execute("DROP TABLE raftsched_outbox")
    with Relay(lambda: psycopg.connect(pg_shop.url), app.client):
        until(lambda: "create_table" in caplog.text)
        raftsched.outbox.create_table(pg_shop.connect())
        pg_shop.commit(note, 1)
        until(lambda: pg_shop.rows() == 0)


def test_a_relay_tries_a_postponed_row_again_by_itself(shop, app, note):
    app.client.set_tenant(app.settings.tenant, max_pending=1)
    filler = note.submit(0)
    with Relay(shop.url, app.client) as running:
        shop.commit(note, 1)
        until(running.failed_rows)
        app.client.set_tenant(app.settings.tenant, max_pending=100)
        until(lambda: shop.rows() == 0)
    assert len([task for task in app.client.list() if task.id != filler.id]) == 1


@pytest.mark.parametrize(
    "url",
    [
        "mysql://u:hunter2@127.0.0.1/db",
        "u:hunter2@127.0.0.1/db",
        "sqlite://u:hunter2@127.0.0.1/db",
        "postgresql://u:a@hunter2@127.0.0.1/db",
        "postgresql://u:hunter2/a@127.0.0.1/db",
        "postgresql://u:hunter2%zz@127.0.0.1/db",
        "postgresql://u:hunter2@[::1/db",
        "postgresql://127.0.0.1/db?password=a&hunter2",
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url, app):
    with pytest.raises(raftsched.InvalidArgument) as caught:
        Relay(url, app.client)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_the_command_relays_until_it_is_stopped(shop, app, note, endpoints):
    command = [sys.executable, "-m", "raftsched", "outbox", "relay", shop.url]
    with subprocess.Popen([*command, "--endpoints", endpoints]) as process:
        try:
            task_id = shop.commit(note, 1)
            until(lambda: shop.rows() == 0)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert app.client.get(task_id).payload == {"value": 1}


def test_refused_rows_are_listed_retried_and_dropped(shop, note, raftctl):
    for value in range(3):
        shop.commit(note.options(id="a" if value < 2 else "b"), value)
    assert "Delivered 2" in raftctl("relay", shop.url, "--once", code=1)
    assert "ALREADY_EXISTS" in raftctl("list", shop.url)
    [row] = json.loads(raftctl("list", shop.url, "-o", "json"))
    assert (row["row"], row["task_id"], row["refused"]) == (2, "a", True)
    raftctl("retry", shop.url, code=2)
    assert "not refused rows: 9" in raftctl("retry", shop.url, "--row", 9, code=1)
    assert "Retried 1" in raftctl("retry", shop.url, "--row", 2)
    raftctl("relay", shop.url, "--once", code=1)
    assert "Nothing was deleted" in raftctl("drop", shop.url, "--all", code=1)
    assert "Dropped 1" in raftctl("drop", shop.url, "--all", "--yes")
    assert shop.rows() == 0


def test_a_mistyped_file_is_named_and_not_created(raftctl, tmp_path):
    assert "no file" in raftctl("list", f"sqlite:///{tmp_path}/typo.db", code=3)
    assert not (tmp_path / "typo.db").exists()
