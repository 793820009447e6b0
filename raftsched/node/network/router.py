"""Routes a request to its group's current leader, and retries when the leader changes."""

import asyncio
from functools import partial
from typing import cast

from raftsched.core.catalog.machine import CatalogWrite
from raftsched.core.machine.requests import Answer, PartitionWrite, Request
from raftsched.core.tasks.queries import Query
from raftsched.errors import OutcomeUnknown, RaftschedError, Unavailable
from raftsched.ids import slot_of
from raftsched.node.cluster.topology import Topology
from raftsched.node.messages import AsOfSplit, ReadStale, ReplicaRole
from raftsched.node.network.calls import Calls, decode_answer
from raftsched.node.splits.ownership import WRONG_PARTITION
from raftsched.node.splits.rerouting import can_reroute, reroute

RETRY_S = 0.05


def group_name(group: int) -> str:
    return f"partition {group}" if group else "the catalog"


class Router:
    def __init__(self, topology: Topology, calls: Calls) -> None:
        self._topology = topology
        self._calls = calls

    def partition_of(self, tenant: str, task_id: str) -> int:
        return self._topology.map.partition_of_slot[slot_of(tenant, task_id)]

    async def try_leader(self, group: int, request: Request[Answer]) -> Answer:
        leader = self._topology.leader_of(group)
        if leader is None:
            raise Unavailable(f"{group_name(group)} has no leader", "NO_LEADER")
        return await self._calls.ask(leader, group, request)

    async def ask(self, group: int, request: Request[Answer], deadline: float) -> Answer:
        """Keep trying until the deadline, in loop time. Every request is safe to repeat."""
        in_doubt = False
        failure: RaftschedError = Unavailable(f"{group_name(group)} did not answer in time")
        try:
            async with asyncio.timeout_at(deadline):
                while True:
                    doubted_before, in_doubt = in_doubt, True
                    try:
                        return await self.try_leader(group, request)
                    except RaftschedError as error:
                        in_doubt = doubted_before or isinstance(error, OutcomeUnknown)
                        failure = error
                    if not isinstance(failure, Unavailable) or failure.reason == WRONG_PARTITION:
                        break
                    # A node that is cut off says so at once, so that the caller can try another.
                    if not self._topology.may_have_quorum(group):
                        failure = Unavailable(
                            f"this node cannot reach a quorum of {group_name(group)}", "NO_QUORUM"
                        )
                        break
                    await self._topology.changed.wait(RETRY_S)
        except TimeoutError:
            pass
        if failure.reason == WRONG_PARTITION and can_reroute(request):
            send = partial(self.ask, deadline=deadline)
            try:
                return await reroute(self._topology, failure, group, request, send, deadline)
            except RaftschedError as error:
                failure, in_doubt = error, in_doubt or isinstance(error, OutcomeUnknown)
        asked = request.request if isinstance(request, AsOfSplit) else request
        if in_doubt and isinstance(asked, PartitionWrite | CatalogWrite):
            raise OutcomeUnknown(f"{failure.message}; the write may or may not have happened")
        raise Unavailable(failure.message) if isinstance(failure, OutcomeUnknown) else failure

    async def read(
        self, group: int, query: Request[Answer], deadline: float, *, stale: bool, as_of: int = 0
    ) -> Answer:
        """Asks the leader, or with `stale` any voting replica, preferably this node's own."""
        if not stale:
            return await self.ask(group, query, deadline)
        holders = [
            node
            for node, replica in self._topology.replicas(group).items()
            if replica.role in (ReplicaRole.LEADER, ReplicaRole.FOLLOWER)
        ]
        if not holders:
            raise Unavailable(f"no replica of {group_name(group)} can be reached")
        node = self._topology.me if self._topology.me in holders else holders[0]
        try:
            async with asyncio.timeout_at(deadline):
                encoded = await self._calls.ask(node, group, ReadStale(cast(Query, query), as_of))
        except (TimeoutError, OutcomeUnknown):
            raise Unavailable(f"a replica of {group_name(group)} did not answer") from None
        except Unavailable as error:
            if error.reason != WRONG_PARTITION or not can_reroute(query):
                raise
            send = partial(self.read, deadline=deadline, stale=True)
            return await reroute(self._topology, error, group, query, send, deadline)
        return decode_answer(query, encoded)
