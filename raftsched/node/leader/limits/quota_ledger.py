"""Decides which writes fit in one tenant's quotas, on the leader of its home partition.

The ledger is in memory, with an account for each partition. It records every admission before the
partition stores it, so an account never misses a submission. An account does still count tasks that
have finished since the last survey of the partitions, so a refusal waits for a new survey.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import reduce

from raftsched.core.catalog.settings import Quotas, Rate
from raftsched.core.limits.quota_costs import QuotaCost
from raftsched.core.limits.token_bucket import TokenBucket
from raftsched.core.machine.requests import Refusal
from raftsched.core.tasks.counters import Holdings, add_counters
from raftsched.errors import QuotaExceeded, Unavailable
from raftsched.limits import SECOND_US
from raftsched.node.leader.limits.quota_messages import Admit, QuotaAccount
from raftsched.timing.clock import Clock

# A survey is trusted only this long, because schedules' runs, results and retries add to a tenant's
# holdings without being admitted here.
SURVEY_US = SECOND_US
# Nobody knows when pending tasks will finish, so this only paces the caller's retries.
PENDING_RETRY_US = SECOND_US

# Reads every partition's account. The argument says whether to include its lanes.
Survey = Callable[[bool], Awaitable[dict[int, QuotaAccount | None]]]


class QuotaLedger:
    def __init__(self, clock: Clock, survey: Survey) -> None:
        self._clock = clock
        self._ask_partitions = survey
        self._accounts: dict[int, QuotaAccount] = {}
        self._partitions = 0  # the most that any account has told of
        self._surveying = asyncio.Lock()
        self._surveys = 0  # that have begun
        self._surveyed: tuple[int, int, Quotas] | None = None  # the last one's number and time
        self._bucket = TokenBucket()  # for the submit rate
        self._rate: Rate | None = None  # at the bucket's last refill

    async def admit(self, request: Admit) -> list[Refusal | None]:
        quotas, surveys_before = request.quotas, self._surveys
        self._expect(request.account.partitions)
        if quotas != Quotas(quotas.submit_rate) and not (
            self._is_fresh(quotas) and {*self._judge(request)} <= {"", "submit_rate"}
        ):
            await self._survey(quotas, surveys_before)
        verdicts = self._judge(request)
        self._record(
            request, [n for n, over in zip(request.costs, verdicts, strict=True) if not over]
        )
        refusals = {
            over: self._refusal(request, over, verdicts.count(over)) for over in {*verdicts} if over
        }
        return [refusals.get(over) for over in verdicts]

    def _expect(self, partitions: int) -> None:
        """Forgets the accounts after a split, which has divided what one of them counted."""
        if partitions > self._partitions:
            self._partitions, self._accounts, self._surveyed = partitions, {}, None

    def _is_fresh(self, quotas: Quotas) -> bool:
        if self._surveyed is None:
            return False
        _, began_us, surveyed_for = self._surveyed
        return quotas == surveyed_for and self._clock.monotonic_us() - began_us < SURVEY_US

    async def _survey(self, quotas: Quotas, after: int) -> None:
        """Reads every partition's account again. Requests that wait together share one survey."""
        async with self._surveying:
            if self._surveyed and self._surveyed[0] > after and self._is_fresh(quotas):
                return
            self._surveys += 1
            began_us = self._clock.monotonic_us()
            accounts = await self._ask_partitions(quotas.max_lanes > 0)
            self._expect(max([len(accounts), *(a.partitions for a in accounts.values() if a)]))
            if len(accounts) < self._partitions:
                raise Unavailable("quotas cannot be checked in the midst of a split", "NO_LEADER")
            for partition, account in accounts.items():
                known = self._accounts.get(partition)
                if account is not None and (known is None or account.stamp >= known.stamp):
                    self._accounts[partition] = account
                elif known is None:
                    raise Unavailable(
                        f"quotas cannot be checked until partition {partition} answers", "NO_LEADER"
                    )
            self._surveyed = self._surveys, began_us, quotas

    def _judge(self, request: Admit) -> list[str]:
        """For each cost in turn, the name of a quota that it would exceed, or "" if it fits."""
        quotas, verdicts = request.quotas, []
        others = (a.holdings for p, a in self._accounts.items() if p != request.partition)
        held = reduce(add_counters, others, add_counters(request.account.holdings, Holdings()))
        tokens = self._refill(quotas.submit_rate)
        lanes: set[bytes] = set()
        if quotas.max_lanes and any(cost.lane for cost in request.costs):
            lanes = lanes.union(*(account.lanes for account in self._accounts.values()))
        for cost in request.costs:
            is_new_lane = bool(cost.lane) and cost.lane not in lanes
            if cost.pending and 0 < quotas.max_pending < held.pending + cost.pending:
                verdicts.append("max_pending")
            elif cost.stored_bytes and (
                0 < quotas.max_stored_bytes < held.stored_bytes + cost.stored_bytes
            ):
                verdicts.append("max_stored_bytes")
            elif cost.schedules and 0 < quotas.max_schedules < held.schedules + cost.schedules:
                verdicts.append("max_schedules")
            elif is_new_lane and 0 < quotas.max_lanes <= len(lanes):
                verdicts.append("max_lanes")
            elif cost.submissions > tokens:
                verdicts.append("submit_rate")
            else:
                verdicts.append("")
                _add(held, cost)
                tokens -= cost.submissions
                if is_new_lane:
                    lanes.add(cost.lane)
        return verdicts

    def _record(self, request: Admit, costs: list[QuotaCost]) -> None:
        account, known = request.account, self._accounts.get(request.partition)
        if known is not None and known.stamp > account.stamp:
            raise Unavailable("a later request has overtaken this one", "NO_LEADER")
        lanes = known.lanes if known else set()
        if request.quotas.max_lanes:
            lanes.update(cost.lane for cost in costs if cost.lane)
        holdings = add_counters(account.holdings, total(costs))
        self._accounts[request.partition] = QuotaAccount(account.stamp, holdings, lanes)
        self._bucket.missing += sum(cost.submissions for cost in costs)

    def _refill(self, rate: Rate | None) -> float:
        """Returns how many submissions the rate allows now."""
        previous, self._rate = self._rate, rate
        if rate is None:
            return math.inf
        if previous is None:
            self._bucket = TokenBucket()
        else:  # A larger burst gives the tenant room for more tokens, but not the tokens.
            self._bucket.missing += rate.burst - previous.burst
        self._bucket.refill(rate, self._clock.monotonic_us())
        return self._bucket.tokens(rate)

    def _refusal(self, request: Admit, quota: str, count: int) -> Refusal:
        size, wait_us = getattr(request.quotas, quota), 0
        if isinstance(rate := size, Rate):
            size = f"{rate.per_s:g} a second, in bursts of {rate.burst}"
            # The wait lasts until all the refused submissions fit, as far as one burst allows.
            wait_us = self._bucket.time_of(rate, min(count, rate.burst)) - self._bucket.at_us + 1
        elif quota in ("max_pending", "max_lanes"):
            wait_us = PENDING_RETRY_US
        message = f"tenant {request.tenant!r} would pass its quota {quota} of {size}"
        reason = QuotaExceeded.REASON_PREFIX + quota.upper()
        return Refusal.of(QuotaExceeded(message, reason, wait_us))


def total(costs: list[QuotaCost]) -> Holdings:
    holdings = Holdings()
    for cost in costs:
        _add(holdings, cost)
    return holdings


def _add(holdings: Holdings, cost: QuotaCost) -> None:
    holdings.pending += cost.pending
    holdings.stored_bytes += cost.stored_bytes
    holdings.schedules += cost.schedules
