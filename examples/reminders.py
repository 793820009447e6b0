"""Moving and cancelling reminders. With `raftctl dev` running: python examples/reminders.py"""

import uuid
from datetime import UTC, datetime, timedelta

import raftsched

app = raftsched.App()


@app.task(queue="email", max_attempts=5)
def remind(guest: str) -> str:
    return f"reminded {guest}"


def book(guest: str, start: datetime) -> str:
    """The reminder's id follows from the booking's, so nothing more need be stored."""
    booking = uuid.uuid4().hex
    remind.options(id=f"remind-{booking}", at=start - timedelta(hours=1)).submit(guest)
    return booking


def move(booking: str, start: datetime) -> None:
    app.client.reschedule(f"remind-{booking}", at=start - timedelta(hours=1))


def cancel(booking: str) -> None:
    app.client.cancel(f"remind-{booking}")


if __name__ == "__main__":
    now = datetime.now(UTC)
    moved, cancelled = (book(guest, now + timedelta(days=7)) for guest in ("room 7", "room 8"))
    move(moved, now + timedelta(hours=1, seconds=2))
    cancel(cancelled)
    with raftsched.Worker(app):  # or elsewhere: raftctl worker run examples.reminders:app
        print(app.client.wait(f"remind-{moved}", timeout=30).result)
    print(app.client.get(f"remind-{cancelled}").state)
