"""The outbox table, and the SQL that reads and changes it.

A row is deleted once it is delivered, and the table is always read from its start, so a row that
commits late cannot be passed over. A row with an `error` holds back the later rows of its key.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from raftsched import ids, limits
from raftsched.outbox.drivers import POSTGRES, SQLITE, Database, Parameters
from raftsched.v1.task_service_pb2 import SubmitTaskRequest

CHANNEL = "raftsched_outbox"
BATCH_ROWS = 1000
BATCH_BYTES = 2 * limits.MIB

# Ages are measured by the database's clock alone, so the other hosts' clocks need not agree.
_NOW_US = {
    POSTGRES: "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)",
    SQLITE: "CAST((julianday('now') - 2440587.5) * 86400000000 AS integer)",
}
_TABLE = """CREATE TABLE IF NOT EXISTS raftsched_outbox (
    position {position},
    order_key text NOT NULL,
    task_id text NOT NULL,
    request {blob} NOT NULL,
    created_us bigint NOT NULL,
    retried_us bigint,
    error text,
    refused boolean NOT NULL DEFAULT false
)"""
_INDEX = """CREATE INDEX IF NOT EXISTS raftsched_outbox_failed
    ON raftsched_outbox (order_key, position) WHERE error IS NOT NULL"""

_POSTGRES_TABLE = _TABLE.format(
    position="bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY", blob="bytea"
)

CREATE = {
    # The lock lets several processes do this at once. The test of the name keeps CREATE INDEX from
    # waiting for every open transaction that has written to a table that already exists.
    POSTGRES: [
        f"""DO $$ BEGIN
        PERFORM pg_advisory_xact_lock(hashtext('raftsched_outbox'));
        IF to_regclass('raftsched_outbox') IS NULL THEN
            {_POSTGRES_TABLE};
            {_INDEX};
        END IF; END $$"""
    ],
    SQLITE: [_TABLE.format(position="integer PRIMARY KEY AUTOINCREMENT", blob="blob"), _INDEX],
}

_INSERT = """INSERT INTO raftsched_outbox (order_key, task_id, request, created_us)
    VALUES (:order_key, :task_id, :request, {})"""
INSERT = {
    # Postgres sends the notification when the transaction commits.
    POSTGRES: f"""WITH written AS ({_INSERT.format(_NOW_US[POSTGRES])})
        SELECT 1 FROM pg_notify('{CHANNEL}', '')""",
    SQLITE: _INSERT.format(_NOW_US[SQLITE]),
}

_READ = f"""SELECT position, order_key, request, {{now}} - created_us,
        {{now}} - coalesce(retried_us, created_us)
    FROM (
        SELECT *, sum(length(request)) OVER (ORDER BY position) - length(request) AS bytes_before
        FROM (
            SELECT * FROM raftsched_outbox AS this WHERE error IS NULL AND NOT EXISTS (
                SELECT 1 FROM raftsched_outbox AS failed WHERE failed.error IS NOT NULL
                AND failed.order_key = this.order_key AND failed.position < this.position
            ) ORDER BY position LIMIT {BATCH_ROWS}
        ) AS ready
    ) AS measured WHERE bytes_before < {BATCH_BYTES} ORDER BY position"""


class Row(NamedTuple):
    position: int
    order_key: str
    request: bytes  # a SubmitTaskRequest
    age_us: int
    unchecked_us: int  # The time since it was written, or since someone last chose to retry it.


@dataclass(frozen=True, slots=True)
class FailedRow:
    """A row of an outbox that a relay could not deliver."""

    row: int
    task_id: str
    create_time: datetime
    refused: bool
    """If true, it stays until it is retried or dropped. Otherwise relays keep trying it."""
    held_back: int
    """How many later rows of its key wait for it."""
    error: str


def values_of(request: SubmitTaskRequest) -> Parameters:
    """The parameters of `INSERT`. Rows are ordered by their key, or without one by their id."""
    task = request.task
    task_id = ids.keyed_id(task.key, task.id) if task.key else task.id
    subject = task.key + ids.SHARED_ROOT if task.key else task_id
    return {
        "order_key": f"{request.tenant} {subject}",
        "task_id": task_id,
        "request": request.SerializeToString(),
    }


class Table:
    def __init__(self, database: Database) -> None:
        self._execute = database.execute
        self._dialect = database.dialect
        self._now_us = _NOW_US[database.dialect]

    def ready(self) -> list[Row]:
        """The first batch of rows that nothing holds back."""
        return [Row(*row) for row in self._execute(_READ.format(now=self._now_us), {})]

    def delete(self, positions: Collection[int]) -> None:
        if positions:
            self._execute(f"DELETE FROM raftsched_outbox WHERE {_among(positions)}", {})

    def fail(self, positions: Collection[int], error: str, refused: bool) -> None:
        self._execute(
            f"UPDATE raftsched_outbox SET error = :error, refused = :refused"
            f" WHERE {_among(positions)}",
            {"error": error.replace("\0", "\\0"), "refused": refused},
        )

    def has_postponed(self) -> bool:
        sql = "SELECT 1 FROM raftsched_outbox WHERE error IS NOT NULL AND NOT refused LIMIT 1"
        return bool(self._execute(sql, {}))

    def resume_postponed(self) -> None:
        if self.has_postponed():  # An update of no rows would still take SQLite's write lock.
            sql = "UPDATE raftsched_outbox SET error = NULL WHERE error IS NOT NULL AND NOT refused"
            self._execute(sql, {})

    def has_task_before(self, position: int, task_ids: Iterable[str]) -> bool:
        named = {f"id{index}": task_id for index, task_id in enumerate(task_ids)}
        sql = f"""SELECT 1 FROM raftsched_outbox WHERE position < {position:d}
            AND task_id IN ({", ".join(f":{name}" for name in named)}) LIMIT 1"""
        return bool(self._execute(sql, named))

    def failed(self) -> list[FailedRow]:
        sql = """SELECT failed.position, failed.task_id, failed.created_us, failed.refused,
                count(later.position), failed.error
            FROM raftsched_outbox AS failed LEFT JOIN raftsched_outbox AS later
                ON later.order_key = failed.order_key AND later.position > failed.position
            WHERE failed.error IS NOT NULL GROUP BY failed.position ORDER BY failed.position"""
        return [
            FailedRow(row, task_id, datetime.fromtimestamp(us / 1e6, UTC), bool(refused), *rest)
            for row, task_id, us, refused, *rest in self._execute(sql, {})
        ]

    def retry(self, positions: Collection[int] | None) -> list[int]:
        change = f"SET error = NULL, refused = false, retried_us = {self._now_us}"
        return self._change_refused(f"UPDATE raftsched_outbox {change}", positions)

    def drop(self, positions: Collection[int] | None) -> list[int]:
        return self._change_refused("DELETE FROM raftsched_outbox", positions)

    def _change_refused(self, change: str, positions: Collection[int] | None) -> list[int]:
        if positions is not None and not positions:
            return []
        chosen = "true" if positions is None else _among(positions)
        changed = self._execute(f"{change} WHERE refused AND {chosen} RETURNING position", {})
        if self._dialect == POSTGRES:
            self._execute(f"NOTIFY {CHANNEL}", {})
        return sorted(position for (position,) in changed)


def _among(positions: Iterable[int]) -> str:
    return f"position IN ({', '.join(f'{position:d}' for position in positions)})"
