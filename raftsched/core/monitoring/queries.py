"""Queries that read raw counters, and that explain why a task is waiting.

Each does a bounded amount of work.
"""

from itertools import islice

from msgspec import Struct, msgpack

from raftsched.core.limits.keyed.records import read_state
from raftsched.core.limits.permits.messages import Scope, scopes_of
from raftsched.core.limits.permits.records import read_running
from raftsched.core.machine.requests import Inspection
from raftsched.core.machine.segments import Segment
from raftsched.core.tasks.commands import Queues
from raftsched.core.tasks.records import decode_record
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows.links import Ending
from raftsched.core.workflows.records import decode_dependency
from raftsched.limits import MIB
from raftsched.storage import keys
from raftsched.storage.interface import Store

MAX_BLOCKERS_LISTED = 10
ROWS_A_PAGE = 1000
_MOST_LEASES = 2000


class ReadCounters(Inspection[list[tuple[bytes, bytes]]], tag="counters"):
    """A page of the rows in a range of keys. It is empty at the end."""

    start: bytes
    end: bytes

    def answer(self, store: Store, now_us: int) -> list[tuple[bytes, bytes]]:
        page, size = [], 0
        for key, value in islice(store.scan(self.start, self.end), ROWS_A_PAGE):
            page.append((key, value))
            if (size := size + len(key) + len(value)) >= MIB:
                break
        return page


class ReadBlockers(Inspection[list[str]], tag="blockers"):
    """The first of a task's dependencies that have not ended."""

    tenant: str
    id: str

    def answer(self, store: Store, now_us: int) -> list[str]:
        key, blockers, size = keys.task(self.tenant, self.id), [], 0
        for _, stored in store.scan(keys.dependency(key, 0), keys.dependency(key, 2**31)):
            if (dependency := decode_dependency(stored)).ending is Ending.NONE:
                blockers.append(dependency.id)
            if (size := size + len(stored)) >= MIB or len(blockers) == MAX_BLOCKERS_LISTED:
                break
        return blockers


class LimitHolders(Struct, array_like=True):
    count: int
    ids: list[str]


class ReadHolders(Inspection[LimitHolders], tag="holders"):
    """Counts the running tasks that use up a scope's limit, or a key's, and names a few."""

    tenant: str
    scope: Scope
    key: str
    queues: Queues  # If there are any, tasks of others are counted but not named.

    def answer(self, store: Store, now_us: int) -> LimitHolders:
        if self.key:
            count = read_state(store, self.tenant, self.scope[0], self.key).running
        else:
            running = read_running(store, self.tenant)
            count = sum(each for flow, each in running if self.scope in scopes_of(flow))
        return LimitHolders(count, self._name_some(store) if count else [])

    def _name_some(self, store: Store) -> list[str]:
        prefix = keys.task(self.tenant, self.key and f"{self.key}~")
        leased = (
            member
            for sessions in (keys.of_tenant(keys.SESSIONS, self.tenant), keys.SHARED_SESSIONS)
            for _, stored in islice(store.scan(sessions, keys.end_of(sessions)), _MOST_LEASES)
            for member in msgpack.decode(stored, type=Segment).members
        )
        named, size = [], 0
        for key in (each for each in islice(leased, _MOST_LEASES) if each.startswith(prefix)):
            record = decode_record(stored := store.get(key) or b"")
            spec = decode_spec(record.spec)
            if self.scope in scopes_of((spec.queue, spec.type)) and not record.is_outside(
                self.queues
            ):
                named.append(keys.id_of(key))
            if (size := size + len(stored)) >= MIB or len(named) == MAX_BLOCKERS_LISTED:
                break
        return named
