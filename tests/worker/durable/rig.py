"""Sample results and errors of steps, and running a durable function on the test cluster."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal

DAY = 86_400


@dataclass
class Receipt:
    amount: Decimal
    at: datetime


RECEIPT = Receipt(Decimal("9.90"), datetime(2030, 1, 1, tzinfo=UTC))


class Declined(ValueError):
    def __init__(self, card, *, code):
        super().__init__(f"{card} was declined")
        self.code, self.socket = code, object()


def decline(ran):
    ran.append("charge")
    raise Declined("visa", code=51)


def deploy(app, name, function):
    app.handlers[name] = replace(app.handlers[name], function=function)


def end_of(cluster, handler, seconds=20 * DAY):
    task = handler.submit()
    cluster.advance(seconds)
    return cluster.client.get(task.id)
