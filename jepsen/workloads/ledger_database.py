"""A SQLite ledger that uses idempotency keys and fencing tokens, as a payment system should."""

import sqlite3
from contextlib import closing
from pathlib import Path

from jepsen.history import Balance, Event, Posting
from raftsched.worker.task_context import Context

_SCHEMA = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE postings (key TEXT PRIMARY KEY, task TEXT, token INTEGER, amount INTEGER);
    CREATE TABLE balance (amount INTEGER);
    INSERT INTO balance VALUES (0);
"""


def _open(directory: Path) -> closing[sqlite3.Connection]:
    # A paused worker may hold the lock.
    connection = sqlite3.connect(directory / "ledger.sqlite", timeout=30)
    connection.execute("PRAGMA synchronous = OFF")  # No fault cuts the power to this disk.
    return closing(connection)


def create(directory: Path) -> None:
    with _open(directory) as ledger:
        ledger.executescript(_SCHEMA)


def post(directory: Path, context: Context, amount: int) -> None:
    """The key makes a repeat harmless, and the token keeps a stale attempt from writing."""
    key, token = context.idempotency_key, context.fencing_token
    with _open(directory) as ledger, ledger:
        row = key, context.task_id, token, amount
        if ledger.execute("INSERT OR IGNORE INTO postings VALUES (?, ?, ?, ?)", row).rowcount:
            ledger.execute("UPDATE balance SET amount = amount + ?", [amount])
        else:
            ledger.execute("UPDATE postings SET token = max(token, ?) WHERE key = ?", [token, key])


def read(directory: Path) -> list[Event]:
    with _open(directory) as ledger:
        postings = [Posting(*row) for row in ledger.execute("SELECT * FROM postings")]
        return [*postings, Balance(*ledger.execute("SELECT amount FROM balance").fetchone())]
