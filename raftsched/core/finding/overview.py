"""Reads that show where to look: a partition's groups of dead letters, its tenants and its time."""

from itertools import islice

from msgspec import Struct, msgpack

from raftsched.core.finding import timelines
from raftsched.core.finding.building import require_built
from raftsched.core.finding.error_groups import pattern_of
from raftsched.core.machine.requests import Inspection
from raftsched.core.tasks.records import decode_record
from raftsched.core.tasks.spec import decode_spec
from raftsched.limits import LATEST_TIME_US
from raftsched.storage import keys
from raftsched.storage.interface import Store

MAX_GROUPS_EXAMINED = 200


class ErrorGroup(Struct, array_like=True):
    """A partition's part of a group of dead letters."""

    queue: str
    type: str
    pattern: str
    count: int
    first_us: int
    last_us: int
    last_id: str


class ErrorGroupPage(Struct, array_like=True):
    groups: dict[str, ErrorGroup]  # by id
    examined_through: str | None  # None when nothing is left


class ListErrorGroups(Inspection[ErrorGroupPage], tag="error-groups"):
    """Reads each group's count and the two ends of its timeline, however large the group is."""

    tenant: str
    after: str

    @property
    def since_format(self) -> int:
        return 2

    def answer(self, store: Store, now_us: int) -> ErrorGroupPage:
        require_built(store)
        prefix = keys.of_tenant(keys.ERROR_GROUPS, self.tenant)
        rows = store.scan(prefix + self.after.encode() + b"\0", keys.end_of(prefix))
        groups = {
            (group := keys.id_of(key)): self._read(store, group, *msgpack.decode(stored))
            for key, stored in islice(rows, MAX_GROUPS_EXAMINED)
        }
        return ErrorGroupPage(groups, max(groups) if len(groups) == MAX_GROUPS_EXAMINED else None)

    def _read(self, store: Store, group: str, count: int) -> ErrorGroup:
        timeline = timelines.of_group(self.tenant, group)
        (first_us, _), (last_us, last_id) = (
            next(timelines.walk(store, timeline, 0, LATEST_TIME_US, backward=backward))
            for backward in (False, True)
        )
        record = decode_record(store.get(keys.task(self.tenant, last_id)) or b"")
        spec, pattern = decode_spec(record.spec), pattern_of(record.error)
        return ErrorGroup(spec.queue, spec.type, pattern, count, first_us, last_us, last_id)


class ListTenants(Inspection[dict[str, bool]], tag="tenants"):
    """The next tenants that store anything, each with whether it has tasks in any of `queues`."""

    after: str
    limit: int
    queues: tuple[str, ...]

    @property
    def since_format(self) -> int:
        return 2

    def answer(self, store: Store, now_us: int) -> dict[str, bool]:
        rows = store.scan(keys.holdings(self.after + "\0"), keys.end_of(keys.HOLDINGS))
        return {
            tenant: any(store.get(keys.counts(tenant, queue)) for queue in self.queues)
            for tenant in (keys.tenant_of(key) for key, _ in islice(rows, self.limit))
        }


class ReadTime(Inspection[int], tag="time"):
    """The time that the partition's leader would give a log entry now."""

    @property
    def since_format(self) -> int:
        return 2

    def answer(self, store: Store, now_us: int) -> int:
        return now_us
