"""A user's App."""

import raftsched

app = raftsched.App()


@app.task(queue="orders")
def ship(order: int) -> str:
    return f"shipped {order}"
