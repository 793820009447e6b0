"""A relay's own connection to the database: opening it from a URL, and waiting for rows."""

import re
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from raftsched.errors import FailedPrecondition, InvalidArgument
from raftsched.outbox.drivers import SQLITE, database_of
from raftsched.outbox.table import CHANNEL, Table

SQLITE_POLL_S = 0.05
STOP_CHECK_S = 0.1

_URL = re.compile(r"(sqlite|postgres|postgresql)(?:\+\w+)?://(.*)", re.DOTALL)
# These make a silent network or server an error within a minute. The URL may set others.
_POSTGRES_DEFAULTS = {
    "application_name": "raftsched outbox",
    "connect_timeout": 10,
    "keepalives_idle": 20,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "tcp_user_timeout": 50_000,
}
_POSTGRES_SETTINGS = (
    # A relay that freezes in its turn loses the turn.
    "SET idle_in_transaction_session_timeout = '1min'",
    "SET default_transaction_isolation = 'read committed'",
    # The table is usually empty when it is analysed, so the planner would scan a whole backlog for
    # each batch.
    "SET enable_seqscan = off",
    "SET enable_bitmapscan = off",
    "SET jit = off",
    # A deletion that a crash undoes only makes a repeat, which the cluster ignores.
    "SET synchronous_commit = off",
)
# Each schema's table has its own lock.
_TRY_LOCK = """SELECT pg_try_advisory_xact_lock(
    hashtext('raftsched_outbox'), CAST(CAST('raftsched_outbox' AS regclass) AS integer))"""


def connector(url: str) -> Callable[[], Any]:
    """A function that connects to the database. No error quotes the URL, or its password."""
    if not (match := _URL.fullmatch(url.strip())):
        raise InvalidArgument("the database's URL must begin with postgresql:// or sqlite:///")
    scheme, rest = match.groups()
    return _sqlite_connector(rest) if scheme == SQLITE else _postgres_connector(rest)


def _sqlite_connector(rest: str) -> Callable[[], Any]:
    if not rest.startswith("/") or rest in ("/", "/:memory:"):
        raise InvalidArgument("a SQLite URL is sqlite:///relative.db or sqlite:////absolute.db")
    path = Path(rest[1:]).absolute()

    def connect() -> sqlite3.Connection:
        if not path.is_file():
            raise sqlite3.OperationalError(f"there is no file {path}")
        return sqlite3.connect(path)

    return connect


def _postgres_connector(rest: str) -> Callable[[], Any]:
    try:
        import psycopg
    except ImportError:
        raise FailedPrecondition(
            "a relay needs psycopg for Postgres: pip install 'raftsched[postgres]'"
        ) from None
    # With a bare @ or / in a password, libpq takes a part of it for the host, and quotes that.
    if "@" not in rest or re.fullmatch(r"[^@/]*@[^@]*", rest):
        try:
            given = psycopg.conninfo.conninfo_to_dict(f"postgresql://{rest}")
        except (psycopg.Error, UnicodeError):
            pass  # Its message may quote the password.
        else:
            options: dict[str, Any] = _POSTGRES_DEFAULTS | given
            return partial(psycopg.connect, **options)
    raise InvalidArgument(
        "the Postgres URL is malformed or has an unknown parameter. In a name or a password, write"
        " @ as %40, / as %2F and % as %25"
    )


class Link:
    """Takes over a new connection of sqlite3 or psycopg."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        database = database_of(connection)
        self.table = Table(database)
        self._execute = database.execute
        self._is_sqlite = database.dialect == SQLITE
        self._seen_version = None
        # The connection may have been opened with the application's own settings. With those, a
        # relay could keep SQLite locked, or make serializable transactions on Postgres fail.
        if not self._is_sqlite or sys.version_info >= (3, 12):
            connection.autocommit = True
        connection.isolation_level = None

    def listen(self) -> None:
        """Prepare to deliver. Commits from now on end a `wait`."""
        if self._is_sqlite:
            self._seen_version = self._data_version()
        else:
            self._connection.execute("; ".join([*_POSTGRES_SETTINGS, f"LISTEN {CHANNEL}"]))

    @contextmanager
    def turn(self) -> Iterator[bool]:
        """Whether no other relay is delivering. Taking turns only saves work."""
        if self._is_sqlite:
            yield True  # SQLite's one lock would stop the application too.
            return
        # What was announced so far is about to be read, so it need not wake this relay again.
        self._take_notifications(0)
        with self._connection.transaction():
            yield self._execute(_TRY_LOCK, {})[0][0]

    def wait(self, timeout_s: float, stopping: threading.Event) -> None:
        """Wait until there may be new rows."""
        deadline_s = time.monotonic() + timeout_s
        while not stopping.is_set() and time.monotonic() < deadline_s:
            if not self._is_sqlite:
                if self._take_notifications(STOP_CHECK_S):
                    return
            elif (version := self._data_version()) != self._seen_version:
                self._seen_version = version
                return
            else:
                stopping.wait(SQLITE_POLL_S)

    def _take_notifications(self, timeout_s: float) -> bool:
        return bool(list(self._connection.notifies(timeout=timeout_s, stop_after=1)))

    def _data_version(self) -> Any:
        """It changes whenever another connection commits."""
        return self._connection.execute("PRAGMA data_version").fetchone()
