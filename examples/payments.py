"""Payment retries that charge exactly once. With `raftctl dev` running: python examples/payments.py

A handler runs at least once, so its effect must be safe to repeat. Here the first answer to each
charge is lost after the money has moved, which is the case in which a plain retry charges twice.
"""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import raftsched

app = raftsched.App()


def call_provider(books: str, key: str, order: str, cents: int) -> None:
    """Like a real payment provider, it takes one charge for each idempotency key."""
    with closing(sqlite3.connect(books, timeout=30)) as db, db:
        added = db.execute("INSERT OR IGNORE INTO charges VALUES (?, ?, ?)", (key, order, cents))
    if added.rowcount:
        raise TimeoutError("the provider did not answer")


@app.task(queue="payments", max_attempts=8, retry_delay=0.2)
def charge(books: str, order: str, cents: int) -> None:
    if cents <= 0:
        raise raftsched.PermanentError("there is nothing to charge")  # No retry would help.
    call_provider(books, raftsched.context().idempotency_key, order, cents)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, raftsched.Worker(app):
        books = str(Path(directory, "provider.db"))
        db = sqlite3.connect(books)
        db.execute("CREATE TABLE charges (key PRIMARY KEY, order_id, cents)")

        orders = [f"{Path(directory).name}-{number}" for number in range(10)]
        for order in orders * 2:  # The id makes a repeated submission harmless too.
            charge.options(id=f"charge-{order}").submit(books, order, 500)

        tasks = [app.client.wait(f"charge-{order}", timeout=30) for order in orders]
        count, cents = db.execute("SELECT count(*), sum(cents) FROM charges").fetchone()
        print(f"{sum(len(task.attempts) for task in tasks)} attempts")
        print(f"{count} charges of {cents} cents")
