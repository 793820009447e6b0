"""Stores and reads the log of each attempt.

A log has its own row, so that the task's record stays small, and is deleted with its task.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from raftsched.core.machine.requests import Inspection
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.commands import Queues
from raftsched.core.tasks.records import Attempt, TaskRecord, decode_record
from raftsched.limits import MAX_LOG_BYTES, MIB
from raftsched.storage import keys
from raftsched.storage.interface import Store

MAX_EXAMINED = 500
PAGE_BYTES = MIB


def keep(txn: Transaction, task_key: bytes, attempt: Attempt, text: str) -> None:
    txn.put_large(keys.log(task_key, attempt.token), encoded := text.encode())
    attempt.log_bytes = len(encoded)
    txn.counters.holdings[keys.tenant_of(task_key)].stored_bytes += len(encoded)


def drop(txn: Transaction, task_key: bytes, attempts: Iterable[Attempt]) -> None:
    for attempt in attempts:
        if attempt.log_bytes:
            txn.put(keys.log(task_key, attempt.token), None)
            txn.counters.holdings[keys.tenant_of(task_key)].stored_bytes -= attempt.log_bytes


class AttemptLog(Struct, array_like=True):
    task_id: str
    attempt: Attempt
    text: str
    session: bytes  # the worker session, while the handler may still be running


class LogPage(Struct, array_like=True):
    logs: list[AttemptLog]
    examined_through: str | None  # None when nothing is left
    is_known: bool  # whether the id names any task or schedule


class ReadLogs(Inspection[LogPage], tag="logs"):
    """Reads the logs of a task and its descendants, or of a schedule's runs.

    A running attempt is listed too, so that the gateway can fetch its output so far.
    """

    tenant: str
    id: str
    search: str
    after: str
    queues: Queues

    def answer(self, store: Store, now_us: int) -> LogPage:
        is_schedule = not self.queues and store.get(keys.schedule(self.tenant, self.id))
        page, size = LogPage([], None, is_known=bool(self.after or is_schedule)), 0
        for examined, (key, stored) in enumerate(self._rows(store), 1):
            if not (record := decode_record(stored)).is_outside(self.queues):
                page.is_known = True
                page.logs += self._logs_of(store, key, record)
            # The gateway adds what a running attempt has written.
            sizes = (MAX_LOG_BYTES if _holder(record, a) else a.log_bytes for a in record.attempts)
            size += len(stored) + sum(sizes)
            if examined == MAX_EXAMINED or size >= PAGE_BYTES:
                page.examined_through = keys.id_of(key)
                break
        return page

    def _rows(self, store: Store) -> Iterator[tuple[bytes, bytes]]:
        own = keys.task(self.tenant, self.id)
        if not self.after and (stored := store.get(own)) is not None:
            yield own, stored
        start, end = max(own + b"~", keys.task(self.tenant, self.after + "\0")), own + b"~~"
        yield from store.scan(min(start, end), end)

    def _logs_of(self, store: Store, key: bytes, record: TaskRecord) -> Iterator[AttemptLog]:
        for attempt in record.attempts:
            stored = store.get(keys.log(key, attempt.token)) if attempt.log_bytes else None
            text = (stored or b"").decode()
            if self.search:
                text = matching_lines(f"{text}\n{attempt.error}", self.search)
            session = _holder(record, attempt)
            if text or session or (attempt.error and not self.search):
                yield AttemptLog(keys.id_of(key), attempt, text, session)


def _holder(record: TaskRecord, attempt: Attempt) -> bytes:
    if record.stopping and record.stopping.token == attempt.token:
        return record.stopping.session
    return b"" if attempt.outcome else record.session


def matching_lines(text: str, search: str) -> str:
    wanted = search.casefold()
    return "".join(f"{line}\n" for line in text.split("\n") if wanted in line.casefold())
