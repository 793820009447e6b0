"""The rows that workflows store apart from task records: graphs, dependencies, messages and jobs.

Fields are stored by position: add new ones last, with defaults.
"""

from enum import IntEnum

from msgspec import Raw, Struct, msgpack, structs

from raftsched.core.workflows.links import Ending, StepRule


class Step(Struct, array_like=True, omit_defaults=True, gc=False):
    name: str
    spec: int  # an index into Graph.specs
    payload: bytes = b""
    depends_on: tuple[str, ...] = ()
    is_last: bool = False  # No step depends on it.
    rule: StepRule = StepRule.ALL_SUCCEEDED
    delay_us: int = 0


class Graph(Struct, array_like=True, omit_defaults=True):
    """All that a run needs of its workflow."""

    specs: list[bytes]
    steps: list[Raw]  # Each follows its dependencies, and is decoded only when it is needed.
    tasks: int  # steps and shards
    on_success: tuple[str, ...] = ()
    on_failure: tuple[str, ...] = ()

    def step(self, position: int) -> Step:
        return _decode_step(self.steps[position])


class Workflow(Struct, array_like=True):
    """A registered workflow. Its graph is stored apart, so that listing stays cheap."""

    version: int
    digest: bytes
    steps: int
    size: int  # of its graph, which counts among the tenant's stored bytes
    updated_us: int
    source: str


class WorkflowVersion(Struct, array_like=True):
    """The copy of a workflow's graph that a run keeps, so that later edits do not affect it."""

    version: int  # 0 if it is ad hoc
    graph: bytes
    tasks: int


class Dependency(Struct, array_like=True, omit_defaults=True, gc=False):
    """A dependency, as its dependent last heard of it."""

    id: str
    version: int = 0
    ending: Ending = Ending.NONE
    result: bytes | None = b""  # None if it was too large
    # As JSON, the type of the task that made the result; in a list if there is one result for
    # each of its children. Only in format 2.
    result_type: bytes = b""

    def encode(self) -> bytes:
        """Without a result type, these are the bytes of format 1, which lacks that field."""
        return msgpack.encode(self if self.result_type else structs.astuple(self)[:-1])


class Dependent(Struct, array_like=True, gc=False):
    """A task that waits for another, as the other's partition stores it."""

    key: bytes
    place: int  # the other task's position among this one's dependencies


class WatchDependency(Struct, array_like=True, tag="ask", gc=False):
    """Subscribes a dependent to the task at `key`. It has seen that task up to `version`."""

    key: bytes
    dependent: Dependent
    version: int = 0


class DependencyUpdate(Struct, array_like=True, tag="notice", gc=False):
    """Tells a dependent the current state of one of its dependencies."""

    dependent: Dependent
    dependency: Dependency

    def encode(self) -> bytes:
        return msgpack.encode(structs.replace(self, dependency=Raw(self.dependency.encode())))


class RepeatedUpdate(DependencyUpdate, tag="repeat"):
    """An update from a dependency that may also have ended in history that its partition lost."""


class ChildUpdate(DependencyUpdate, tag="child"):
    """An update for the durable function that started the task. Since format 2, like the next."""

    error: str = ""


class ChildAction(IntEnum):
    CANCEL = 1
    FORCE_CANCEL = 2
    RETRY = 3


class ChildOrder(Struct, array_like=True, tag="order", gc=False):
    """Passes a durable function's cancel or retry on to a task that it started."""

    watch: WatchDependency
    origin: str
    action: ChildAction


Message = WatchDependency | DependencyUpdate | RepeatedUpdate | ChildUpdate | ChildOrder


def recipient_of(message: Message) -> bytes:
    """The key of the task that a message is for."""
    if isinstance(message, DependencyUpdate):
        return message.dependent.key
    return message.key if isinstance(message, WatchDependency) else message.watch.key


class WorkKind(IntEnum):
    MAKE = 1  # create a parent's children
    LINK = 2  # subscribe a step to its dependencies
    NOTIFY = 3  # send updates to a task's dependents
    FIND_FAILED = 4  # find another failed dependency to name in a skipped task's error
    GATHER = 5  # collect a dependent's inputs, and release it
    COLLECT = 6  # collect a parent's results, and end it
    CANCEL = 7  # This and the next three are done to a parent's children.
    PAUSE = 8
    RESUME = 9
    RETRY = 10
    DISMANTLE = 11
    WAIT = 12  # Does nothing, but the task is checked again when the job ends.
    JOURNAL = 13  # see `durable/children.py`; since format 2
    FORCE_CANCEL = 14  # Like CANCEL, but no child compensates; since format 2.


class PendingWork(Struct, array_like=True, omit_defaults=True, gc=False):
    """A job on one task, with how far it has got. It may span many log entries."""

    kind: WorkKind
    key: bytes
    version: int = 0  # of the task, when the job began
    cursor: int = 0
    gathered: bytes = b""


_decode_step = msgpack.Decoder(Step).decode
decode_graph = msgpack.Decoder(Graph).decode
decode_workflow = msgpack.Decoder(Workflow).decode
decode_dependency = msgpack.Decoder(Dependency).decode
decode_dependent = msgpack.Decoder(Dependent).decode
decode_watch = msgpack.Decoder(WatchDependency).decode
decode_message = msgpack.Decoder(Message).decode
decode_pending_work = msgpack.Decoder(PendingWork).decode
