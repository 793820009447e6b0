"""The settings of tenants, queues and task types. A record exists only while something is set."""

from msgspec import Struct

from raftsched.core.catalog.records import RecordKind
from raftsched.limits import SECOND_US


class Rate(Struct, frozen=True):
    """A token bucket that holds `burst` and gains `count` in each period."""

    count: int
    period_us: int
    burst: int

    @property
    def per_s(self) -> float:
        return self.count * SECOND_US / self.period_us


class Limits(Struct, frozen=True, omit_defaults=True):
    """How many tasks may run at once, and how fast they may start, in the whole cluster."""

    max_running: int = 0  # Zero is no limit.
    rate: Rate | None = None

    def __bool__(self) -> bool:
        return bool(self.max_running or self.rate)


class Defaults(Struct, frozen=True, omit_defaults=True):
    """A queue's values for options that a task leaves unset. All but `jitter_us` are in `Spec`."""

    max_attempts: int | None = None
    doubling_backoff: bool | None = None
    retry_delay_us: int | None = None
    max_retry_delay_us: int | None = None
    retry_jitter: float | None = None
    timeout_us: int | None = None
    retention_us: int | None = None
    jitter_us: int | None = None


class Quotas(Struct, frozen=True, omit_defaults=True):
    """Bounds on what a tenant may submit and store. Zero means no quota."""

    submit_rate: Rate | None = None
    max_pending: int = 0
    max_stored_bytes: int = 0
    max_schedules: int = 0
    max_lanes: int = 0


class TenantSettings(Struct, frozen=True, omit_defaults=True):
    limits: Limits = Limits()
    weight: int = 1
    quotas: Quotas = Quotas()
    source: str = ""  # who wrote it, so that `apply --prune` deletes only its own


class QueueSettings(Struct, frozen=True, omit_defaults=True):
    limits: Limits = Limits()
    key_limits: Limits = Limits()  # for each task key
    paused: bool = False
    weight: int = 1
    defaults: Defaults = Defaults()
    source: str = ""
    lateness_budget_us: int | None = None
    failure_budget: float | None = None
    # Since format 2.
    ordered: bool = False
    passes_dead_letters: bool = False  # In an ordered queue, a dead letter does not hold its key.


class TypeSettings(Struct, frozen=True, omit_defaults=True):
    """A task type's settings, which span all of a tenant's queues."""

    limits: Limits = Limits()
    weight: int = 1
    source: str = ""


TENANTS = RecordKind("tenant", TenantSettings)  # by (tenant,)
QUEUES = RecordKind("queue", QueueSettings)  # by (tenant, queue)
TYPES = RecordKind("type", TypeSettings)  # by (tenant, type)
