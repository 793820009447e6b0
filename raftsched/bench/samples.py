"""Generates the sample tasks, so that every benchmarked system gets the same kind of payload."""

import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypedDict

_TEMPLATES = ("invoice", "welcome", "renewal", "receipt", "overdue", "shipped", "refunds")


class Payload(TypedDict):
    """About 100 bytes of JSON, which compresses no better than an application's would."""

    n: int
    due_s: float
    user: int
    order: str
    template: str


class Sample(NamedTuple):
    """A task to submit. If it has no id, the system generates one."""

    id: str | None
    payload: Payload


def samples(first: int, due_times_s: Iterable[float], *, random_ids: bool) -> Iterator[Sample]:
    """Make a task for each due time, rounded to the millisecond, which every system can store."""
    bits = random.Random().getrandbits
    for n, due_s in enumerate(due_times_s, first):
        payload: Payload = {
            "n": n,
            "due_s": round(due_s * 1000) / 1000,
            "user": bits(26),
            "order": f"{bits(64):016x}",
            "template": _TEMPLATES[bits(8) % len(_TEMPLATES)],
        }
        yield Sample(f"{bits(128):032x}" if random_ids else None, payload)


def scattered(count: int, start_s: float, span_s: float) -> Iterator[float]:
    return (start_s + random.random() * span_s for _ in range(count))


def evenly(count: int, start_s: float, per_s: float) -> Iterator[float]:
    return (start_s + index / per_s for index in range(count))


def at_random(count: int, start_s: float, per_s: float) -> Iterator[float]:
    """Times with random gaps, like those of independent requests to a web site."""
    for _ in range(count):
        start_s += random.expovariate(per_s)
        yield start_s
