"""Adds up what a tenant holds in all partitions, and checks a dry run against its quotas."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal

from raftsched.core.api import TENANTS, Refusal, add_counters
from raftsched.errors import QuotaExceeded
from raftsched.gateway.call import Call
from raftsched.gateway.routing.whole import ask_all
from raftsched.node.leader.limits.quota_messages import GetQuotaAccount, QuotaAccount
from raftsched.node.node import Node


async def accounts_of(
    node: Node, tenant: str, call: Call, *, with_lanes: bool
) -> list[QuotaAccount]:
    return await ask_all(node, GetQuotaAccount(tenant, with_lanes), call.deadline())


async def check_quota(
    node: Node,
    tenant: str,
    holding: Literal["schedules", "stored_bytes"],
    additions: Sequence[int],
    call: Call,
) -> list[Refusal | None]:
    """For each addition in turn, the quota's refusal or None. Nothing is reserved."""
    await node.settings_loaded(call.deadline())
    settings, quota = node.settings.of(TENANTS).get((tenant,)), f"max_{holding}"
    most = getattr(settings.quotas, quota) if settings else 0
    if not (most and any(additions)):
        return [None] * len(additions)
    accounts = await accounts_of(node, tenant, call, with_lanes=False)
    held = getattr(reduce(add_counters, (account.holdings for account in accounts)), holding)
    message = f"tenant {tenant!r} would pass its quota {quota} of {most}"
    refusal = Refusal.of(QuotaExceeded(message, QuotaExceeded.REASON_PREFIX + quota.upper()))
    verdicts: list[Refusal | None] = []
    for addition in additions:
        fits = not addition or held + addition <= most
        held += addition if fits else 0
        verdicts.append(None if fits else refusal)
    return verdicts
