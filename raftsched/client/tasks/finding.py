"""Client calls that show where to look for tasks: the groups of dead letters, and the tenants."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

from raftsched import limits
from raftsched.client.tasks.options import name_of
from raftsched.client.transport.failover import Nodes
from raftsched.client.transport.paging import pages
from raftsched.client.transport.steps import Pages, Steps, collect
from raftsched.client.values.times import instant_of
from raftsched.v1 import dead_letter_service_pb2 as dead_letter_api
from raftsched.v1.tenant_service_pb2 import ListTenantsRequest

_LIST_GROUPS = "/raftsched.v1.DeadLetterService/ListDeadLetterGroups"
_LIST_TENANTS = "/raftsched.v1.TenantService/ListTenants"


@dataclass(frozen=True, slots=True)
class DeadLetterGroup:
    """The dead letters of one queue and type whose errors differ only in ids and numbers."""

    id: str
    """Pass this as the filter `error_group`, to list, replay or purge the group."""
    queue: str
    type: str
    error: str
    """The first line of their errors, with `*` in place of each id or number."""
    count: int
    first_time: datetime
    last_time: datetime
    last_task_id: str

    @classmethod
    def of(cls, group: dead_letter_api.DeadLetterGroup) -> Self:
        times = instant_of(group.first_time), instant_of(group.last_time)
        return cls(
            group.id, group.queue, group.type, group.error, group.count, *times, group.last_task_id
        )


class FindingOperations:
    _nodes: Nodes
    _tenant: str

    def dead_letter_summary(
        self, *, queue: str | None = None, type: str | None = None
    ) -> Steps[list[DeadLetterGroup]]:
        """Count the dead letters by queue, type and error. The largest group comes first."""
        request = dead_letter_api.ListDeadLetterGroupsRequest(
            tenant=self._tenant,
            queue="" if queue is None else name_of(queue, "queue"),
            type="" if type is None else name_of(type, "type"),
            page_size=limits.MAX_PAGE_SIZE,
        )
        groups = yield from collect(
            pages(self._nodes, _LIST_GROUPS, request, lambda p: map(DeadLetterGroup.of, p.groups))
        )
        return sorted(groups, key=lambda group: (group.count, group.last_time), reverse=True)

    def tenants(self) -> Pages[str]:
        """Iterate over the names of the tenants that this client may see."""
        request = ListTenantsRequest(page_size=limits.MAX_PAGE_SIZE)
        return pages(self._nodes, _LIST_TENANTS, request, lambda page: page.tenants)
