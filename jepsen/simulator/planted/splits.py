"""Planted bugs in splits."""

from typing import Any

from jepsen.simulator.planted.bug import Patch, bug
from raftsched.consensus import Replica
from raftsched.core.splits.division import Division
from raftsched.node import node
from raftsched.storage import keys

_FOREIGN_ROW = "whose slot it does not own"


@bug(_FOREIGN_ROW, "splits")
def foreign_requests_are_served(patch: Patch) -> None:
    """A partition serves requests for slots that it has given away."""
    patch(node, "require_own", lambda group, last_split, request: None)


@bug("nothing_lost", "splits")
def writes_during_the_copy_are_missed(patch: Patch) -> None:
    """A split misses the writes that come during its copy."""
    patch(Division, "_note", lambda self, changes: None)


@bug(_FOREIGN_ROW, "splits")
def the_seal_does_not_end_the_term(patch: Patch) -> None:
    """Entries follow a split's seal in the same term."""
    patch(Replica, "propose_last", Replica.propose)


@bug(_FOREIGN_ROW, "splits")
def both_halves_keep_a_task(patch: Patch) -> None:
    """Both halves of a split keep a task."""
    copy = Division._copy

    def copy_to_both(self: Division, key: bytes, value: bytes | None, *, is_new: bool) -> None:
        if key.startswith(keys.TASKS):
            for half in self._halves:
                half.put(key, value, is_new=is_new)
        else:
            copy(self, key, value, is_new=is_new)

    patch(Division, "_copy", copy_to_both)


@bug("both own", "splits")
def the_parent_keeps_its_slots(patch: Patch) -> None:
    """Both halves of a split claim a slot."""
    _forget_after_a_split(patch, "_parent", keys.LAST_SPLIT)


@bug("tokens_grow", "splits")
def the_child_forgets_the_last_token(patch: Patch) -> None:
    """A new partition forgets the last fencing token."""
    _forget_after_a_split(patch, "_child", keys.COUNTERS)


def _forget_after_a_split(patch: Patch, half: str, key: bytes) -> None:
    finish = Division.finish

    def finish_and_forget(self: Division, position: Any) -> None:
        finish(self, position)
        getattr(self, half).store.write({key: None})

    patch(Division, "finish", finish_and_forget)
