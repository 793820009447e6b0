"""Notices the rare and brief moments in a node at which a fault is most likely to expose a bug."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from typing import Any
from unittest.mock import patch

from raftsched.concurrency import Wakeup
from raftsched.consensus import Replica
from raftsched.consensus.leader import Leadership
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.core.durable.commands import MakeChildren, SendSignal
from raftsched.core.schedules.commands import Tick
from raftsched.core.tasks.commands import Complete
from raftsched.core.tasks.records import Outcome
from raftsched.node.identity import node_of
from raftsched.node.leader.leasing.credits import Credits
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals


class Moment(StrEnum):
    ELECTION = "election"  # A replica has won, and has committed nothing yet.
    CHECKPOINT = "checkpoint install"  # The state is replaced, and the log is not yet reset.
    MEMBERSHIP_CHANGE = "membership change"  # It is in the leader's log, and not committed.
    SEAL = "split's seal"  # Likewise.
    DIVISION = "split's division"  # A replica has applied the seal, and must now switch stores.
    FUSED_GRANT = "fused grant"  # A lease on credit has committed, and is on its way.
    # For the rest, the leader is about to propose the command.
    TICK = "schedule's tick"
    SUSPENSION = "suspension"
    SIGNAL = "signal"
    CHILD = "child in another partition"  # Its parent has reserved it.


_OF_COMMANDS: dict[type, Moment] = {
    Tick: Moment.TICK,
    SendSignal: Moment.SIGNAL,
    MakeChildren: Moment.CHILD,
}


class Moments:
    def __init__(self, totals: Counter[str]) -> None:
        self.are_counted = False  # Only those that faults could strike are.
        self._totals = totals
        self._reached: dict[Moment, Wakeup] = defaultdict(Wakeup)
        self._latest: dict[Moment, tuple[NodeId, int]] = {}  # Each with its number.

    async def next(self, moment: Moment, timeout_s: float) -> NodeId | None:
        """Wait for a node to reach the moment. No virtual time passes before this returns it."""
        before = self._latest.get(moment)
        await self._reached[moment].wait(timeout_s)
        return None if self._latest.get(moment) == before else self._latest[moment][0]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap the product's methods, so that it needs no hooks of its own for this."""
        with ExitStack() as patches:

            def after(owner: type, name: str, note: Callable[[Any, Any, Any], None]) -> None:
                method = getattr(owner, name)

                def noting(self: Any, *arguments: Any, **options: Any) -> Any:
                    result = method(self, *arguments, **options)
                    note(self, arguments, result)
                    return result

                patches.enter_context(patch.object(owner, name, noting))

            note = self._note
            after(Leadership, "__init__", lambda it, *_: note(Moment.ELECTION, it._me))
            after(Replica, "restore", lambda it, *_: note(Moment.CHECKPOINT, it.me))
            after(Replica, "change_membership", self._note_change)
            after(Replica, "propose_last", lambda it, *_: note(Moment.SEAL, it.me))
            after(Group, "_hold_for_split", lambda it, *_: note(Moment.DIVISION, it.replica.me))
            after(Credits, "_push", lambda it, *_: note(Moment.FUSED_GRANT, it._group.replica.me))
            after(Proposals, "_add", self._note_command)
            yield

    def _note_change(self, replica: Replica, _: object, has_begun: bool) -> None:
        if has_begun:
            self._note(Moment.MEMBERSHIP_CHANGE, replica.me)

    def _note_command(self, proposals: Proposals, arguments: tuple[Any, ...], _: object) -> None:
        moment = _OF_COMMANDS.get(type(command := arguments[1]))
        reports = command.reports if isinstance(command, Complete) else ()
        if any(report.outcome is Outcome.SUSPENDED for report in reports):
            moment = Moment.SUSPENSION
        if moment:
            self._note(moment, proposals._replica.me)

    def _note(self, moment: Moment, replica: int) -> None:
        if not self.are_counted:
            return
        self._totals[f"reached: {moment}"] += 1
        self._latest[moment] = node_of(replica), self._totals[f"reached: {moment}"]
        self._reached[moment].notify()
