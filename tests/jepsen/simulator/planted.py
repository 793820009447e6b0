"""Bugs to plant in the product, each through pytest's monkeypatch."""

import asyncio

from msgspec import structs

from raftsched.consensus import Replica
from raftsched.consensus.messages import Accepted
from raftsched.core.schedules import cursors
from raftsched.core.tasks.commands import Submit, SubmitOutcome
from raftsched.core.tasks.records import State, TaskRecord
from raftsched.node.leader import partition_leader
from raftsched.node.leader.leasing.credits import Credits
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.log_writer import LogWriter
from raftsched.node.replication.old_copy_check import OldCopyCheck
from raftsched.node.replication.proposals import Proposals


def no_fsync(monkeypatch):
    def stage(self, changes, on_durable):
        self.store.write(changes)
        asyncio.get_running_loop().call_soon(on_durable)

    monkeypatch.setattr(LogWriter, "stage", stage)


def no_old_copy_check(monkeypatch):
    monkeypatch.setattr(OldCopyCheck, "memory_of", lambda self, node: {})
    monkeypatch.setattr(OldCopyCheck, "admits", lambda self, sender: True)


def no_term_on_replies(monkeypatch):
    receive = Replica.receive

    def receive_unstamped(self, sender, message):
        is_reply = isinstance(message, Accepted)
        receive(self, sender, structs.replace(message, term=self.term) if is_reply else message)

    monkeypatch.setattr(Replica, "receive", receive_unstamped)


def token_not_checked(monkeypatch):
    monkeypatch.setattr(TaskRecord, "holds", lambda self, token: self.state is State.RUNNING)


def skips_not_recorded(monkeypatch):
    monkeypatch.setattr(cursors, "record_skip", lambda txn, key, schedule, skip: None)


def fire_on_own_clock(monkeypatch):
    monkeypatch.setattr(LeaderTime, "cluster_us", lambda self: self._clock.wall_us())


def reply_before_commit(monkeypatch):
    commit = Proposals.commit

    async def answer_at_once(self, command, **options):
        if not isinstance(command, Submit):
            return await commit(self, command, **options)
        self.require_current()
        committing = asyncio.create_task(commit(self, command, **options))
        committing.add_done_callback(lambda task: task.cancelled() or task.exception())
        return [SubmitOutcome(True, State.SCHEDULED, task.due_us) for task in command.tasks]

    monkeypatch.setattr(Proposals, "commit", answer_at_once)


def lost_push_not_resent(monkeypatch):
    """Leaders take it that a task which was leased on credit has reached its worker."""
    pushed, push, reconcile = set(), Credits._push, partition_leader.reconcile_leases

    def remember(self, credit, leased, cluster_us):
        pushed.update(record.attempts[-1].token for _, record in leased)
        push(self, credit, leased, cluster_us)

    async def leave_out_pushed(*arguments):
        attached = await reconcile(*arguments)
        attached.missing.tasks = [t for t in attached.missing.tasks if t.token not in pushed]
        return attached

    monkeypatch.setattr(Credits, "_push", remember)
    monkeypatch.setattr(partition_leader, "reconcile_leases", leave_out_pushed)


def stale_read(monkeypatch):
    async def trust_own_lead(self):
        self.require_current()

    monkeypatch.setattr(Proposals, "confirm", trust_own_lead)
