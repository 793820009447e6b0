"""The arithmetic of a tenant's permit ledger: applying reports, and deciding who is lent what."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from raftsched.core.catalog.records import Version
from raftsched.core.catalog.settings import Limits, Rate
from raftsched.core.limits.fairness import Rotation, WorkClass
from raftsched.core.limits.keyed.records import UNLIMITED
from raftsched.core.limits.permits.messages import (
    AccountOpened,
    Flow,
    Loan,
    PermitAccount,
    PermitLedger,
    ReportUse,
    Scope,
    Want,
    scopes_of,
)
from raftsched.core.limits.token_bucket import TokenBucket


class PermitAccounting:
    """Updates one tenant's ledger in memory. Set `ledger.clock_us` before each call."""

    def __init__(
        self,
        tenant: str,
        ledger: PermitLedger,
        partitions: Iterable[int],
        limits_on: Callable[[Scope], Limits],
    ) -> None:
        self.ledger = ledger
        self._tenant = tenant
        self._limits_on = limits_on
        for partition in partitions:
            ledger.accounts.setdefault(partition, PermitAccount())

    def open(self, partition: int, epoch: int) -> AccountOpened:
        """Begin a new leader's epoch. The partition's permits still count until it reports."""
        account = self.ledger.accounts[partition]
        account.epoch, account.number = epoch, 0
        return AccountOpened(epoch, self.ledger.last_loan)

    def accepts(self, report: ReportUse) -> bool:
        # A ledger that was restored from a backup may be behind the partition.
        epoch = self.ledger.accounts[report.partition].epoch
        return report.epoch == epoch and report.last_loan <= self.ledger.last_loan

    def enter(self, report: ReportUse) -> list[Want] | None:
        """Apply a report, and return the wants that loans in flight do not cover.

        Returns None if a later report has already been applied.
        """
        account = self.ledger.accounts[report.partition]
        if report.number <= account.number:
            return None
        before = _outstanding([account])
        account.number, account.settings_version = report.number, report.settings_version
        account.running, account.unspent = report.running, report.unspent
        account.loans = [loan for loan in account.loans if loan.number > report.last_loan]
        # Whatever is not accounted for may have started.
        for scope, spent in (before - _outstanding([account]) - Counter(report.returned)).items():
            if rate := self._limits_on(scope).rate:
                self._bucket(scope, rate).missing += spent
        coming: Counter[Flow] = Counter()
        for loan in account.loans:
            coming[loan.flow] += loan.permits
        return [
            Want(w.flow, w.priority, w.due_ms, w.permits - coming[w.flow]) for w in report.wants
        ]

    def watch(self, scopes: Iterable[Scope], settings_version: Version) -> None:
        """Start counting the running tasks under these limits, and forget limits that are gone."""
        ledger, limits_on = self.ledger, self._limits_on
        counted = dict.fromkeys(scopes, settings_version) | ledger.counted_from
        ledger.counted_from = {s: since for s, since in counted.items() if limits_on(s).max_running}
        ledger.buckets = {s: bucket for s, bucket in ledger.buckets.items() if limits_on(s).rate}

    def uncounted(self) -> list[int]:
        """The partitions that may be running tasks under a limit that they did not know of."""
        newest = max(self.ledger.counted_from.values(), default=None)
        accounts = self.ledger.accounts.items() if newest else ()
        return [p for p, account in accounts if newest and account.settings_version < newest]

    def lend(
        self, wants: Mapping[int, list[Want]], rotation: Rotation, settings_version: Version
    ) -> list[int]:
        """Lend free permits in fair order, reducing `wants`.

        Returns the partitions that got any.
        """
        lines: defaultdict[WorkClass, list[tuple[int, Want]]] = defaultdict(list)
        waiting = [(p, want) for p, own in wants.items() for want in own if want.permits > 0]
        for partition, want in sorted(waiting, key=lambda each: -each[1].due_ms):
            work_class = WorkClass(self._tenant, want.flow[0], want.priority, want.flow[1])
            lines[work_class].append((partition, want))
        scopes = dict.fromkeys(scope for _, want in waiting for scope in scopes_of(want.flow))
        self.watch(scopes, settings_version)
        free = self._free(scopes)
        lent: Counter[tuple[int, Flow]] = Counter()

        def give(work_class: WorkClass) -> int:
            if not (line := lines[work_class]):
                return 0
            partition, want = line[-1]
            room = min(free[scope] for scope in scopes_of(want.flow))
            if room <= 0:
                return 0
            count = min(want.permits, room // (4 * len(lines)) + 1)
            for scope in scopes_of(want.flow):
                free[scope] -= count
            lent[partition, want.flow] += count
            want.permits -= count
            if not want.permits:
                line.pop()
            return count

        rotation.deal(list(lines), give)
        for (partition, flow), permits in lent.items():
            self.ledger.last_loan += 1
            loan = Loan(self.ledger.last_loan, flow, permits, settings_version)
            self.ledger.accounts[partition].loans.append(loan)
        return list(dict.fromkeys(partition for partition, _ in lent))

    def next_token_us(self, wants: Mapping[int, list[Want]]) -> int | None:
        """When a rate limit next frees a wanted permit. None if only a report can free one."""
        outstanding, times = _outstanding(self.ledger.accounts.values()), []
        flows = {want.flow for own in wants.values() for want in own if want.permits > 0}
        for scope in {scope for flow in flows for scope in scopes_of(flow)}:
            if (rate := self._limits_on(scope).rate) and scope in self.ledger.buckets:
                bucket, needed = self.ledger.buckets[scope], outstanding[scope] + 1
                if bucket.tokens(rate) < needed <= rate.burst:
                    times.append(bucket.time_of(rate, needed))
        return min(times, default=None)

    def _free(self, scopes: Iterable[Scope]) -> dict[Scope, int]:
        accounts = self.ledger.accounts.values()
        outstanding, free = _outstanding(accounts), dict.fromkeys(scopes, UNLIMITED)
        known = min(account.settings_version for account in accounts)
        for scope in free:
            limits = self._limits_on(scope)
            if limits.max_running:
                running = sum(account.running.get(scope, 0) for account in accounts)
                is_counted = known >= self.ledger.counted_from[scope]
                free[scope] = limits.max_running - running if is_counted else 0
            if limits.rate:
                tokens = self._bucket(scope, limits.rate).tokens(limits.rate)
                free[scope] = min(free[scope], tokens)
            free[scope] -= outstanding[scope]
        return free

    def _bucket(self, scope: Scope, rate: Rate) -> TokenBucket:
        bucket = self.ledger.buckets.setdefault(scope, TokenBucket())
        bucket.refill(rate, self.ledger.clock_us)
        return bucket


def _outstanding(accounts: Iterable[PermitAccount]) -> Counter[Scope]:
    """Permits that were lent, and are not known to have been spent or returned."""
    permits: Counter[Scope] = Counter()
    for account in accounts:
        permits.update(account.unspent)
        for loan in account.loans:
            for scope in scopes_of(loan.flow):
                permits[scope] += loan.permits
    return permits
