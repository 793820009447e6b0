"""A small history that keeps every promise, for tests to spoil. Times are in seconds."""

from msgspec.structs import replace

from jepsen.checkers import check
from jepsen.history import (
    Answer,
    Attempt,
    Balance,
    Call,
    Declared,
    Digests,
    Fault,
    Final,
    Listed,
    Occurrence,
    Owners,
    Posting,
    Receipt,
    Seen,
    Start,
    Verb,
)
from raftsched import State
from raftsched.client.enums import Outcome

WON, LOST, FAILED = Outcome.SUCCEEDED, Outcome.LEASE_LOST, Outcome.FAILED


def us(seconds):
    return round(seconds * 1e6)


def seen(state, due, version, token=0):
    return Seen(State(state), us(due), version, token)


def call(verb, began, ended, answer="ok", shows=None, due=0, task="a", **more):
    return Call(Verb(verb), task, us(began), us(ended), Answer(answer), shows, us(due), **more)


def submit(task="a", at=0, due=1, answer="ok", **more):
    return call("submit", at, at + 0.1, answer, due=due, task=task, **more)


def start(task="a", token=1, at=1.01, due=1):
    return Start(task, token, us(at), us(due))


def receipt(task="a", token=1, at=1.1, accepted=True):
    return Receipt(task, token, WON, accepted, us(at), str(token))


def final(task="a", state="SUCCEEDED", attempts=((1, WON),), due=1, result=None):
    token = attempts[-1][0] if attempts else 0
    listed = tuple(Attempt(*each) for each in attempts)
    return Final(task, us(100), seen(state, due, 9, token), listed, result or str(token))


def fault(began, ended, kind="kill-workers", evidence="ended by SIGKILL"):
    return Fault(kind, us(began), us(ended), "worker1", evidence)


# Task a runs once. Task b loses a lease in a fault, and its stale report is refused.
GOOD = {
    "schedule": Declared("s", 0, Answer.OK, us(1), us(2), us(1), may_overlap=False),
    "runs": Listed("s", (Occurrence("s~1", us(1)), Occurrence("s~2", us(2)))),
    "first run": start("s~1"),
    "second run": start("s~2", 2, at=2.01, due=2),
    "submit a": submit(at_most_once=True),
    "start a": start(),
    "receipt a": receipt(),
    "final a": final(),
    "submit b": submit("b", at=10, due=11, amount=5),
    "first start b": start("b", 2, at=11.01, due=11),
    "fault": fault(11.1, 14),
    "second start b": start("b", 3, at=13.5, due=11),
    "receipt b": receipt("b", 3, at=13.6),
    "stale receipt b": receipt("b", 2, at=14.1, accepted=False),
    "final b": final("b", attempts=((2, LOST), (3, WON)), due=11),
    "posting": Posting("key of b", "b", 3, 5),
    "balance": Balance(5),
    "digests": Digests(1, 40, {"n1": "abc", "n2": "abc", "n3": "abc"}),
    "owners": Owners("n1", ((1, 0, 2048), (2, 2048, 4096)), ("a", "b")),
}


def changed(name, **fields):
    return {name: replace(GOOD[name], **fields)}


def spoiled(changes):
    """None takes an event out."""
    return [event for event in (GOOD | changes).values() if event is not None]


def verdict_of(checker, events):
    return check(events)[checker].verdict
