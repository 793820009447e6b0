"""What a commit costs, counted on virtual time, and the order in which a round does its work."""

import asyncio
import threading
from collections import Counter
from contextlib import closing

from raftsched.core.tasks.commands import Submit
from raftsched.node.network import peers
from raftsched.storage.memory import LOG, MemoryStore
from raftsched.storage.rocks import LogStore
from tests.gateway.rig import on_cluster


def record(monkeypatch, events, owner, method, name):
    original = getattr(owner, method)

    def recorded(*arguments):
        events.append(name)
        return original(*arguments)

    monkeypatch.setattr(owner, method, recorded)


def commit(group):
    return group.duties.proposals.commit(Submit("default", "", "request", [], []))


@on_cluster(partitions=1)
async def test_a_commit_costs_three_frames_and_two_syncs(rig, monkeypatch):
    await asyncio.sleep(3)
    group, events = rig.leader_of(1).node.replicas.groups[1], []
    record(monkeypatch, events, peers._Receiver, "receive", "frame")
    record(monkeypatch, events, MemoryStore, "begin_sync", "sync")
    for _ in range(200):
        await commit(group)
    # The rest is heartbeats, and the spare's batches.
    counts = Counter(events)
    assert 3 <= counts["frame"] / 200 < 3.5
    assert 2 <= counts["sync"] / 200 < 2.2


@on_cluster(nodes=3, partitions=6)
async def test_groups_share_their_frames_and_then_one_write_and_sync(rig, monkeypatch):
    await asyncio.sleep(3)
    machine, events = rig.leader_of(1), []
    led = [group for group in machine.node.replicas.groups.values() if group.id and group.duties]
    assert len(led) == 2
    for peer in machine.node.peers.known.values():
        record(monkeypatch, events, peer.outgoing.sender, "send", "frame")
    record(monkeypatch, events, machine.disk.stores[LOG], "write", "write")
    record(monkeypatch, events, machine.disk.stores[LOG], "begin_sync", "sync")
    await asyncio.gather(*map(commit, led))
    assert events[:4] == ["frame", "frame", "write", "sync"]


@on_cluster(partitions=1)
async def test_a_hung_follower_costs_one_commit_a_few_milliseconds(rig):
    await asyncio.sleep(3)
    leader, loop = rig.leader_of(1), asyncio.get_running_loop()
    group = leader.node.replicas.groups[1]
    for follower in [machine for machine in rig.machines if machine is not leader] * 2:
        follower.freeze()
        began = loop.time()
        for _ in range(10):
            await commit(group)
        assert loop.time() - began < 10 * 0.002 + 0.008  # A round trip takes 2 ms.
        follower.thaw()
        await asyncio.sleep(0.25)


def test_the_event_loop_goes_on_while_a_sync_hangs(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(LogStore, "_sync", lambda _: released.wait(10))

    async def main():
        with closing(LogStore(tmp_path / "log", create=True)) as store:
            synced = asyncio.create_task(store.sync())
            await asyncio.sleep(0.01)
            assert not synced.done()
            released.set()
            await synced

    asyncio.run(main())
