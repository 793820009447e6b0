"""The requests that partitions' leaders send each other to enforce a tenant's quotas."""

from msgspec import Struct

from raftsched.core.catalog.settings import Quotas
from raftsched.core.limits.quota_costs import QuotaCost
from raftsched.core.machine.requests import Refusal, Request
from raftsched.core.tasks.counters import Holdings


class QuotaAccount(Struct, array_like=True):
    """What a tenant holds in one partition, with what was admitted and is yet to be applied."""

    # The leader's term, and the number of the last Admit whose outcome this includes.
    stamp: tuple[int, int]
    holdings: Holdings
    lanes: set[bytes] = set()
    partitions: int = 0  # that its leader knows of, so that the home misses no half of a split


class GetQuotaAccount(Request[QuotaAccount], tag="account"):
    tenant: str
    with_lanes: bool


class Admit(Request[list[Refusal | None]], tag="admit"):
    """Asks the tenant's home partition to record those of these costs that fit its quotas."""

    tenant: str
    quotas: Quotas
    partition: int
    account: QuotaAccount  # without lanes, and stamped with this request's own number
    costs: list[QuotaCost]
