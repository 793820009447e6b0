"""Lends a tenant's permits to the partitions, from the leader of the tenant's home partition.

Each loan is committed before the borrower hears of it, so a new leader never lends the same permits
twice. The arithmetic is in core/limits/permits/accounting.py.
"""

import asyncio
from contextlib import suppress
from functools import partial

from raftsched.concurrency import Tasks, Wakeup, reject, resolve
from raftsched.core.limits.fairness import Rotation
from raftsched.core.limits.permits.accounting import PermitAccounting
from raftsched.core.limits.permits.messages import (
    AccountOpened,
    Lent,
    Loan,
    OpenAccount,
    PermitAccount,
    PutLedger,
    ReportUse,
    Scope,
    Want,
)
from raftsched.core.limits.permits.records import read_ledger
from raftsched.errors import Unavailable
from raftsched.limits import SECOND_US
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.leader.time import LeaderTime
from raftsched.node.network.router import Router
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.timing.cluster_time import AGREEMENT_US

# A partition that has not reported for this long is lent nothing, and asked what it holds.
SILENCE_US = 3 * SECOND_US // 2
ASK_EVERY_US = SECOND_US // 4
# Spent rate tokens are committed within this time. A new leader counts uncommitted ones as spent
# only when the borrower next reports.
LOG_WITHIN_US = SECOND_US
CALL_S = 1


class PermitLender:
    def __init__(
        self, tenant: str, group: Group, proposals: Proposals, time: LeaderTime, tasks: Tasks
    ) -> None:
        self._tenant = tenant
        self._host = host = group.host
        self._proposals = proposals
        self._time = time
        self._tasks = tasks
        self._router = Router(host.topology, host.calls)
        policy, ledger = DispatchPolicy(host.settings), read_ledger(group.store, tenant)
        # An earlier leader may have heard of a split before this node has.
        partitions = range(1, max([len(host.topology.map.partitions), *ledger.accounts]) + 1)
        self._accounting = PermitAccounting(
            tenant, ledger, partitions, partial(policy.limits_on, tenant)
        )
        self._rotation = Rotation(policy.weight_of)
        if (now_us := time.trusted_us()) is not None and ledger.wall_us is not None:
            ledger.clock_us += max(now_us - ledger.wall_us - AGREEMENT_US, 0)
        self._base_us = ledger.clock_us - host.env.clock.monotonic_us()
        self._wants: dict[int, list[Want]] = {}  # by partition, like the next two
        # The committed ledger may show permits that have since come back. So every partition
        # starts as silent, and those that seem to hold some are asked in the first round.
        self._heard_us = dict.fromkeys(partitions, ledger.clock_us - SILENCE_US - 1)
        self._asked_us = dict.fromkeys(partitions, ledger.clock_us - ASK_EVERY_US)
        self._log_by_us: int | None = None
        self._callers: list[tuple[int, asyncio.Future[int]]] = []  # each with its partition
        self._answering: list[tuple[int, asyncio.Future[int]]] = []
        self._has_changes = False
        self._wakeup = Wakeup()
        tasks.spawn(self._run())

    async def open(self, request: OpenAccount) -> AccountOpened:
        if request.partitions > len(self._host.topology.map.partitions):
            raise Unavailable("this node has yet to hear of a split")
        self._add_new_partitions()
        self._wants.pop(request.partition, None)
        opened = self._accounting.open(request.partition, self._host.env.random.getrandbits(62) + 1)
        self._log_by_us = self._tick()
        await self._next_round(request.partition)
        return opened

    async def report(self, report: ReportUse) -> list[Loan] | None:
        self._add_new_partitions()
        if not self._accounting.accepts(report):
            return None
        self._heard_us[report.partition] = now_us = self._tick()
        account = self._accounting.ledger.accounts[report.partition]
        had_permits = bool(account.unspent or account.loans)
        if (wants := self._accounting.enter(report)) is not None:
            self._wants[report.partition] = wants
            if had_permits and self._log_by_us is None:
                self._log_by_us = now_us + LOG_WITHIN_US
        last_logged = await self._next_round(report.partition)
        return [loan for loan in account.loans if loan.number <= last_logged]

    def limits_changed(self, scope: Scope) -> None:
        self._accounting.watch([scope], self._host.settings.version)
        self._log_by_us = self._tick()
        self._wake()

    def close(self) -> None:
        for _, answered in (*self._answering, *self._callers):
            reject(answered, Unavailable("the leader changed", "NO_LEADER"))

    def _add_new_partitions(self) -> None:
        """A split's child has running tasks. Until it reports them, its account blocks loans."""
        for partition in self._host.topology.map.partitions[len(self._heard_us) :]:
            self._accounting.ledger.accounts.setdefault(partition, PermitAccount())
            self._heard_us[partition] = now_us = self._tick()
            self._asked_us[partition] = now_us - ASK_EVERY_US

    async def _next_round(self, partition: int) -> int:
        """Waits for a round of lending, and returns the number of the last committed loan."""
        answered: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._callers.append((partition, answered))
        self._wake()
        return await answered

    def _wake(self) -> None:
        self._has_changes = True
        self._wakeup.notify()

    async def _run(self) -> None:
        """Makes loans in rounds. Nothing else lends, so between rounds every loan is committed."""
        accounting, ledger = self._accounting, self._accounting.ledger
        while True:
            if not self._has_changes:
                await self._wakeup.wait(self._sleep_s())
            self._has_changes, now_us = False, self._tick()
            self._answering, self._callers = self._callers, []
            silent = [p for p, heard_us in self._heard_us.items() if now_us - heard_us > SILENCE_US]
            for partition in silent:
                self._wants.pop(partition, None)
            lent_to = accounting.lend(self._wants, self._rotation, self._host.settings.version)
            if lent_to or (self._log_by_us is not None and self._log_by_us <= now_us):
                self._log_by_us, ledger.wall_us = None, self._time.trusted_us()
                await self._proposals.commit(PutLedger(self._tenant, ledger))
            answered = {partition for partition, _ in self._answering}
            for _, caller in self._answering:
                resolve(caller, ledger.last_loan)
            for partition in (*lent_to, *self._to_ask(silent, now_us)):
                if partition not in answered:
                    account = ledger.accounts[partition]
                    loans = account.loans[:] if partition in lent_to else []
                    self._tasks.spawn(
                        self._tell(partition, Lent(self._tenant, account.epoch, loans))
                    )

    def _to_ask(self, silent: list[int], now_us: int) -> list[int]:
        accounts = self._accounting.ledger.accounts
        holders = [
            p for p in silent if accounts[p].running or accounts[p].unspent or accounts[p].loans
        ]
        unsure = dict.fromkeys(holders + self._accounting.uncounted())
        due = [p for p in unsure if now_us - self._asked_us[p] >= ASK_EVERY_US]
        self._asked_us.update(dict.fromkeys(due, now_us))
        return due

    async def _tell(self, partition: int, lent: Lent) -> None:
        """Sends loans to a partition. If this is lost, the answer to its next report has them."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(CALL_S):
                await self._router.try_leader(partition, lent)

    def _sleep_s(self) -> float | None:
        times = [self._accounting.next_token_us(self._wants), self._log_by_us]
        if (wake_us := min((each for each in times if each is not None), default=None)) is None:
            return None
        # The loop's timers count whole milliseconds.
        return max(wake_us - self._tick(), 1000) / SECOND_US

    def _tick(self) -> int:
        self._accounting.ledger.clock_us = now_us = (
            self._base_us + self._host.env.clock.monotonic_us()
        )
        return now_us
