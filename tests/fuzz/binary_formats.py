"""Fuzz targets for links between nodes and for backups. The examples come from a virtual cluster.

Each input gets a right checksum, since a wrong one would keep it from the parser.
"""

import asyncio
import gzip
import hashlib
import struct
import zlib
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

from google.protobuf.timestamp_pb2 import Timestamp
from msgspec import json, msgpack

from raftsched import limits
from raftsched.client.backup import files
from raftsched.client.values.times import set_instant
from raftsched.core.backup import blocks
from raftsched.errors import InvalidArgument
from raftsched.internal.v1.peer_pb2 import Greeting
from raftsched.node.network import peers, tcp
from raftsched.node.recovery.restorer import Restorer, without_tokens
from tests.gateway.rig import Worker, on_cluster


@cache
def recording():
    """A node's environment and identity, frames that were sent, and the blocks of a backup."""
    seen, receive = SimpleNamespace(frames={}, blocks=[]), peers._Receiver.receive

    def overhear(receiver, frame):
        seen.frames[len(frame) // 8] = frame[:-4]  # Frames of one size are much alike.
        receive(receiver, frame)

    @on_cluster(partitions=2)
    async def record(rig):
        Worker(rig, finishes=True)
        await rig.submit_all(["a", "b", "c"], options={"labels": {"user": "7"}})
        await rig.call("UpdateQueueSettings", rig.machines[1], name="q", settings={"weight": 2})
        await rig.reaches("a", "SUCCEEDED")
        for snapshot in (await rig.call("BeginBackup")).snapshots:
            seen.blocks.append((await rig.call("ReadBlock", snapshot_id=snapshot.id)).block.data)
        node, other = (machine.node for machine in rig.machines[:2])
        seen.env, seen.identity, seen.greeting = node.env, node.identity, other.peers.greeting()

    with patch.object(peers._Receiver, "receive", overhear):
        record()
    return seen


def frames():
    return list(recording().frames.values())


def read_frame(data):
    seen, messages = recording(), []
    node = peers.Peers(seen.env, seen.identity, SimpleNamespace(spawn=lambda dial: dial.close()))
    node.on_message = lambda _, message: messages.append(message)
    node.accept(seen.greeting).receive(peers.sealed(data))
    msgpack.encode(messages)  # A leader puts the commands among them in its log.


def links():
    def sized(message):
        return len(message).to_bytes(4) + message

    greeting = Greeting(**recording().greeting._asdict()).SerializeToString()
    refusal = Greeting(refusal="no", refusal_reason="REMOVED").SerializeToString()
    rest = sized(b"one") + sized(b"") + sized(b"three" * 9)
    return [b"raftpeer" + sized(greeting) + rest, b"raftpeer" + sized(refusal)]


def read_link(data):
    """What is received must not depend on how TCP cuts the bytes up."""

    async def receive(step):
        closed, received, connection = [], [], tcp._Connection()
        connection.connection_made(
            SimpleNamespace(close=lambda: closed.append(True), is_closing=lambda: bool(closed))
        )
        at = 0
        while not connection._greeting.done():
            if at == len(data):
                raise InvalidArgument("the greeting is incomplete")
            connection.data_received(data[at : (at := at + 1)])
        await connection.read_greeting()
        connection.receiver = SimpleNamespace(receive=received.append)
        for start in range(at, len(data), step):
            connection.data_received(data[start : start + step])
        return received, bool(closed)

    async def compare():
        assert await receive(Random(data).randrange(1, 9)) == await receive(len(data) + 1)

    asyncio.run(compare())


def manifests():
    time, half = datetime(2030, 1, 31, tzinfo=UTC), limits.SLOTS // 2
    slots = (0, 0), (0, half - 1), (half, limits.SLOTS - 1)
    groups = [files.BackedUpGroup(id, time, *each, 0) for id, each in enumerate(slots)]
    return [json.encode(files.Backup(files.FORMAT, "b1", "c1", 2, groups))]


def read_manifest(data):
    backup = verify({files.MANIFEST: data})
    # A restore must be able to send all that it has verified, or it would fail halfway.
    for group in backup.groups:
        try:
            set_instant(Timestamp(), group.take_time, "take_time")
        except InvalidArgument as late:
            raise AssertionError(late) from None
        assert 0 <= group.first_slot < limits.SLOTS
    assert backup.take_time and 0 <= backup.state_format < 2**31


def groups():
    return [struct.pack(">II", len(each), zlib.crc32(each)) + each for each in (b"\x90", b"a" * 40)]


def read_group(data):
    [manifest] = manifests()
    manifest = manifest.replace(b'"blocks":0', b'"blocks":1', 1)
    content = bytearray(gzip.compress(data, mtime=0))
    if (random := Random(data)).random() < 0.3 and data not in groups():
        content[random.randrange(len(content))] = random.randrange(256)
    verify({files.MANIFEST: manifest, files.group_file(0): content})


def verify(contents):
    contents = {files.group_file(group): b"" for group in range(3)} | contents
    sums = (f"{hashlib.sha256(each).hexdigest()}  {name}\n" for name, each in contents.items())
    with TemporaryDirectory() as directory:
        for name, content in (contents | {files.CHECKSUMS: "".join(sums).encode()}).items():
            Path(directory, name).write_bytes(content)
        return files.verify_backup(directory)


def blocks_of_backup():
    return recording().blocks


def read_block(data):
    placement = SimpleNamespace(first_slot=0, end_slot=limits.SLOTS)
    restorer = SimpleNamespace(_placement=placement, group=SimpleNamespace(id=1))
    Restorer._require_own(restorer, items := blocks.decode(data))
    assert set(blocks.decode(without_tokens(data))) <= set(items)
