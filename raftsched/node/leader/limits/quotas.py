"""Checks writes against their tenant's quotas before they enter a partition's log.

The leader of the tenant's home partition decides for all partitions, so it does not matter through
which gateways the work comes. A tenant without quotas pays one lookup for each call.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from msgspec import structs

from raftsched import limits
from raftsched.concurrency import Tasks
from raftsched.core.catalog import settings
from raftsched.core.limits import usage
from raftsched.core.limits.quota_costs import QuotaCost, of_submit
from raftsched.core.machine.requests import Mark, Refusal
from raftsched.core.ordering.refusals import Answers, RefusedKeys
from raftsched.core.tasks.commands import Submission, Submit
from raftsched.core.tasks.counters import Holdings, add_counters
from raftsched.errors import OutcomeUnknown, RaftschedError, Unavailable
from raftsched.node.leader import sizing
from raftsched.node.leader.limits.quota_ledger import QuotaLedger, total
from raftsched.node.leader.limits.quota_messages import Admit, GetQuotaAccount, QuotaAccount
from raftsched.node.network.router import Router
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals

Item = TypeVar("Item")
Result = TypeVar("Result")

LOADING_S = 1
SURVEY_S = 1

_NO_QUOTAS = settings.Quotas()


@dataclass(eq=False)
class _Grant:
    """What has been admitted for a write that is not applied yet."""

    holdings: Holdings
    lanes: set[bytes]


@dataclass
class _Tenant:
    """A tenant's admissions in progress. It exists only while one of its writes is under way."""

    one_ask_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)
    asking: int = 0  # the number of the Admit that awaits its answer
    grants: list[_Grant] = field(default_factory=list)  # that are yet to be applied


class QuotaEnforcer:
    def __init__(self, group: Group, proposals: Proposals, tasks: Tasks) -> None:
        self._group = group
        self._host = group.host
        self._proposals = proposals
        self._tasks = tasks
        self._router = Router(group.host.topology, group.host.calls)
        self._asks = 0
        self._tenants: WeakValueDictionary[str, _Tenant] = WeakValueDictionary()
        self._ledgers: dict[str, QuotaLedger] = {}  # of the tenants whose home this is

    async def submit(self, command: Submit, ordered_ids: set[str]) -> Answers:
        refused_keys = RefusedKeys(ordered_ids)

        def keep_order(tasks: list[Submission], refusals: dict[int, Refusal]) -> None:
            """Refuses the tasks that fit, if an earlier one of their key does not."""
            over_quota = RefusedKeys(ordered_ids)
            for position, task in enumerate(tasks):
                if refusal := refusals.get(position) or over_quota.refusal_for(task.id):
                    over_quota.note(task.id, refusals.setdefault(position, refusal))

        def admit_part(part: slice, worth: int) -> Awaitable[Answers]:
            return refused_keys.send(command.tasks[part], partial(admit_tasks, worth))

        def admit_tasks(worth: int, part: list[Submission]) -> Awaitable[Answers]:
            return self.admit(
                command.tenant,
                part,
                lambda tasks: of_submit(self._group.store, structs.replace(command, tasks=tasks)),
                lambda tasks: self._proposals.commit(
                    structs.replace(command, tasks=tasks), tasks=worth
                ),
                keep_order if ordered_ids else None,
            )

        ids = [task.id for task in command.tasks]
        return await sizing.commit_in_parts(
            self._group, command.tenant, ids, admit_part, reads_payloads=True
        )

    async def admit(
        self,
        tenant: str,
        items: list[Item],
        costs_of: Callable[[list[Item]], list[QuotaCost | None]],
        commit: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        refuse_more: Callable[[list[Item], dict[int, Refusal]], None] | None = None,
    ) -> Sequence[Result | Refusal]:
        """Commit the items that fit. Answers for each of them, in order."""
        cache = self._host.settings
        if not cache.is_loaded:
            await cache.loaded(asyncio.get_running_loop().time() + LOADING_S)
            self._proposals.require_current()
        quotas = own.quotas if (own := cache.of(settings.TENANTS).get((tenant,))) else _NO_QUOTAS
        if quotas == _NO_QUOTAS or not any(costs := costs_of(items)):
            return await commit(items)
        state = self._tenants.setdefault(tenant, _Tenant())
        refusals, grant = await self._ask(tenant, state, quotas, costs)
        if refusals and refuse_more:
            refuse_more(items, refusals)
        answers: dict[int, Result | Refusal] = {**refusals}

        async def commit_positions(positions: list[int]) -> None:
            answers.update(zip(positions, await commit([items[p] for p in positions]), strict=True))

        try:
            if admitted := [position for position in range(len(items)) if position not in refusals]:
                await commit_positions(admitted)
            else:
                await self._proposals.commit(Mark())
        except asyncio.CancelledError:
            self._tasks.spawn(self._release_later(state, grant))
            raise
        except RaftschedError:
            state.grants.remove(grant)
            raise
        state.grants.remove(grant)
        # Every earlier proposal has now been applied, which may show that a refused item repeats a
        # stored one. A repeat costs nothing, so it is committed after all.
        again = zip(refusals, costs_of([items[position] for position in refusals]), strict=True)
        if repeats := [position for position, cost in again if cost is None]:
            try:
                await commit_positions(repeats)
            except Unavailable as error:
                raise OutcomeUnknown(error.message) from error
        return [answers[position] for position in range(len(items))]

    async def serve(self, request: Admit | GetQuotaAccount) -> object:
        if isinstance(request, Admit):
            return await self._ledger(request.tenant).admit(request)
        await self._proposals.confirm()
        state = self._tenants.get(request.tenant) or _Tenant()
        answered = state.asking - 1 if state.asking else self._asks
        account = self._account(request.tenant, state, answered)
        if request.with_lanes:
            account.lanes.update(usage.read_lanes(self._group.store, request.tenant))
            account.lanes.update(*(grant.lanes for grant in state.grants))
        return account

    async def _ask(
        self, tenant: str, state: _Tenant, quotas: settings.Quotas, costs: list[QuotaCost | None]
    ) -> tuple[dict[int, Refusal], _Grant]:
        asked = {position: cost for position, cost in enumerate(costs) if cost is not None}
        async with state.one_ask_at_a_time:
            self._proposals.require_current()
            state.asking = self._asks = self._asks + 1
            account = self._account(tenant, state, state.asking)
            request = Admit(tenant, quotas, self._group.id, account, list(asked.values()))
            try:
                home = self._router.partition_of(tenant, "")
                verdicts = await self._router.try_leader(home, request)
            except Unavailable as error:  # Even if it was admitted, nothing was stored.
                raise Unavailable(error.message, "NO_LEADER") from None
            finally:
                state.asking = 0
            refusals = {p: each for p, each in zip(asked, verdicts, strict=True) if each}
            granted = [cost for position, cost in asked.items() if position not in refusals]
            grant = _Grant(total(granted), {cost.lane for cost in granted if cost.lane})
            state.grants.append(grant)
        return refusals, grant

    async def _release_later(self, state: _Tenant, grant: _Grant) -> None:
        """Releases a grant once its command is applied, as it is even if the caller gave up."""
        await self._proposals.commit(Mark())
        state.grants.remove(grant)

    def _account(self, tenant: str, state: _Tenant, number: int) -> QuotaAccount:
        holdings = usage.read_holdings(self._group.store, tenant)
        for grant in state.grants:
            holdings = add_counters(holdings, grant.holdings)
        partitions = len(self._host.topology.map.partitions)
        return QuotaAccount((self._proposals.term, number), holdings, partitions=partitions)

    def _ledger(self, tenant: str) -> QuotaLedger:
        if tenant not in self._ledgers:
            if len(self._ledgers) >= 2 * limits.MAX_CLUSTER_SETTINGS:
                current = self._host.settings.of(settings.TENANTS)
                self._ledgers = {t: each for t, each in self._ledgers.items() if (t,) in current}
            self._ledgers[tenant] = QuotaLedger(self._host.env.clock, partial(self._survey, tenant))
        return self._ledgers[tenant]

    async def _survey(self, tenant: str, with_lanes: bool) -> dict[int, QuotaAccount | None]:
        async def account_of(partition: int) -> QuotaAccount | None:
            try:
                async with asyncio.timeout(SURVEY_S):
                    return await self._router.try_leader(
                        partition, GetQuotaAccount(tenant, with_lanes)
                    )
            except (Unavailable, TimeoutError):
                return None

        partitions = self._host.topology.map.partitions
        accounts = await asyncio.gather(*map(account_of, partitions))
        return dict(zip(partitions, accounts, strict=True))
