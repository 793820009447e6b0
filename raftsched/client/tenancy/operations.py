"""Client calls for the settings of tenants, queues and task types, and for tenants' usage."""

from datetime import date, datetime
from typing import Any, Unpack

from raftsched import limits
from raftsched.client.tasks.options import name_of
from raftsched.client.tenancy.options import QueueOptions, TenantOptions, TypeOptions, write_options
from raftsched.client.tenancy.records import (
    Holdings,
    QueueSettings,
    TenantSettings,
    TypeSettings,
    Usage,
)
from raftsched.client.transport.failover import Nodes
from raftsched.client.transport.paging import pages
from raftsched.client.transport.steps import Pages, Steps
from raftsched.errors import InvalidArgument
from raftsched.ids import new_id
from raftsched.v1 import queue_service_pb2 as queue_api
from raftsched.v1 import tenant_service_pb2 as tenant_api
from raftsched.v1 import type_service_pb2 as type_api

_QUEUES = "/raftsched.v1.QueueService/"
_TYPES = "/raftsched.v1.TypeService/"
_TENANTS = "/raftsched.v1.TenantService/"
_PAGE = limits.MAX_PAGE_SIZE


class TenancyOperations:
    _nodes: Nodes
    _tenant: str

    def set_queue(
        self,
        name: str,
        *,
        expected_version: int | None = None,
        dry_run: bool = False,
        **options: Unpack[QueueOptions],
    ) -> Steps[QueueSettings]:
        """Change the given settings of a queue, and return all its settings. None clears one."""
        request = queue_api.UpdateQueueSettingsRequest(
            tenant=self._tenant, name=name_of(name, "name")
        )
        write_options(request, QueueOptions, options)
        method = _QUEUES + "UpdateQueueSettings"
        return QueueSettings.of(
            (yield from self._update(method, request, expected_version, dry_run))
        )

    def get_queue(self, name: str) -> Steps[QueueSettings]:
        """Return a queue's settings. A queue that was never configured has the defaults."""
        request = queue_api.GetQueueSettingsRequest(tenant=self._tenant, name=name_of(name, "name"))
        response = yield from self._nodes.read(_QUEUES + "GetQueueSettings", request)
        return QueueSettings.of(response.settings)

    def queue_settings(self) -> Pages[QueueSettings]:
        """Iterate over the settings of the tenant's queues that have any set."""
        request = queue_api.ListQueueSettingsRequest(tenant=self._tenant, page_size=_PAGE)
        method = _QUEUES + "ListQueueSettings"
        return pages(
            self._nodes, method, request, lambda page: map(QueueSettings.of, page.settings)
        )

    def pause_queue(self, name: str) -> Steps[QueueSettings]:
        """Stop starting the queue's tasks. It still accepts new ones, and running ones continue."""
        return self.set_queue(name, paused=True)

    def resume_queue(self, name: str) -> Steps[QueueSettings]:
        """Let a paused queue's tasks start again."""
        return self.set_queue(name, paused=False)

    def set_type(
        self,
        name: str,
        *,
        expected_version: int | None = None,
        dry_run: bool = False,
        **options: Unpack[TypeOptions],
    ) -> Steps[TypeSettings]:
        """Change the given settings of a task type, and return all of them. None clears one."""
        request = type_api.UpdateTypeSettingsRequest(
            tenant=self._tenant, name=name_of(name, "name")
        )
        write_options(request, TypeOptions, options)
        method = _TYPES + "UpdateTypeSettings"
        return TypeSettings.of(
            (yield from self._update(method, request, expected_version, dry_run))
        )

    def get_type(self, name: str) -> Steps[TypeSettings]:
        """Return a task type's settings. A type that was never configured has the defaults."""
        request = type_api.GetTypeSettingsRequest(tenant=self._tenant, name=name_of(name, "name"))
        response = yield from self._nodes.read(_TYPES + "GetTypeSettings", request)
        return TypeSettings.of(response.settings)

    def type_settings(self) -> Pages[TypeSettings]:
        """Iterate over the settings of the tenant's task types that have any set."""
        request = type_api.ListTypeSettingsRequest(tenant=self._tenant, page_size=_PAGE)
        method = _TYPES + "ListTypeSettings"
        return pages(self._nodes, method, request, lambda page: map(TypeSettings.of, page.settings))

    def set_tenant(
        self,
        name: str,
        *,
        expected_version: int | None = None,
        dry_run: bool = False,
        **options: Unpack[TenantOptions],
    ) -> Steps[TenantSettings]:
        """Change the given settings of a tenant, and return all its settings. None clears one."""
        request = tenant_api.UpdateTenantSettingsRequest(tenant=name_of(name, "name"))
        write_options(request, TenantOptions, options)
        method = _TENANTS + "UpdateTenantSettings"
        return TenantSettings.of(
            (yield from self._update(method, request, expected_version, dry_run))
        )

    def get_tenant(self, name: str | None = None) -> Steps[TenantSettings]:
        """Return the settings of a tenant, by default this client's."""
        request = tenant_api.GetTenantSettingsRequest(tenant=self._tenant_or_own(name))
        response = yield from self._nodes.read(_TENANTS + "GetTenantSettings", request)
        return TenantSettings.of(response.settings)

    def tenant_settings(self) -> Pages[TenantSettings]:
        """Iterate over the settings of all the tenants that have any set."""
        request = tenant_api.ListTenantSettingsRequest(page_size=_PAGE)
        method = _TENANTS + "ListTenantSettings"
        return pages(
            self._nodes, method, request, lambda page: map(TenantSettings.of, page.settings)
        )

    def holdings(self, tenant: str | None = None) -> Steps[Holdings]:
        """Return how much of each quota a tenant is using, by default this client's tenant."""
        request = tenant_api.GetHoldingsRequest(tenant=self._tenant_or_own(tenant))
        return Holdings.of((yield from self._nodes.read(_TENANTS + "GetHoldings", request)))

    def usage(
        self,
        tenant: str | None = None,
        *,
        first_day: date | None = None,
        last_day: date | None = None,
    ) -> Pages[Usage]:
        """Iterate over a tenant's usage for each UTC day, by default today and the 30 before."""
        request = tenant_api.ListUsageRequest(tenant=self._tenant_or_own(tenant))
        return self._usage("ListUsage", request, first_day, last_day)

    def cluster_usage(
        self, *, first_day: date | None = None, last_day: date | None = None
    ) -> Pages[Usage]:
        """Like `usage` for all tenants, by day and then by tenant."""
        request = tenant_api.ListClusterUsageRequest()
        return self._usage("ListClusterUsage", request, first_day, last_day)

    def _usage(
        self, name: str, request: Any, first: date | None, last: date | None
    ) -> Pages[Usage]:
        request.first_day, request.last_day = _day(first, "first_day"), _day(last, "last_day")
        request.page_size = _PAGE
        return pages(self._nodes, _TENANTS + name, request, lambda page: map(Usage.of, page.usage))

    def _update(self, method: str, request: Any, version: int | None, dry_run: bool) -> Steps[Any]:
        request.request_id, request.expected_version = new_id(), version or 0
        request.dry_run = dry_run
        send = self._nodes.read if dry_run else self._nodes.write
        return (yield from send(method, request)).settings

    def _tenant_or_own(self, name: str | None) -> str:
        return self._tenant if name is None else name_of(name, "tenant")


def _day(day: date | None, field: str) -> str:
    if day is not None and (not isinstance(day, date) or isinstance(day, datetime)):
        raise InvalidArgument(f"{field} must be a date; got a {type(day).__name__}")
    return "" if day is None else day.isoformat()
