import os
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import psycopg
import pytest

import raftsched
from benchmarks.peers.servers import locate
from raftsched.ids import new_id
from raftsched.local_cluster import free_port
from tests.processes.rig import until


class Postgres:
    """A server on loopback that a test may crash and start again."""

    def __init__(self, directory):
        self._directory, self._program, self.port = directory, locate("postgres"), free_port()
        self._user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root.
        if self._user:
            shutil.chown(directory, self._user)
        initdb = [self._program.with_name("initdb"), "-D", directory, "-U", "test", "-A", "trust"]
        initdb += ["-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(initdb, user=self._user, cwd=directory, check=True, capture_output=True)

    def url(self, database="postgres"):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def start(self):
        command = [self._program, "-D", self._directory, "-h", "127.0.0.1", "-p", str(self.port)]
        self._process = subprocess.Popen(
            [*command, "-k", "", "-F"],
            user=self._user,
            cwd=self._directory,
            stderr=subprocess.DEVNULL,
        )
        until(self._answers)

    def crash(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def new_database(self):
        name = f"db_{new_id()}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _answers(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True


@pytest.fixture(scope="session")
def postgres():
    # Another user cannot enter pytest's own directories.
    with tempfile.TemporaryDirectory() as directory:
        server = Postgres(Path(directory))
        server.start()
        yield server
        server.crash()


class Shop:
    """An application's database, which has an outbox."""

    def __init__(self, url):
        self.url = url
        self._connections = []
        raftsched.outbox.create_table(self.connect())

    def connect(self):
        path = self.url.removeprefix("sqlite:///")
        self._connections.append(
            psycopg.connect(path) if path == self.url else sqlite3.connect(path)
        )
        return self._connections[-1]

    def execute(self, sql):
        with closing(self.connect()) as connection:
            cursor = connection.execute(sql)
            rows = cursor.fetchall() if cursor.description else None
            connection.commit()
            return rows

    def commit(self, submitter, *args):
        with closing(self.connect()) as connection:
            task_id = submitter.submit_in(connection, *args)
            connection.commit()
            return task_id

    def rows(self):
        return self.execute("SELECT count(*) FROM raftsched_outbox")[0][0]

    def close(self):
        for connection in self._connections:
            connection.close()


@pytest.fixture
def pg_shop(postgres):
    with closing(Shop(postgres.new_database())) as shop:
        yield shop


@pytest.fixture
def sqlite_shop(tmp_path):
    with closing(Shop(f"sqlite:///{tmp_path}/shop.db")) as shop:
        yield shop


@pytest.fixture(params=["sqlite_shop", "pg_shop"])
def shop(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def ran():
    """The arguments that `note` was called with."""
    return []


@pytest.fixture
def app():
    return raftsched.App()


@pytest.fixture
def note(app, ran):
    @app.task
    def note(value: int | str) -> None:
        ran.append(value)

    return note


@pytest.fixture
def cluster(app, note):
    with raftsched.testing.cluster(app) as cluster:
        yield cluster
