"""Reads every replica's state in the background, so that damage is found while good copies exist.

A replica with a damaged state file still has a sound log, so its votes and acknowledgements count.
To stop it at once could cost its group the quorum that the repair needs. So it first gives up the
lead and sends no checkpoints, and is stopped and rebuilt only when the group can do without it.
"""

import asyncio

from raftsched.errors import Unavailable
from raftsched.log import log
from raftsched.node.messages import ReplicaRole
from raftsched.node.replication.group import Group
from raftsched.node.replication.host import Host
from raftsched.node.replication.replicas import Replicas
from raftsched.storage.interface import StorageError

# After each replica it rests this many times as long as the reading took.
REST_FACTOR = 100
LONGEST_REST_S = 3600
CHECK_S = 1


class Scrubber:
    def __init__(self, host: Host, replicas: Replicas) -> None:
        self._env = host.env
        self._topology = host.topology
        self._replicas = replicas

    async def scrub(self) -> None:
        loop, shortest_rest_s = asyncio.get_running_loop(), self._env.tuning.scrub_rest_s
        last_id, took_s = -1, 0.0
        while True:
            await asyncio.sleep(max(shortest_rest_s, min(REST_FACTOR * took_s, LONGEST_REST_S)))
            if groups := self._replicas.groups:
                last_id = min((each for each in groups if each > last_id), default=min(groups))
                began = loop.time()
                await self._read(groups[last_id])
                took_s = loop.time() - began

    async def replace_damaged(self) -> None:
        announced: list[Group] = []
        while True:
            await asyncio.sleep(CHECK_S)
            damaged = {each: each.damage for each in self._replicas.groups.values() if each.damage}
            for group, damage in damaged.items():
                # A replica waits one round, so that two damaged ones hear of each other first.
                if group in announced and self._can_be_spared(group):
                    group.fail(StorageError(damage))
            announced = list(damaged)

    async def _read(self, group: Group) -> None:
        store = group.store
        try:
            damage = await self._env.disk.find_damage(group.id)
        except Unavailable as error:
            log.warning("could not check a replica's files", group=group.id, cause=error.message)
            return
        # If the replica was deleted or got a checkpoint meanwhile, those files are no longer its.
        if self._replicas.groups.get(group.id) is group and group.store is store:
            group.note_damage(damage)

    def _can_be_spared(self, group: Group) -> bool:
        me, membership = self._topology.me, group.replica.membership
        others = {
            node: replica
            for node, replica in self._topology.replicas(group.id).items()
            if node != me and replica.replica in membership.voters
            if replica.role in (ReplicaRole.LEADER, ReplicaRole.FOLLOWER)
        }
        return (
            len(others) >= membership.quorum
            and any(
                each.role is ReplicaRole.LEADER and not each.is_damaged for each in others.values()
            )
            # Of several that are damaged, one goes at a time.
            and not any(each.is_damaged and node < me for node, each in others.items())
        )
