"""Planted bugs in Raft, clocks and leases."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import structs

from jepsen.simulator.planted.bug import Patch, bug
from raftsched.consensus import Replica
from raftsched.consensus.messages import Accepted
from raftsched.core.tasks.commands import Submit, SubmitOutcome
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.node.leader import partition_leader
from raftsched.node.leader.leasing.credits import Credits
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.log_writer import LogWriter
from raftsched.node.replication.old_copy_check import OldCopyCheck
from raftsched.node.replication.proposals import Proposals


@bug("is durable on only")
def no_fsync(patch: Patch) -> None:
    """The log is not fsynced."""

    def stage(self: LogWriter, changes: Any, on_durable: Callable[[], None]) -> None:
        self.store.write(changes)
        asyncio.get_running_loop().call_soon(on_durable)

    patch(LogWriter, "stage", stage)


@bug("is durable on only")
def reply_before_commit(patch: Patch) -> None:
    """A write is answered before it commits."""
    commit = Proposals.commit

    async def answer_at_once(self: Proposals, command: Any, **options: Any) -> Any:
        if not isinstance(command, Submit):
            return await commit(self, command, **options)
        self.require_current()
        committing = asyncio.create_task(commit(self, command, **options))
        committing.add_done_callback(lambda task: task.cancelled() or task.exception())
        return [SubmitOutcome(True, State.SCHEDULED, task.due_us) for task in command.tasks]

    patch(Proposals, "commit", answer_at_once)


@bug("linearizable", "readers", "partitions")
def stale_read(patch: Patch) -> None:
    """A leader serves a read without confirming that it still leads."""

    async def trust_own_lead(self: Proposals, *, releases_held: bool = True) -> None:
        self.require_current()

    patch(Proposals, "confirm", trust_own_lead)


@bug("counts an answer", "transfers")
def no_term_on_replies(patch: Patch) -> None:
    """Raft replies carry no term."""
    receive = Replica.receive

    def receive_unstamped(self: Replica, sender: int, message: Any) -> None:
        is_reply = isinstance(message, Accepted)
        receive(self, sender, structs.replace(message, term=self.term) if is_reply else message)

    patch(Replica, "receive", receive_unstamped)


@bug("old copy", "damage")
def no_old_copy_check(patch: Patch) -> None:
    """An old copy of a data directory stays a voter."""
    patch(OldCopyCheck, "memory_of", lambda self, node: {})
    patch(OldCopyCheck, "admits", lambda self, sender: True)


@bug("never_early", "clocks")
def fire_on_own_clock(patch: Patch) -> None:
    """Tasks fire by the leader's own clock."""
    patch(LeaderTime, "cluster_us", lambda self: self._clock.wall_us())


@bug("stale_refused", "workers")
def token_not_checked(patch: Patch) -> None:
    """A report's fencing token is not checked."""
    patch(TaskRecord, "holds", lambda self, token: self.state is State.RUNNING)


@bug("is still RUNNING")
def lost_push_not_resent(patch: Patch) -> None:
    """A lease on credit that never reached its worker is not sent again."""
    pushed: set[int] = set()
    push, reconcile = Credits._push, vars(partition_leader)["reconcile_leases"]

    def remember(self: Credits, credit: Any, leased: Any, cluster_us: int) -> None:
        pushed.update(record.attempts[-1].token for _, record in leased)
        push(self, credit, leased, cluster_us)

    async def leave_out_pushed(*arguments: Any) -> Any:
        attached = await reconcile(*arguments)
        attached.missing.tasks = [t for t in attached.missing.tasks if t.token not in pushed]
        return attached

    patch(Credits, "_push", remember)
    patch(partition_leader, "reconcile_leases", leave_out_pushed)
