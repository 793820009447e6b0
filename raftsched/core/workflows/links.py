"""The part of a task's record that links it to its parent, children and dependencies.

Fields are stored by position: add new ones last, with defaults.
"""

from enum import IntEnum

from msgspec import Struct, field


class Ending(IntEnum):
    """How a task ended, as far as its parent and its dependents care."""

    NONE = 0
    SUCCEEDED = 1
    FAILED = 2
    CANCELLED = 3
    EXPIRED = 4
    SKIPPED = 5  # because something went wrong
    UNNEEDED = 6  # skipped, though nothing went wrong
    GONE = 7
    # Format 2 added the rest. Such a task is SKIPPED, and its record's `tolerated` says which.
    HANDLED = 8  # failed, and another step deals with that
    ALLOWED = 9  # failed, and its dependents run all the same
    BYPASSED = 10  # skipped because of a handled failure

    @property
    def is_tolerated(self) -> bool:
        """Whether something went wrong that the workflow provides for."""
        return self > Ending.GONE

    @property
    def is_failure(self) -> bool:
        """Whether it fails the task's parent."""
        return (
            self not in (Ending.NONE, Ending.SUCCEEDED, Ending.UNNEEDED) and not self.is_tolerated
        )


class StepRule(IntEnum):
    """The numbers are those of the public API."""

    ALL_SUCCEEDED = 1
    ALL_DONE = 2
    ANY_FAILED = 3


class Stage(IntEnum):
    """How far a dependent is on its way to being released."""

    WAITING = 0
    GATHERING = 1  # its inputs
    RELEASED = 2


class Deletion(IntEnum):
    """How far the deletion of a linked task has got."""

    KEPT = 0
    DOOMED = 1  # swept or purged; its deletion begins once its jobs are done
    DISMANTLING = 2


class EndingCounts(Struct, array_like=True, gc=False):
    """How many of some tasks have each ending. Those that are not made yet count as NONE."""

    counts: list[int]  # It has the length of format 1 until a tolerated ending is counted.

    @staticmethod
    def of(size: int) -> "EndingCounts":
        return EndingCounts([size] + [0] * Ending.GONE)

    def count(self, *endings: Ending) -> int:
        return sum(self.counts[each] for each in endings if each < len(self.counts))

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def unfinished(self) -> int:
        return self.counts[Ending.NONE]

    @property
    def succeeded(self) -> int:
        return self.counts[Ending.SUCCEEDED]

    @property
    def failures(self) -> int:
        return sum(self.counts[Ending.FAILED : Ending.UNNEEDED]) + self.counts[Ending.GONE]

    @property
    def tolerated(self) -> int:
        return sum(self.counts[Ending.HANDLED :])

    def move(self, old: Ending, new: Ending) -> None:
        self.counts += [0] * (new + 1 - len(self.counts))
        self.counts[old] -= 1
        self.counts[new] += 1


class Join(Struct, array_like=True, omit_defaults=True, gc=False):
    """What a dependent waits for. Each of its dependencies also has a `Dependency` row."""

    endings: EndingCounts
    ids: tuple[str, ...] = ()  # as submitted. A step's are in its run's graph.
    rule: StepRule = StepRule.ALL_SUCCEEDED
    delay_us: int = 0
    stage: Stage = Stage.WAITING
    failed_dependency: int = 0  # the position of a dependency that failed, if any did
    is_held: bool = False

    @property
    def follows_handled_failure(self) -> bool:
        return self.endings.count(Ending.HANDLED, Ending.BYPASSED) > 0


class Children(Struct, array_like=True, omit_defaults=True, gc=False):
    """A parent's children, from the moment that it opens."""

    endings: EndingCounts
    made: int = 0
    held: list[bytes] = field(default_factory=list)  # steps to release once the run is idle
    compensation: str = ""  # a step that was released because another failed


class RunInfo(Struct, array_like=True, omit_defaults=True, gc=False):
    """What a workflow's run stores beyond what other parents do."""

    version: int = 0  # of its workflow; 0 if it is ad hoc or has not got its graph yet
    lineage: tuple[str, ...] = ()  # the workflows whose ends led to it, earliest first
    followers: tuple[str, ...] = ()  # ids of the runs that its end has started
    digest: bytes = b""  # of an ad hoc graph, to tell a repeat from other content


class Links(Struct, array_like=True, omit_defaults=True, gc=False):
    """A task's ties to other tasks. A plain task has none."""

    depth: int = 0  # 1 for a child, 2 for a step's child
    position: int = 0  # among its siblings
    borrows: bool = False  # It runs with its parent's payload and inputs.
    extra_bytes: int = 0  # the size of what its worker is sent besides its own payload
    ending: Ending = Ending.NONE  # as its parent and dependents have been told, or are about to be
    # Of that ending. It follows the clock, so that it exceeds any version lost in a restore.
    version: int = 0
    pending_jobs: int = 0  # unfinished jobs, its descendants' included
    dependents: int = 0
    join: Join | None = None
    inputs: bytes | None = b""  # see `results.with_types`; None if they would be too large
    family: Children | None = None
    run: RunInfo | None = None
    is_unneeded: bool = False
    is_result_lost: bool = False  # Its children's results were too large to gather.
    deletion: Deletion = Deletion.KEPT
