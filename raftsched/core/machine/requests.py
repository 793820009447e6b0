"""The base classes of everything that is sent to a Raft group or a node, or written to a log.

The base that a class derives from decides where it may go; `registry.py` finds the subclasses.
Each needs a tag that no other request has. Tags and the order of fields are stored and sent
between nodes, so they must not change once released.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from msgspec import Struct

from raftsched.errors import RaftschedError, error_from
from raftsched.storage.interface import Store

if TYPE_CHECKING:
    from raftsched.core.machine.transaction import Transaction

Answer = TypeVar("Answer")

# The bases whose subclasses the registry has already collected.
closed_bases: set[type] = set()


class Request(Struct, Generic[Answer], array_like=True, tag_field="kind"):
    """Something to ask of a group or a node. The parameter is the type of its answer."""

    def __init_subclass__(cls) -> None:
        if closed_bases.intersection(cls.__mro__):
            raise TypeError(
                f"{cls.__name__} is defined too late to be registered; define it in a module of"
                " raftsched.core that does not import the registry"
            )
        super().__init_subclass__()

    @property
    def since_format(self) -> int:
        """The lowest storage format that has this request and all the fields that it uses."""
        return 1


class PartitionCommand(Request[Answer]):
    """A command in a partition's log. The function marked with `@applies` carries it out.

    Derive from this directly if only the partition's own leader proposes the command.
    """


class PartitionWrite(PartitionCommand[Answer]):
    """A command that other nodes may send to a partition's leader, which commits it."""


class Inspection(Request[Answer]):
    """A read that a partition's leader answers from its store. It never reaches the log."""

    def answer(self, store: Store, now_us: int) -> Answer:
        raise NotImplementedError


class Mark(Request[None], tag="mark"):
    """A no-op in any group's log. Committing it shows that the group has a quorum.

    With a number, it also marks the point at which every replica computes a digest of its state.
    """

    number: int = 0


class Refusal(Struct, array_like=True, tag="no"):
    """An error as a value, so that it can be stored or be the answer for one item of a batch."""

    code: int
    reason: str
    message: str
    retry_after_us: int = 0

    @staticmethod
    def of(error: RaftschedError) -> "Refusal":
        return Refusal(error.code, error.reason, error.message, error.retry_after_us)

    def error(self) -> RaftschedError:
        return error_from(self.code, self.reason, self.message, self.retry_after_us)


_Command = TypeVar("_Command", bound=PartitionCommand[Any])
Applier = Callable[["Transaction", _Command], Answer]

APPLIERS: dict[type, Applier[Any, object]] = {}


def applies(
    command: type[_Command],
) -> Callable[[Applier[_Command, Answer]], Applier[_Command, Answer]]:
    """Mark the function that applies a partition's command and returns its answer."""

    def register(function: Applier[_Command, Answer]) -> Applier[_Command, Answer]:
        if not issubclass(command, PartitionCommand):
            raise TypeError(f"{command.__name__} must derive from PartitionCommand")
        if command in APPLIERS:
            raise TypeError(f"two functions apply {command.__name__}")
        APPLIERS[command] = function
        return function

    return register
