"""Checks, all through a simulation, the safety rules that only show inside nodes and disks.

A term has one leader, who counts only answers from that term. A slot has one owner, replicas apply
the same entries, and whatever is applied or acknowledged is durable on a majority.
"""

from collections.abc import Callable
from itertools import chain

from jepsen.simulator.splits import Ownership
from jepsen.simulator.world import World
from raftsched.consensus import Membership, Position, ReplicaId
from raftsched.ids import slot_of
from raftsched.limits import DEFAULT_TENANT
from raftsched.node.identity import node_of
from raftsched.node.replication.group import Group, decode_position
from raftsched.storage import keys
from raftsched.storage.interface import StorageError
from raftsched.storage.memory import LOG, MemoryDisk
from raftsched.storage.raft_log import RaftLog
from raftsched.testing.virtual_cluster import Machine


class Invariants:
    def __init__(self, world: World) -> None:
        self._world = world
        self.ownership = Ownership(world)
        self._leaders: dict[tuple[int, int], ReplicaId] = {}  # Keyed by group and term.
        self._terms: dict[tuple[int, ReplicaId], int] = {}  # The highest that each replica has had.
        self._applied_terms: dict[tuple[int, int], int] = {}  # Keyed by group and log index.
        # Each replica's position when it was last checked.
        self._positions: dict[Group, Position] = {}
        self._leading: list[Group] = []
        # By group: the last index applied, and the memberships that may have committed it.
        self._committers: dict[int, tuple[int, list[Membership]]] = {}

    def check(self) -> None:
        self._leading = []
        self._world.refresh_map()
        for machine in self._world.machines:
            if machine.node is None:
                continue
            replicas = machine.node.replicas
            for group_id, error in replicas.failures.items():
                self._stopped_with_cause(machine, group_id, error)
            if machine is not self._world.damaged and any(
                store.damage for store in machine.disk.stores.values()
            ):
                self._world.incident(f"damage has spread to {machine.name}")
            for group in replicas.groups.values():
                member = group.id, group.replica.me
                self._terms[member] = max(self._terms.get(member, 0), group.replica.term)
                if group.replica.is_leader:
                    self._leading.append(group)
                    self._only_leader(group)
                if self._positions.get(group) is not group.position:
                    self._check_applied(group)
        self.ownership.check()

    def check_leaders(self) -> None:
        """Run the part of `check` that is worth doing for every network frame."""
        for group in self._leading:
            self._check_answers(group)
            if self._positions[group] is not group.position:
                self._check_applied(group)

    def acknowledged(self, task_id: str) -> None:
        """Check that a task whose submission was just acknowledged is durable on a majority."""
        self.check()
        cluster_map = self._world.map
        # A replica that is yet to apply a split has the task in the partition that it came from.
        lineage = [cluster_map.partition_of_slot[slot_of(DEFAULT_TENANT, task_id)]]
        while lineage[-1] in cluster_map.parents:
            lineage.append(cluster_map.parents[lineage[-1]])
        key, encoded_id = keys.task(DEFAULT_TENANT, task_id), task_id.encode()

        def holds(disk: MemoryDisk) -> bool:
            return any(key in _durable(disk, group_id) for group_id in lineage) or any(
                encoded_id in entry for entry in _durable(disk, LOG).values()
            )

        self._require_majority(lineage, holds, f"the acknowledged task {task_id}")

    def _only_leader(self, group: Group) -> None:
        term, me = group.replica.term, group.replica.me
        if (group.id, term) not in self._leaders:
            self._world.totals["elections won"] += 1
        if self._leaders.setdefault((group.id, term), me) != me:
            self._world.incident(f"group {group.id} has two leaders in term {term}")

    def _check_answers(self, group: Group) -> None:
        """A follower syncs a new term before it answers in it, and `check` sees every sync."""
        leader = group.replica
        for peer in leader.membership.voters:
            is_behind = self._terms.get((group.id, peer), 0) < leader.term
            if is_behind and peer != leader.me and leader.match_index(peer):
                self._world.incident(
                    f"group {group.id} counts an answer from before term {leader.term}"
                )

    def _check_applied(self, group: Group) -> None:
        self._positions[group] = group.position
        self.ownership.note(group)
        group_id, index, term = group.id, group.position.index, group.position.term
        if (known_term := self._applied_terms.get((group_id, index))) is not None:
            if known_term != term:
                self._world.incident(f"group {group_id} applied two entries at index {index}")
            return
        if not index:
            return
        self._applied_terms[group_id, index] = term
        if index > self._committers.get(group_id, (0,))[0]:
            self._committers[group_id] = (
                index,
                [group.replica.membership, group.position.membership],
            )
        if not term:  # A child's first state, which each replica makes from the parent's log.
            return
        # The entry's key in any node's log, and how its value must begin.
        log = RaftLog(group.store, group_id)
        [(key, start)] = log.changes((), [(index, term, b"")], None).items()

        def holds(disk: MemoryDisk) -> bool:
            if _durable(disk, LOG).get(key, b"").startswith(start or b""):
                return True
            stored = _durable(disk, group_id).get(keys.POSITION)
            return stored is not None and decode_position(stored).index >= index

        self._require_majority([group_id], holds, f"the applied entry {index} of group {group_id}")

    def _require_majority(
        self, groups: list[int], holds: Callable[[MemoryDisk], bool], what: str
    ) -> None:
        world = self._world
        committers = (self._committers[each][1] for each in groups if each in self._committers)
        for membership in chain.from_iterable(committers):
            voters = [world.machine_of[node_of(voter)] for voter in membership.voters]
            # Count the damaged machine, which may have held the write when it acknowledged it.
            count = sum(machine is world.damaged or holds(machine.disk) for machine in voters)
            if 2 * count > len(voters):
                world.totals["writes seen durable on a majority"] += 1
                return
        world.incident(f"{what} is durable on only {count} of {len(voters)} disks")

    def _stopped_with_cause(self, machine: Machine, group_id: int, error: Exception) -> None:
        if machine is not self._world.damaged or not isinstance(error, StorageError):
            self._world.incident(
                f"{machine.name} stopped its replica of group {group_id}: {error!r}"
            )


def _durable(disk: MemoryDisk, store: int) -> dict[bytes, bytes]:
    return disk.stores[store].durable if store in disk.stores else {}
