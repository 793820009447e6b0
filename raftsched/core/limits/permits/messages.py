"""The messages by which partitions borrow permits from a tenant's home, and the home's ledger."""

from msgspec import Struct

from raftsched.core.catalog.records import NO_VERSION, Version
from raftsched.core.limits.token_bucket import TokenBucket
from raftsched.core.machine.requests import PartitionCommand, Request

# A queue and a task type of one tenant. All the tasks of a flow are under the same limits.
Flow = tuple[str, str]
# What a limit is on: a flow with one name left empty, or with both for the whole tenant.
Scope = tuple[str, str]
Counts = dict[Scope, int]


def scopes_of(flow: Flow) -> tuple[Scope, Scope, Scope]:
    return ("", ""), (flow[0], ""), ("", flow[1])


class Loan(Struct, array_like=True, frozen=True):
    """Permits for one flow that the home has lent to a partition."""

    number: int
    flow: Flow
    permits: int
    settings_version: Version  # of the limits that it was made under


class Want(Struct, array_like=True):
    """A partition's request for permits, made when workers ask for tasks that it cannot start."""

    flow: Flow
    priority: int
    due_ms: int
    permits: int


class AccountOpened(Struct, array_like=True):
    epoch: int
    last_loan: int


class OpenAccount(Request[AccountOpened], tag="permits.open"):
    """Begins an epoch, so that reports from the partition's earlier leaders are refused."""

    tenant: str
    partition: int
    # How many the caller knows of. After a split it reports only its own half of what was running,
    # so the home must expect a report from the other.
    partitions: int = 0


class ReportUse(Request[list[Loan] | None], tag="permits.report"):
    """A partition's report of its running tasks, unspent permits and wants.

    It answers with the loans after `last_loan`, or None if the account must be opened again. Every
    count but `returned` is a total, so one report makes up for any that were lost.
    """

    tenant: str
    partition: int
    epoch: int
    number: int
    settings_version: Version
    last_loan: int
    running: Counts
    unspent: Counts
    returned: Counts  # given back since the last report; losing this only wastes rate tokens
    wants: list[Want]


class Lent(Request[None], tag="permits.lent"):
    """Sends a partition the loans that it has not acknowledged. With none, it asks for a report."""

    tenant: str
    epoch: int
    loans: list[Loan]


class PermitAccount(Struct, array_like=True):
    """A partition's last report, and the loans that it had not seen by then."""

    epoch: int = 0
    number: int = 0
    settings_version: Version = NO_VERSION
    running: Counts = {}
    unspent: Counts = {}
    loans: list[Loan] = []


class PermitLedger(Struct, array_like=True):
    """The home's record of who holds a tenant's permits, and of its rate limits' buckets."""

    accounts: dict[int, PermitAccount] = {}  # by partition
    last_loan: int = 0
    # For each `max_running`, a version of the settings that had it. A partition's running tasks
    # are known only from a report under that version or a later one.
    counted_from: dict[Scope, Version] = {}
    buckets: dict[Scope, TokenBucket] = {}
    # The buckets have their own clock, so that a jump of the wall clock cannot refill them.
    clock_us: int = 0
    wall_us: int | None = None  # the wall time at `clock_us`, if it could be trusted


class PutLedger(PartitionCommand[None], tag="permits.ledger"):
    tenant: str
    ledger: PermitLedger


PermitRequest = OpenAccount | ReportUse | Lent
