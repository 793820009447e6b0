"""Lets workers' results share the log entry of the next submission, when nothing waits for them."""

import asyncio
import math

from raftsched.core.tasks.commands import Complete
from raftsched.core.tasks.records import Outcome
from raftsched.core.tasks.spec import decode_spec
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.leader.waiters import Waiters
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

LONGEST_WAIT_S = 0.1
# Results wait only while submissions come at least this often. Otherwise they would wait in vain,
# and the worker, which prefetches by how long its receipts take, would hold too many tasks.
STEADY_GAP_S = LONGEST_WAIT_S
# More reports than this are worth an entry of their own.
MAX_WAITING_REPORTS = 32


class ResultSharing:
    def __init__(self, group: Group, proposals: Proposals, waiters: Waiters) -> None:
        self._group = group
        self._proposals = proposals
        self._waiters = waiters
        self._policy = DispatchPolicy(group.host.settings)
        self._loop = asyncio.get_running_loop()
        self._submitted_at = -math.inf, -math.inf  # the last two submissions

    def note_submission(self) -> None:
        self._submitted_at = self._submitted_at[1], self._loop.time()

    async def commit(self, command: Complete, count: int) -> list[int]:
        """`count` is how many tasks the command is worth; see `sizing.py`."""
        is_steady = self._loop.time() - self._submitted_at[0] < 2 * STEADY_GAP_S
        if is_steady and count <= MAX_WAITING_REPORTS and not self._is_urgent(command):
            return await self._proposals.commit_with_next(command, count, LONGEST_WAIT_S)
        return await self._proposals.commit(command, tasks=count)

    def _is_urgent(self, command: Complete) -> bool:
        """Whether a caller, a retry, a limit or another task waits for one of these results."""
        if any(report.outcome is not Outcome.SUCCEEDED for report in command.reports):
            return True
        prefix = keys.tasks_of(command.tenant)
        records = self._group.store.records([prefix + r.id.encode() for r in command.reports])
        for key, record in records.items():
            if record is None or record.may_release_others or record.stopping:
                return True
            spec = decode_spec(record.spec)
            is_limited = self._policy.is_limited(spec.tenant, spec.queue, spec.type)
            if is_limited or self._waiters.is_awaited(key):
                return True
        return False
