"""The pages that show how things stand: alerts, queues, workers, the cluster and its tenants."""

import asyncio
from typing import Any

from raftsched.v1.alert_service_pb2 import Alert
from raftsched.web.visit import MOST_PAGES, Visit, has_failed, number_in, or_error

# Each tenant that is shown costs a call to every partition.
TENANTS_A_PAGE = 20
GROUPS_A_PAGE = 130


async def firing(visit: Visit) -> list[Alert]:
    """The alerts: the nodes' first, then what holds tasks up, and the latest first among those."""
    return sorted(
        (await visit.call("AlertService/ListAlerts")).alerts,
        key=lambda each: (not each.node_id, each.kind == "dead_letters", -each.start_time.seconds),
    )


async def alerts(visit: Visit) -> dict[str, Any]:
    page = {"alerts": await firing(visit)}
    if visit.is_admin and visit.sees_cluster:
        page["webhooks"] = (await visit.call_cluster("AlertService/ListWebhooks")).webhooks
    return page


async def queues(visit: Visit) -> dict[str, Any]:
    (listed, more), (settings, _), activity = await asyncio.gather(
        visit.listed("ClusterService/ListQueues", "queues"),
        visit.all_of("QueueService/ListQueueSettings", "settings"),
        or_error(visit.call("MonitorService/GetActivity")),
    )
    return {
        "queues": listed,
        "more": more,
        "settings": {each.name: each for each in settings},
        "lately": {} if has_failed(activity) else {each.name: each for each in activity.queues},
    }


async def workers(visit: Visit) -> dict[str, Any]:
    listed, more = await visit.listed("WorkerService/ListWorkers", "workers")
    return {"workers": listed, "more": more}


async def cluster(visit: Visit) -> dict[str, Any]:
    """This needs no quorum, so it is the page to open when the others cannot be shown."""
    status = (await visit.call_cluster("ClusterService/GetClusterStatus")).status
    splitting = {split.partition for split in status.splits}
    # There may be thousands of groups, so those without a leader come first.
    groups = sorted(
        [status.catalog, *status.partitions], key=lambda each: bool(each.leader_node_id)
    )
    end = number_in(visit.given("page") or "0", "page") + GROUPS_A_PAGE
    return {
        "cluster": status,
        "groups": groups[end - GROUPS_A_PAGE : end],
        "more": end if end < len(groups) else "",
        "splitting": splitting,
    }


async def tenants(visit: Visit) -> dict[str, Any]:
    names: list[str] = []
    token = visit.given("page")
    for _ in range(MOST_PAGES):
        page = await visit.call_cluster(
            "TenantService/ListTenants", page_size=TENANTS_A_PAGE - len(names), page_token=token
        )
        names += page.tenants
        if not (token := page.next_page_token) or len(names) >= TENANTS_A_PAGE:
            break
    holdings = await asyncio.gather(
        *(or_error(visit.call_cluster("TenantService/GetHoldings", tenant=each)) for each in names)
    )
    return {"tenants": dict(zip(names, holdings, strict=True)), "more": token}
