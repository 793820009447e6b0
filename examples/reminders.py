"""With `raftctl dev` running: python examples/reminders.py"""

import raftsched

app = raftsched.App()


@app.task(queue="email", max_attempts=5)
def remind(user_id: int) -> str:
    return f"reminded user {user_id}"


if __name__ == "__main__":
    task = remind.options(delay=2).submit(user_id=7)  # on disk at a majority when this returns
    with raftsched.Worker(app):  # or elsewhere: raftctl worker run examples.reminders:app
        print(app.client.wait(task.id, timeout=30).result)
