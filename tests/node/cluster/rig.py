"""Changing a virtual cluster's members, and checking what must hold meanwhile."""

import asyncio
import itertools
from contextlib import asynccontextmanager

from raftsched.node.identity import node_name, node_of
from raftsched.storage.memory import LOG
from tests.gateway.rig import Worker, seconds


def id_of(machine):
    return node_name(machine.node.identity.node)


def join(rig, **traits):
    machine = rig.add_machine()
    vars(machine).update(traits)
    machine.start()
    return machine


def serving(rig):
    return [machine for machine in rig.running if not machine.node.identity.is_removed]


def stored_groups(machine):
    """Those of which its disk holds a state or any of a log."""
    log = machine.disk.stores.get(LOG)
    logged = {int.from_bytes(key[:4]) for key in (log.items if log else ())}
    return logged | set(machine.disk.stores) - {LOG}


def voters(rig, group):
    """The names of the machines that vote in it, by its leader. A dead one has none."""
    names = {machine.node.identity.node: machine.name for machine in rig.running}
    membership = rig.leader_of(group).node.replicas.groups[group].position.membership
    return sorted(names.get(node_of(voter), "") for voter in membership.voters)


async def settled(rig, within_s=60):
    """Returns the status once every node is in, nothing moves, and nothing is left over."""

    def is_settled():
        machines = serving(rig)
        maps = [machine.node.identity.cluster_map for machine in machines]
        if None in maps or len({each.version for each in maps}) > 1:
            return False
        placements, data_nodes = maps[0].placements, [m for m in machines if not m.gateway_only]
        return (
            all(machine.node.identity.node in maps[0].nodes for machine in data_nodes)
            and not any(member.standing.value == "removing" for member in maps[0].members)
            and not any(each.former for each in placements)
            and all(rig.leader_of(each.group) for each in placements)
            and all(
                stored_groups(m) == {p.group for p in placements if m.node.identity.node in p.nodes}
                for m in machines
            )
            and all(m.node.topology.statuses[m.node.identity.node].is_ready for m in machines)
        )

    await asyncio.sleep(1)
    await rig.until(is_settled, within_s)
    await asyncio.sleep(0.2)
    return await rig.status(serving(rig)[0])


@asynccontextmanager
async def under_load(rig, gap_s=0.1, late_s=1):
    """Every task that falls due within the block must run once, and on time."""
    worker = Worker(rig, finishes=True, lease_duration=seconds(10))
    ids = []

    async def submit():
        for number in itertools.count():
            ids.append(f"load{number}")
            await insist(rig, ids[-1], scheduled_time=rig.after(0.5))
            await asyncio.sleep(gap_s)

    submitting = asyncio.create_task(submit())
    try:
        yield worker
        assert not submitting.done(), submitting.exception()
        submitting.cancel()
        await rig.until(lambda: set(worker.ids) >= set(ids[:-1]), within_s=30)
        await asyncio.sleep(late_s + 0.5)  # for the last, which may or may not have been stored
        assert len(worker.ids) == len(set(worker.ids))
        assert 0 <= min(worker.lateness_us()) <= max(worker.lateness_us()) < late_s * 1e6
    finally:
        submitting.cancel()
        worker.kill()


async def insist(rig, id, **fields):
    """Submit as a client would, at one node after another."""
    for machine in itertools.cycle(rig.machines):
        try:
            return await rig.submit(id, machine, timeout_s=2, **fields)
        except Exception as error:
            if not getattr(error, "retryable", False):
                raise
            await asyncio.sleep(0.01)
    return None
