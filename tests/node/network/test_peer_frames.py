"""Seeded noise on the links between nodes."""

import asyncio
from contextlib import suppress
from random import Random

import pytest
from msgspec import msgpack

from raftsched.errors import RaftschedError
from raftsched.node.network import peers
from tests.gateway.rig import Worker, on_cluster

ODD_VALUES = [None, 0, -1, 2**63, 1.5, True, "", "~\0", b"", b"\xff", [], [[]], {}, {0: 0}]


def damaged(frame, random):
    place = random.randrange(len(frame))
    noise = bytes([frame[place] ^ random.randrange(1, 256)]) + random.randbytes(random.randrange(3))
    return frame[:place] + noise + random.choice([b"", frame[place + len(noise) :]])


def reshaped(value, random):
    if random.random() < 0.03:
        return random.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: reshaped(each, random) for key, each in value.items()}
    return [reshaped(each, random) for each in value] if isinstance(value, list) else value


async def all_is_well(rig, count):
    async def all_are_linked():
        ids = [machine.node.identity.node for machine in rig.running]
        return all(machine.node.peers.is_reachable(n) for machine in rig.running for n in ids)

    # A majority makes the cluster available, but comparing the replicas takes every link.
    await rig.until(all_are_linked)
    await rig.until(rig.is_available)
    await rig.submit_all(ids := [f"after{number}" for number in range(count)])
    for task_id in ids:
        await rig.reaches(task_id, "SUCCEEDED")
    assert await rig.replicas_agree()


@pytest.mark.parametrize("seed", range(3))
@on_cluster()
async def test_damaged_frames_between_members_only_cost_their_links(rig, seed, monkeypatch):
    random, receive, spoiled = Random(seed), peers._Receiver.receive, []

    def receive_with_noise(receiver, frame):
        if random.random() < 0.03:
            spoiled.append(frame := damaged(frame, random))
        receive(receiver, frame)

    Worker(rig, finishes=True)
    with monkeypatch.context() as patched:
        patched.setattr(peers._Receiver, "receive", receive_with_noise)
        for number in range(150):
            with suppress(RaftschedError):
                await rig.submit(f"t{number}", timeout_s=0.3, payload=bytes(200))
            await asyncio.sleep(0.05)

    assert len(spoiled) > 50
    await all_is_well(rig, 10)


@pytest.mark.parametrize("seed", range(3))
@on_cluster()
async def test_no_frame_from_outside_the_cluster_stops_a_partition(rig, seed, monkeypatch):
    random, receive, heard = Random(seed), peers._Receiver.receive, []

    def overhear(receiver, frame):
        heard.append(msgpack.decode(frame[:-4]))
        receive(receiver, frame)

    Worker(rig, finishes=True)
    with monkeypatch.context() as patched:
        patched.setattr(peers._Receiver, "receive", overhear)
        await rig.submit_all([f"t{number}" for number in range(20)])
        await rig.call("UpdateQueueSettings", rig.machines[1], name="q", settings={"weight": 2})
        assert await rig.replicas_agree()

    taken, target = 0, rig.machines[0].node.peers
    stranger = target.greeting()._replace(node_id=7, cluster_id="", peer_address="stranger")
    for _ in range(1500):
        _, wall_us, messages = random.choice(heard)
        frame = msgpack.encode(["", wall_us, reshaped(messages, random)])
        with suppress(RaftschedError):
            target.accept(stranger).receive(peers.sealed(frame))
            taken += 1
        await asyncio.sleep(0.001)

    assert 100 < taken < 1500
    await all_is_well(rig, 10)
