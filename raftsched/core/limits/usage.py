"""Reads each tenant's daily usage, and what it stores now, for reports and quotas."""

from itertools import islice

from msgspec import msgpack

from raftsched.core.machine.requests import Request
from raftsched.core.tasks.counters import Holdings, Usage
from raftsched.limits import MAX_LANE_QUOTA
from raftsched.storage import keys
from raftsched.storage.interface import Store

_decode_usage = msgpack.Decoder(Usage).decode


class ListUsage(Request[list[tuple[int, str, Usage]]], tag="usage"):
    """Answers with days, tenants and their usage, in that order. Days count from 1970."""

    tenant: str  # empty for all
    after: tuple[int, str]  # a day and a tenant; an empty tenant has that day listed whole
    last_day: int
    limit: int


def list_usage(store: Store, query: ListUsage) -> list[tuple[int, str, Usage]]:
    start = keys.usage(*query.after) + b"\0"
    if query.tenant:
        days = range(query.after[0], query.last_day + 1)
        wanted = [key for day in days if (key := keys.usage(day, query.tenant)) >= start]
        found = zip(wanted, store.get_many(wanted), strict=True)
        rows = ((key, stored) for key, stored in found if stored is not None)
    else:
        rows = (row for row in store.scan(start, max(start, keys.usage(query.last_day + 1, ""))))
    return [
        (*keys.day_and_tenant_of_usage(key), _decode_usage(stored))
        for key, stored in islice(rows, query.limit)
    ]


def read_holdings(store: Store, tenant: str) -> Holdings:
    stored = store.get(keys.holdings(tenant))
    return Holdings() if stored is None else msgpack.decode(stored, type=Holdings)


def read_lanes(store: Store, tenant: str) -> list[bytes]:
    """The lanes in which a tenant has unfinished tasks, each as its `Spec.counts_key`."""
    prefix = keys.pending_of(tenant)
    return [key for key, _ in islice(store.scan(prefix, keys.end_of(prefix)), MAX_LANE_QUOTA)]
