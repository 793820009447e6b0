"""`Relay`, which keeps delivering an outbox's committed rows to the cluster."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any, Self

from raftsched.client.clients import Client
from raftsched.errors import FailedPrecondition, RaftschedError, Unavailable
from raftsched.outbox.delivery import deliver_batch, logger
from raftsched.outbox.drivers import is_a
from raftsched.outbox.links import Link, connector
from raftsched.outbox.table import BATCH_ROWS, FailedRow, Table

RETRY_S = 1.0
# A relay that dies before its turn ends announces nothing, so an idle one still looks this often.
IDLE_S = 30.0


class Relay:
    """Delivers the tasks that `submit_in` wrote. Any number may run on one table.

    Call `run`, or use it in a `with` block to run it on a thread of its own.
    """

    def __init__(self, database: str | Callable[[], Any], client: Client) -> None:
        """Make a relay. Nothing connects yet.

        `database` is a `postgresql://` or `sqlite:///` URL, or a function that opens a new psycopg
        or sqlite3 connection. Each task goes through `client` to the tenant that its row names.
        """
        self._connect = connector(database) if isinstance(database, str) else database
        self._client = client
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self.run, name="raftsched-outbox", daemon=True)
        self._failure_reason = ""
        self._resume_at_s = 0.0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._thread.join()

    def run(self) -> None:
        """Deliver until `stop` is called, outlasting outages of the database and the cluster."""
        while not self._stopping.is_set():
            try:
                with self._link() as link:
                    self._serve(link)
            except (Unavailable, FailedPrecondition) as error:
                self._report(error)
                self._stopping.wait(RETRY_S)

    def stop(self) -> None:
        """Have `run` return after the batch that it is sending. Any thread may call this."""
        self._stopping.set()

    def run_once(self) -> int:
        """Deliver the rows that are there now, and return how many were delivered.

        Raises the error of the database or the cluster if that keeps a row from being delivered
        or refused.
        """
        delivered, error = 0, None
        with self._link() as link:
            link.listen()
            link.table.resume_postponed()
            while (outcome := deliver_batch(link.table, self._client)).read:
                delivered += outcome.delivered
                error = outcome.transient_error or error
                if isinstance(outcome.transient_error, Unavailable) and not outcome.delivered:
                    break
        if error is not None:
            raise error
        return delivered

    def failed_rows(self) -> list[FailedRow]:
        """The rows that were refused, and those whose last try failed, oldest first."""
        with self._link() as link:
            return link.table.failed()

    def retry(self, rows: Collection[int] | None) -> list[int]:
        """Have these refused rows sent again, or all with None. Returns those that it found."""
        with self._link() as link:
            return link.table.retry(rows)

    def drop(self, rows: Collection[int] | None) -> list[int]:
        """Delete these refused rows, or all with None. Returns those that it found."""
        with self._link() as link:
            return link.table.drop(rows)

    def _serve(self, link: Link) -> None:
        link.listen()
        while not self._stopping.is_set():
            with link.turn() as is_mine:
                wait_s = self._take_turn(link.table) if is_mine else RETRY_S
            link.wait(wait_s, self._stopping)

    def _take_turn(self, table: Table) -> float:
        """Deliver one batch. Returns how long to wait for new rows before the next turn."""
        outcome = deliver_batch(table, self._client)
        has_postponed = table.has_postponed()
        if outcome.transient_error or not has_postponed:
            self._report(outcome.transient_error)
        # Postponed rows go again only once the others have had a try, so that they starve none.
        if has_postponed and outcome.read < BATCH_ROWS and time.monotonic() >= self._resume_at_s:
            table.resume_postponed()
            self._resume_at_s = time.monotonic() + RETRY_S
            return 0
        if outcome.read and (outcome.delivered or not outcome.transient_error):
            return 0
        return RETRY_S if has_postponed else IDLE_S

    def _report(self, error: RaftschedError | None) -> None:
        """Log when a kind of failure begins, and when it ends."""
        reason = "" if error is None else error.reason
        if reason == self._failure_reason:
            return
        self._failure_reason = reason
        if error is None:
            logger.info("The outbox is being delivered again")
        else:
            logger.warning("The outbox relay will keep trying: %s", error.message)

    @contextmanager
    def _link(self) -> Iterator[Link]:
        """Connect, and turn the driver's errors into raftsched's."""
        try:
            with closing(self._connect()) as connection:
                yield Link(connection)
        except Exception as error:
            if not (is_a(error, "sqlite3", "Error") or is_a(error, "psycopg", "Error")):
                raise
            message = " ".join(str(error).split())
            if getattr(error, "sqlstate", "") == "42P01" or message.startswith("no such table"):
                raise FailedPrecondition(
                    "the database has no table raftsched_outbox; create it with"
                    " raftsched.outbox.create_table",
                    "NO_TABLE",
                ) from None
            raise Unavailable(f"the outbox's database failed: {message}", "DATABASE") from None
