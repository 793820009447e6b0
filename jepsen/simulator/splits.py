"""Splits partitions amid the faults, and checks that no slot ever has two owners."""

import asyncio
from contextlib import suppress

from google.protobuf.message import Message

from jepsen.history import Owners
from jepsen.simulator.faults import Faults
from jepsen.simulator.world import World
from raftsched.core.catalog.cluster_map import CATALOG, ClusterMap
from raftsched.core.splits.commands import read_split
from raftsched.core.splits.rows import BY_ID, slot_of_row
from raftsched.errors import FailedPrecondition, NotFound, Unavailable
from raftsched.node.replication.group import Group
from raftsched.storage import keys
from raftsched.storage.interface import Store
from raftsched.v1 import membership_service_pb2 as pb

GAP_S = 1.2


async def keep_splitting(world: World, faults: Faults, until_us: int) -> None:
    """Asks for the next split without waiting for the last, until there are enough partitions."""
    await world.idle(0.3, 1.5)
    while world.now_us() < until_us:
        world.refresh_map()
        planned = len(world.map.partitions) + len(world.map.planned_splits)
        if planned >= world.shape.splits_up_to:
            return
        request: Message
        if world.chance(0.7):
            placement = world.random.choice(world.map.placements[CATALOG + 1 :])
            method = "SplitPartition"
            request = pb.SplitPartitionRequest(
                partition=placement.group, last_slot=placement.end_slot - 1
            )
        else:
            method, request = "ConfigureCluster", pb.ConfigureClusterRequest(partitions=planned + 2)
        refusals = FailedPrecondition, NotFound, Unavailable
        with faults.noted("split asked for", []) as evidence, suppress(*refusals):
            await world.call(world.any_machine(), f"MembershipService/{method}", request, 1)
            evidence.append("it was accepted")
        await asyncio.sleep(world.delay_s(GAP_S))


class Ownership:
    """Follows the slots that each partition's own state claims, whatever the map says."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._newest: dict[int, tuple[int, range]] = {}  # By partition: a log index, and its slots.
        self._has_changed = False

    @property
    def partitions_added(self) -> int:
        return sum(group not in self._world.founding_map.partitions for group in self._newest)

    def note(self, group: Group) -> None:
        index, slots = self._newest.get(group.id, (0, None))
        if group.id != CATALOG and group.position.index > index:
            split = group.sealed_by or group.last_split
            claimed = (
                range(split.first_slot, split.middle_slot)
                if split
                else _first_slots(self._world, group.host.topology.map, group.id)
            )
            self._newest[group.id] = group.position.index, claimed
            self._has_changed |= claimed != slots

    def check(self) -> None:
        """From a seal until the child starts, its slots have no owner. So a gap is allowed."""
        if self._has_changed:
            self._has_changed = False
            end_slot, below = 0, 0
            for group, (_, slots) in sorted(self._newest.items(), key=lambda each: each[1][1][0]):
                if slots.start < end_slot:
                    self._world.incident(f"partitions {below} and {group} both own {slots.start}")
                end_slot, below = slots.stop, group

    def check_rows(self, group: int, store: Store, where: str) -> None:
        slots = self._slots_of(group, store)
        for key, _ in store.scan(b"", b"\xff"):
            if key[0] in BY_ID and (slot := slot_of_row(key)) is not None and slot not in slots:
                self._world.incident(f"{where} holds {key!r}, whose slot it does not own")

    def at_rest(self) -> Owners:
        """What the partitions' states claim and hold, once no replica is behind."""
        slots, tasks = [], []
        for group in self._world.map.partitions:
            node = self._world.holders(group)[0].node
            assert node is not None
            store = node.replicas.groups[group].store
            claimed = self._slots_of(group, store)
            slots.append((group, claimed.start, claimed.stop))
            rows = store.scan(keys.TASKS, keys.end_of(keys.TASKS))
            tasks += [key.rpartition(b"\0")[2].decode() for key, _ in rows]
        return Owners("the stored states", tuple(slots), tuple(tasks))

    def _slots_of(self, group: int, store: Store) -> range:
        if split := read_split(store, keys.LAST_SPLIT):
            return range(split.first_slot, split.middle_slot)
        self._world.refresh_map()
        return _first_slots(self._world, self._world.map, group)


def _first_slots(world: World, cluster_map: ClusterMap, group: int) -> range:
    """The slots that a partition had when it began."""
    for split in cluster_map.splits or ():
        if split.child == group:
            return range(split.middle_slot, split.end_slot)
    placement = world.founding_map.placements[group]
    return range(placement.first_slot, placement.end_slot)
