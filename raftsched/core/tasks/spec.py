"""`Spec`, the stored form of a task's tenant, type and options, and the lane that it implies.

The tasks of a batch usually share one spec, so it is encoded apart from the rest of a task's
record and decoded through a cache. The options are listed in `raftsched/task_options.py`.
"""

from enum import IntEnum
from functools import cached_property, lru_cache
from typing import NamedTuple

from msgspec import Struct, msgpack, structs

from raftsched import limits
from raftsched.storage import keys


class Priority(IntEnum):
    CRITICAL = 1
    HIGH = 2
    NORMAL = 3
    LOW = 4


class Handling(IntEnum):
    """What a worker must have free to be given a lane's tasks."""

    PREFETCH = 1  # Room in its buffer is enough.
    FREE_SLOT = 2  # A slot, since a lost lease would end a task that never started.
    ALONE = 3  # A slot, and no other such task, since one more lost lease makes it a dead letter.


class ModeKind(IntEnum):
    """The kinds of special task. The first three are parents, which no worker runs."""

    SHARDED = 1
    BROADCAST = 2
    RUN = 3
    COPY = 4  # One worker's copy of a broadcast.


class StepFailure(IntEnum):
    """What it means for a run if this step or shard fails. The numbers are those of the API."""

    FATAL = 1
    HANDLED = 2
    ALLOWED = 3


class Mode(Struct, array_like=True, omit_defaults=True, frozen=True):
    """Marks a task as a parent or as a copy of a broadcast; see `core/workflows`."""

    kind: ModeKind
    shards: int = 0
    session: str = ""  # The worker that a copy is for, as `keys.addressee` spells it.


class ChosenOptions(Struct, array_like=True, omit_defaults=True, frozen=True):
    """The options that a submission chose itself, which a repeat of it must match."""

    fields: tuple[str, ...] = ()  # Names of fields of Spec, which therefore cannot be renamed.
    labels: tuple[str, ...] = ()


class Lane(NamedTuple):
    """A list of ready tasks. A worker that can take one of them can take any of them.

    So a task that must wait never blocks one behind it that could run.
    """

    tenant: str
    queue: str
    type: str
    key: str  # Empty for the lane that all keys share, which keeps due order across keys.
    priority: int
    handling: int

    @staticmethod
    def of(index: bytes) -> "Lane":
        return Lane(*keys.parts_of_lane(index))

    @property
    def is_line(self) -> bool:
        """Whether it lists keys that wait their turn, not tasks; see `core/limits/keyed`."""
        return self.key == keys.LINE

    @property
    def audience(self) -> tuple[str, str]:
        """Who may take its tasks: (tenant, queue), or ("", worker) if they are for one worker."""
        is_addressed = self.key.startswith(keys.LINE) and not self.is_line
        return ("", self.key) if is_addressed else (self.tenant, self.queue)

    @property
    def flow(self) -> tuple[str, str]:
        return self.queue, self.type


lane_of = lru_cache(maxsize=4096)(Lane.of)  # Use it only for lanes on offer, which are few.


class Spec(Struct, array_like=True, dict=True):
    """How a task is run. Fields are stored by position, so a new one goes at the end."""

    tenant: str
    type: str
    queue: str = limits.DEFAULT_QUEUE
    priority: Priority = Priority.NORMAL
    max_attempts: int = limits.DEFAULT_MAX_ATTEMPTS
    doubling_backoff: bool = True
    retry_delay_us: int = limits.DEFAULT_RETRY_DELAY_US
    max_retry_delay_us: int = limits.DEFAULT_MAX_RETRY_DELAY_US
    retry_jitter: float = limits.DEFAULT_RETRY_JITTER
    timeout_us: int = limits.DEFAULT_TIMEOUT_US
    cancel_grace_us: int = limits.DEFAULT_CANCEL_GRACE_US
    max_lost_leases: int = limits.DEFAULT_MAX_LOST_LEASES
    retention_us: int = limits.DEFAULT_RETENTION_US
    at_most_once: bool = False
    exclusive: bool = False
    keyed: bool = False  # The id's root is the task's key.
    content_type: str = limits.DEFAULT_CONTENT_TYPE
    labels: tuple[tuple[str, str], ...] = ()
    unset: int = 0  # A bit for each option that was left to the queue; see `defaults.py`.

    mode: Mode | None = None  # None for a task that any one worker runs

    # Format 1 lacks the fields from here on.
    compared: ChosenOptions | None = None  # None if a repeat must match every option.
    headers: tuple[tuple[str, str], ...] = ()  # A repeat need not match these.
    failure: StepFailure = StepFailure.FATAL

    def encode(self) -> bytes:
        """A spec that uses nothing newer than format 1 is encoded exactly as in format 1."""
        values = structs.astuple(self)
        if values[_FORMAT_1_FIELDS:] == _NEWER_DEFAULTS:
            return msgpack.encode(values[:_FORMAT_1_FIELDS])
        return msgpack.encode(self)

    @property
    def shards(self) -> int:
        return self.mode.shards if self.mode else 0

    @property
    def is_run(self) -> bool:
        return self.mode is not None and self.mode.kind is ModeKind.RUN

    def as_run(self) -> "Spec":
        """The spec of a run of the workflow `type`. Its label lets runs be listed by index."""
        labels = dict(self.labels) | {limits.WORKFLOW_LABEL: self.type}
        return structs.replace(self, mode=Mode(ModeKind.RUN), labels=tuple(sorted(labels.items())))

    def with_headers(self, headers: tuple[tuple[str, str], ...]) -> "Spec":
        """Add headers, which replace any of the same name."""
        return structs.replace(self, headers=tuple(sorted(dict(self.headers + headers).items())))

    def handling(self, lost_leases: int) -> Handling:
        if lost_leases and lost_leases + 1 >= self.max_lost_leases:
            return Handling.ALONE
        return Handling.FREE_SLOT if self.at_most_once else Handling.PREFETCH

    def lane_after(self, lost_leases: int) -> bytes:
        if self.mode is not None and self.mode.kind is not ModeKind.COPY:
            return keys.opening(self.tenant, self.queue, self.type, self.mode.kind)
        key, handling = self.mode.session if self.mode else "", self.handling(lost_leases)
        return keys.lane(*Lane(self.tenant, self.queue, self.type, key, self.priority, handling))

    @cached_property
    def lane(self) -> bytes:
        return self.lane_after(lost_leases=0)

    @cached_property
    def counts_key(self) -> bytes:
        return keys.pending(self.tenant, self.queue, self.type, self.priority)


_FORMAT_1_FIELDS = Spec.__struct_fields__.index("compared")
_NEWER_DEFAULTS = structs.astuple(Spec("", ""))[_FORMAT_1_FIELDS:]

# Records hold a spec as bytes, so that it is parsed once for all the tasks that share it.
decode_spec = lru_cache(maxsize=4096)(msgpack.Decoder(Spec).decode)
