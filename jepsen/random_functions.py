"""Random durable functions. A function's payload is its plan, which a handler carries out."""

from collections import Counter
from random import Random

from msgspec import Struct, structs

from raftsched.client.enums import EntryKind
from raftsched.ids import root_of

ORIGIN_LABEL = "origin"  # On a child: which start of which parent made it.
STEP_TRIES = 3

_AWAITED = "go"  # Its receives have no timeout.
_RACING = "race"  # Its receives time out at about the time that it is sent.
_NEVER_SENT = "never"


class Operation(Struct, frozen=True, omit_defaults=True):
    """One durable call. A join is for all the children that its round has started."""

    kind: EntryKind
    name: str
    count: int = 0
    seconds: float | None = None  # A step's work, a sleep's length or a receive's timeout.
    failure_share: float = 0  # The chance that a try of the step fails.
    until_instant: bool = False  # The sleep is given its end, and not its length.
    child: "Plan | None" = None
    is_apart: bool = False  # The child has a key, and so may be in another partition.

    def key_of_child(self, parent: str, round: int) -> str | None:
        return f"{root_of(parent)}.{round}{self.count}" if self.is_apart else None

    def origin_of_child(self, parent: str, round: int) -> str:
        return f"{parent}/{round}/{self.count}"


class Plan(Struct, frozen=True, omit_defaults=True):
    """After each round but the last, the function starts afresh."""

    rounds: tuple[tuple[Operation, ...], ...]
    round: int = 0
    fails: bool = False  # It ends as a dead letter.

    @property
    def operations(self) -> tuple[Operation, ...]:
        return self.rounds[self.round]

    @property
    def next(self) -> "Plan | None":
        is_last = self.round + 1 == len(self.rounds)
        return None if is_last else structs.replace(self, round=self.round + 1)

    @property
    def signals(self) -> list[str]:
        """The names of the signals to send: one for each receive."""
        names = (each.name for operations in self.rounds for each in operations)
        return [name for name in names if name in (_AWAITED, _RACING)]


# What a function does when it is told of a cancel.
COMPENSATION = Operation(EntryKind.STEP, "undo", seconds=0.01, failure_share=0.2)
_WAIT_FOR_EVER = Operation(EntryKind.RECEIVE, _NEVER_SENT)


def family_of(task: str) -> str:
    """The function that a task is, or is a child of."""
    return root_of(task).partition(".")[0]


def draw_function(random: Random, *, endless: bool = False) -> Plan:
    """Only a cancel ends an `endless` function, or the last of its children."""
    rounds = [_draw_round(random, random.randint(2, 5)) for _ in range(random.choice([1, 1, 2]))]
    if endless:
        child = Plan(((_draw_step(random), _WAIT_FOR_EVER),))
        rounds[-1].append(_start(random, child))
        rounds[-1].append(random.choice([_WAIT_FOR_EVER, Operation(EntryKind.JOIN, "join")]))
    return Plan(tuple(map(_counted, rounds)))


def _draw_round(random: Random, length: int) -> list[Operation]:
    operations = []
    for kind in random.choices([*EntryKind], [3, 2, 4, 3, 1], k=length):
        if kind is EntryKind.STEP:
            operations.append(_draw_step(random))
        elif kind is EntryKind.SLEEP:
            operations.append(_draw_sleep(random))
        elif kind is EntryKind.RECEIVE:
            timeout_s = random.choice([None, None, 0, 0.05, 0.4])
            name = _AWAITED if timeout_s is None else _RACING
            operations.append(Operation(kind, name, seconds=timeout_s))
        else:
            work = random.choice([_draw_step, _draw_sleep])(random)
            operations.append(_start(random, Plan(((work,),), fails=random.random() < 0.2)))
            if kind is EntryKind.JOIN or random.random() < 0.4:
                operations.append(Operation(EntryKind.JOIN, "join"))
    return operations


def _draw_step(random: Random) -> Operation:
    work_s, failure_share = random.choice([0, 0.02, 0.3]), random.choice([0, 0, 0, 0.5, 1])
    return Operation(EntryKind.STEP, "work", seconds=work_s, failure_share=failure_share)


def _draw_sleep(random: Random) -> Operation:
    length_s = random.choice([0.01, 0.2, 0.7])
    return Operation(EntryKind.SLEEP, "nap", seconds=length_s, until_instant=random.random() < 0.5)


def _start(random: Random, child: Plan) -> Operation:
    return Operation(EntryKind.CHILD, "child", child=child, is_apart=random.random() < 0.7)


def _counted(operations: list[Operation]) -> tuple[Operation, ...]:
    counted, reached = [], Counter[str]()
    for operation in operations:
        counted.append(structs.replace(operation, count=reached[operation.name]))
        reached[operation.name] += 1
    return tuple(counted)
