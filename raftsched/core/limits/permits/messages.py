"""What a partition and a tenant's home say to each other, and what the home logs."""

from msgspec import Struct

from raftsched.core.catalog.records import NO_VERSION, Version
from raftsched.core.limits.token_bucket import TokenBucket
from raftsched.core.machine.requests import PartitionCommand, Request

# Within a tenant, a queue and a task type. Its tasks are under the same limits.
Flow = tuple[str, str]
# What a limit is on: a flow with one name left empty, or with both for the whole tenant.
Scope = tuple[str, str]
Counts = dict[Scope, int]


def scopes_of(flow: Flow) -> tuple[Scope, Scope, Scope]:
    return ("", ""), (flow[0], ""), ("", flow[1])


class Loan(Struct, array_like=True, frozen=True):
    number: int
    flow: Flow
    permits: int
    settings_version: Version  # of the limits that it was made under


class Want(Struct, array_like=True):
    """Workers have asked for tasks that the partition has no permits for."""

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


class ReportUse(Request[list[Loan] | None], tag="permits.report"):
    """Answers with the loans after `last_loan`, or None if the account must be opened again.

    All but `returned` is absolute, so any report makes up for all that were lost.
    """

    tenant: str
    partition: int
    epoch: int
    number: int
    settings_version: Version
    last_loan: int
    running: Counts
    unspent: Counts
    returned: Counts  # unspent since the last report; a loss only wastes their tokens
    wants: list[Want]


class Lent(Request[None], tag="permits.lent"):
    """Brings a partition the loans that it has yet to report. With none, it asks for a report."""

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
    accounts: dict[int, PermitAccount] = {}  # by partition
    last_loan: int = 0
    # For each `max_running`, a version of the settings that had it. A partition's running tasks
    # are known only from a report under that version or a later one.
    counted_from: dict[Scope, Version] = {}
    buckets: dict[Scope, TokenBucket] = {}
    # The buckets go by a clock of their own, which no wall clock can make leap.
    clock_us: int = 0
    wall_us: int | None = None  # at that moment, if it was sure


class PutLedger(PartitionCommand[None], tag="permits.ledger"):
    tenant: str
    ledger: PermitLedger


PermitRequest = OpenAccount | ReportUse | Lent
