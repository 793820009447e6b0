"""Gives a node's replicas their heartbeats, and keeps their rows in its status up to date.

Both cost nothing for a group that is quiet; see `quiet.py`.
"""

from collections.abc import Callable, Iterable
from itertools import islice

from raftsched.consensus import ReplicaId, Watermark
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.node.cluster.statuses import Table
from raftsched.node.identity import node_of
from raftsched.node.leader.partition_leader import PartitionLeader
from raftsched.node.messages import Load, ReplicaStatus
from raftsched.node.network.router import group_name
from raftsched.node.replication import quiet
from raftsched.node.replication.group import Group
from raftsched.node.replication.host import Host

# Quiet groups take turns to have their upkeep, so that each has it once in this many beats.
UPKEEP_BEATS = 50


class Beats:
    def __init__(self, host: Host, status_of: Callable[[Group], ReplicaStatus]) -> None:
        self._host = host
        self._status_of = status_of
        self._awake: dict[int, Group] = {}
        self._quiet: dict[int, Group] = {}  # in the order of their turns
        self._relied_on: dict[NodeId, None] = {}  # the nodes whose statuses may keep one quiet
        self._situation: object = None
        self._troubled: dict[int, Group] = {}
        self.statuses: Table[ReplicaStatus] = Table()
        self.watermarks: Table[tuple[ReplicaId, Watermark]] = Table()
        self.loads: Table[Load] = Table()
        host.topology.before_change = self._end_quiet_of

    def note_awake(self, group: Group) -> None:
        self._quiet.pop(group.id, None)
        self._awake[group.id] = group

    def remove(self, group: Group) -> None:
        group.replica.is_quiet = False  # So that nothing can wake it back into these lists.
        for groups in self._awake, self._quiet, self._troubled:
            groups.pop(group.id, None)
        for table in self.statuses, self.watermarks, self.loads:
            table.put(group.id, None)

    def beat(self) -> list[Group]:
        """Returns the groups that are due their upkeep. Some may have stopped meanwhile."""
        self._end_doubtful_quiet()
        due = list(islice(self._quiet.values(), -(-len(self._quiet) // UPKEEP_BEATS)))
        for group in due:
            self._quiet[group.id] = self._quiet.pop(group.id)
            self._refresh(group)
        for group in list(self._awake.values()):
            due.append(group)
            group.beat()
            if group.replica.is_quiet:
                self._quiet[group.id] = self._awake.pop(group.id)
                self._relied_on.update(dict.fromkeys(map(node_of, group.quiet_peers)))
                self._refresh(group)
        return due

    def refresh(self, *, even_quiet: bool) -> None:
        for group in (self._awake | self._quiet if even_quiet else self._awake).values():
            self._refresh(group)

    def alarms(self) -> list[str]:
        troubled = self._troubled.values()
        alarms = [
            f"replica of {group_name(group.id)} is damaged: {group.damage}"
            for group in troubled
            if group.damage
        ]
        if any(group.is_restoring for group in troubled):
            alarms.append("replicas are being restored; `cluster restore` resumes that")
        return alarms

    def _end_doubtful_quiet(self) -> None:
        if not self._quiet:
            return
        topology = self._host.topology
        own = topology.statuses[topology.me]
        # Any of these may call for a move or a hand-over.
        situation = topology.map, own.clock_skewed, bool(own.slowness)
        if situation != self._situation:
            self._end_quiet_of(list(self._quiet))
        self._situation = situation
        for node in [each for each in self._relied_on if not quiet.is_in_touch(self._host, each)]:
            del self._relied_on[node]
            self._end_quiet_of(
                [g.id for g in self._quiet.values() if node in map(node_of, g.quiet_peers)]
            )

    def _end_quiet_of(self, group_ids: Iterable[int]) -> None:
        for group in filter(None, map(self._quiet.get, group_ids)):
            group.end_quiet()

    def _refresh(self, group: Group) -> None:
        replica, duties = group.replica, group.duties
        self.statuses.put(group.id, self._status_of(group))
        watermark = replica.durable_watermark
        self.watermarks.put(group.id, None if watermark is None else (replica.me, watermark))
        self.loads.put(
            group.id, duties.load_watch.load if isinstance(duties, PartitionLeader) else None
        )
        if group.damage or group.is_restoring:
            self._troubled[group.id] = group
        else:
            self._troubled.pop(group.id, None)
