"""TenantService: a tenant's limits and quotas, what it holds now, and its usage by day."""

from datetime import date, timedelta
from functools import reduce

from raftsched import limits
from raftsched.core.api import TENANTS, ListTenants, ListUsage, SetTenant, Usage, add_counters
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.call import Call
from raftsched.gateway.routing.whole import ask_all
from raftsched.gateway.services.quotas import accounts_of
from raftsched.gateway.services.settings.store import SettingsStore
from raftsched.gateway.services.settings.views import TENANT_FIELDS
from raftsched.node.node import Node
from raftsched.v1 import tenant_service_pb2 as pb

DEFAULT_DAYS_BACK = 30

_DAY_ZERO = date(1970, 1, 1)


class TenantService:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._store = SettingsStore(node, TENANTS, SetTenant, TENANT_FIELDS)

    async def list_tenants(
        self, request: pb.ListTenantsRequest, call: Call
    ) -> pb.ListTenantsResponse:
        size, after = fields.page_size(request.page_size), fields.page_start(request.page_token)
        is_visible = dict.fromkeys(call.access.tenants, True)
        if not is_visible:
            is_visible = await self._tenants(ListTenants(after, size, call.access.queues), call)
        names = sorted(name for name in is_visible if name > after)[:size]
        return pb.ListTenantsResponse(
            tenants=[name for name in names if is_visible[name]],
            next_page_token=fields.page_token(names[-1] if len(names) == size else None),
        )

    async def get_tenant_settings(
        self, request: pb.GetTenantSettingsRequest, call: Call
    ) -> pb.GetTenantSettingsResponse:
        view = await self._store.get((fields.tenant(request.tenant),), call)
        return pb.GetTenantSettingsResponse(settings=pb.TenantSettings(**view))

    async def list_tenant_settings(
        self, request: pb.ListTenantSettingsRequest, call: Call
    ) -> pb.ListTenantSettingsResponse:
        views, token = await self._store.page((), request, call)
        settings = [pb.TenantSettings(**view) for view in views]
        return pb.ListTenantSettingsResponse(settings=settings, next_page_token=token)

    async def update_tenant_settings(
        self, request: pb.UpdateTenantSettingsRequest, call: Call
    ) -> pb.UpdateTenantSettingsResponse:
        view = await self._store.update((fields.tenant(request.tenant),), request, call)
        return pb.UpdateTenantSettingsResponse(settings=pb.TenantSettings(**view))

    async def get_holdings(
        self, request: pb.GetHoldingsRequest, call: Call
    ) -> pb.GetHoldingsResponse:
        tenant = fields.tenant(request.tenant)
        accounts = await accounts_of(self._node, tenant, call, with_lanes=True)
        held = reduce(add_counters, (account.holdings for account in accounts))
        lanes = {lane for account in accounts for lane in account.lanes}
        return pb.GetHoldingsResponse(
            pending=held.pending,
            stored_bytes=held.stored_bytes,
            schedules=held.schedules,
            lanes=min(len(lanes), limits.MAX_LANE_QUOTA),
        )

    async def list_usage(self, request: pb.ListUsageRequest, call: Call) -> pb.ListUsageResponse:
        rows, token = await self._usage(fields.tenant(request.tenant), request, call)
        return pb.ListUsageResponse(usage=rows, next_page_token=token)

    async def list_cluster_usage(
        self, request: pb.ListClusterUsageRequest, call: Call
    ) -> pb.ListClusterUsageResponse:
        rows, token = await self._usage("", request, call)
        return pb.ListClusterUsageResponse(usage=rows, next_page_token=token)

    async def _tenants(self, query: ListTenants, call: Call) -> dict[str, bool]:
        """A caller that is limited to some queues sees only the tenants with tasks in those."""
        node, deadline = self._node, call.deadline()
        node.peers.formats.require(query)
        await node.settings.loaded(deadline)
        is_visible = {name: not query.queues for (name,) in node.settings.of(TENANTS)}
        for found in await ask_all(node, query, deadline):
            for name, has_queue in found.items():
                is_visible[name] = has_queue or not query.queues or is_visible.get(name, False)
        return is_visible

    async def _usage(
        self, tenant: str, request: pb.ListUsageRequest | pb.ListClusterUsageRequest, call: Call
    ) -> tuple[list[pb.Usage], str]:
        today = self._node.env.clock.wall_us() // limits.DAY_US
        last_day = _day(request.last_day, "last_day") if request.last_day else today
        first_day = max(last_day - DEFAULT_DAYS_BACK, 0)
        if request.first_day:
            first_day = _day(request.first_day, "first_day")
        if not 0 <= last_day - first_day < limits.MAX_USAGE_DAYS:
            raise InvalidArgument(
                f"the days must run forwards, and be at most {limits.MAX_USAGE_DAYS}; got"
                f" {_text(first_day)} to {_text(last_day)}"
            )
        after, size = (first_day, ""), fields.page_size(request.page_size)
        if request.page_token:
            day, _, name = fields.page_start(request.page_token).partition(" ")
            after = max(after, (_day(day, "page_token's day"), name))
        query, deadline = ListUsage(tenant, after, last_day, size), call.deadline()
        totals: dict[tuple[int, str], Usage] = {}
        for rows in await ask_all(self._node, query, deadline):
            for number, name, usage in rows:
                totals[number, name] = add_counters(totals.get((number, name), Usage()), usage)
        page = [_row(*key, totals[key]) for key in sorted(totals)[:size]]
        last = f"{page[-1].day} {page[-1].tenant}" if len(page) == size else None
        return page, fields.page_token(last)


def _row(day: int, tenant: str, usage: Usage) -> pb.Usage:
    return pb.Usage(
        day=_text(day),
        tenant=tenant,
        tasks=usage.tasks,
        attempts=usage.attempts,
        run_seconds=usage.run_us / limits.SECOND_US,
        bytes=usage.bytes,
    )


def _day(text: str, field: str) -> int:
    try:
        day = (date.fromisoformat(text) - _DAY_ZERO).days
    except ValueError:
        day = -1
    if day < 0:
        raise InvalidArgument(
            f"{field} must be a date from 1970 on, as YYYY-MM-DD; got {text[:40]!r}"
        )
    return day


def _text(day: int) -> str:
    return (_DAY_ZERO + timedelta(days=day)).isoformat()
