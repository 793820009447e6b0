"""Submitting from a database transaction. With `raftctl dev` running: python examples/outbox.py

A submission cannot join your transaction. So write the task to a table in it, and have a relay
submit it afterwards. The row fixes the task's id, so a relay that crashes only repeats itself.
"""

import json
import sqlite3
import uuid
from contextlib import suppress

import raftsched

app = raftsched.App()


@app.task
def confirm(item: str) -> str:
    return f"confirmed {item}"


def place_order(db: sqlite3.Connection, item: str) -> None:
    with db:  # Both rows, or neither.
        row = uuid.uuid4().hex, confirm.name, json.dumps({"item": item})
        db.execute("INSERT INTO outbox VALUES (?, ?, ?)", row)
        db.execute("INSERT INTO orders VALUES (?)", (item,))


def submit_outbox(db: sqlite3.Connection) -> list[raftsched.Task]:
    rows = db.execute("SELECT id, type, payload FROM outbox LIMIT 1000")
    return app.client.submit_many(
        raftsched.NewTask(type, json.loads(payload), id=id) for id, type, payload in rows.fetchall()
    )


def relay(db: sqlite3.Connection) -> list[raftsched.Task]:
    """Call this after each commit, and every few seconds. A row goes once its task is durable."""
    tasks = submit_outbox(db)
    with db:
        db.executemany("DELETE FROM outbox WHERE id = ?", [(task.id,) for task in tasks])
    return tasks


if __name__ == "__main__":
    db = sqlite3.connect(":memory:")
    db.execute("CREATE TABLE orders (item UNIQUE)")
    db.execute("CREATE TABLE outbox (id PRIMARY KEY, type, payload)")
    for item in "lamp", "desk", "lamp":
        with suppress(sqlite3.IntegrityError):  # The second lamp is rolled back, with its task.
            place_order(db, item)

    submit_outbox(db)  # This relay dies before it has deleted its rows.
    tasks = relay(db)
    print(f"{len(tasks)} tasks, {sum(bool(task.created) for task in tasks)} of them made twice")
    with raftsched.Worker(app):
        for task in tasks:
            print(app.client.wait(task.id, timeout=30).result)
