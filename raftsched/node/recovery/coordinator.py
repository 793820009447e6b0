"""Brings back the groups that have lost their majority for good.

First the lost nodes are fenced at every survivor, so that nothing more can commit in those groups.
Then the most complete replica of each becomes its only voter, and the catalog's leader grows it
again like any group that is short of replicas. Each step is durable, so a second run resumes it.
"""

import asyncio

from raftsched.core.catalog.cluster_map import CATALOG, NodeId
from raftsched.errors import FailedPrecondition, Unavailable
from raftsched.node.identity import node_name, node_of
from raftsched.node.messages import FoundCluster
from raftsched.node.recovery.losses import LEAP, Losses, Surveys, assess, map_after
from raftsched.node.recovery.messages import Discard, Reseed, Survey
from raftsched.node.replication.host import Host

# A node that has just started has yet to hear from its peers, and must not take them for lost.
SECOND_SURVEY_S = 2
POLL_S = 0.1


class Coordinator:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._ask = host.calls.ask

    async def assess(self) -> Losses:
        return assess(await self._survey_twice())

    async def recover(self, node_names: set[str], groups: set[int]) -> Losses:
        """Recovers, unless more is lost than these nodes and groups.

        The caller must bound how long it takes.
        """
        surveys = await self._survey_twice()
        losses = assess(surveys)
        lost_ids = {group.id for group in losses.groups}
        if not (lost_ids <= groups and set(map(node_name, losses.nodes)) <= node_names):
            raise FailedPrecondition(
                "more is lost than was agreed to; look at the plan again", "PLAN_CHANGED"
            )
        if not lost_ids:
            return losses
        self._now_us(surveys)
        fenced = map_after(losses, surveys)
        for node in surveys:
            await self._ask(node, CATALOG, FoundCluster(fenced))
        # Stopped replicas are deleted. One may hold more than the replica that the group restarts
        # from, and if it ran again it would never agree with that one.
        for group in losses.groups:
            for node in group.stopped_on:
                await self._ask(node, group.id, Discard())
        while await self._reseed(await self._survey(list(surveys)), lost_ids):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        while None in map(self._host.topology.leader_of, lost_ids):
            await self._host.topology.changed.wait(POLL_S)
        return losses

    async def _reseed(self, surveys: Surveys, lost_ids: set[int]) -> bool:
        """Restarts each lost group from its best replica, and returns whether any was still lost.

        A group with no replica at all waits until an empty one has been created.
        """
        still_lost = [group for group in assess(surveys).groups if group.id in lost_ids]
        for group in still_lost:
            if group.best is not None:
                request = Reseed(group.best, group.best.term + LEAP, self._now_us(surveys))
                await self._ask(node_of(group.best.replica), group.id, request)
        return bool(still_lost)

    async def _survey_twice(self) -> Surveys:
        topology = self._host.topology
        surveys = await self._survey([node for node, _ in topology.live()])
        if assess(surveys).groups:
            await asyncio.sleep(SECOND_SURVEY_S)
            surveys = await self._survey([node for node, _ in topology.live()])
        return surveys

    async def _survey(self, nodes: list[NodeId]) -> Surveys:
        surveys = {node: await self._ask(node, CATALOG, Survey()) for node in nodes}
        for node, survey in surveys.items():
            for other in sorted({*survey.reaches} - {*nodes, *survey.cluster_map.removed}):
                raise Unavailable(
                    f"node {node_name(node)} reaches node {node_name(other)}, and this one does"
                    " not; mend the network first"
                )
        return surveys

    def _now_us(self, surveys: Surveys) -> int:
        now_us = self._host.peers.clocks.agreed_time_us(list(surveys))
        if now_us is None:
            raise Unavailable(
                "fencing tokens go on from the time, and the survivors' clocks disagree",
                "CLOCKS_DISAGREE",
            )
        return now_us
