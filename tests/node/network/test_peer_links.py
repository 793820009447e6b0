"""Who gets a link on a peer port that has TLS. The sockets are real, on loopback."""

import asyncio
import functools
import ssl
from datetime import UTC, datetime, timedelta
from random import Random
from types import SimpleNamespace

import pytest
import uvloop

from raftsched.addresses import LOOPBACK, Address
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Bundle, Holder
from raftsched.errors import FailedPrecondition, RaftschedError, Unavailable
from raftsched.local_cluster import free_port
from raftsched.node.environment import Greeting
from raftsched.node.network.certificate import NodeCertificate
from raftsched.node.network.tcp import MAX_UNSENT_BYTES, PeerListener, TcpNetwork
from raftsched.server import SystemClock
from raftsched.storage.interface import FORMAT_VERSION

NOW, DAY = datetime.now(UTC), timedelta(days=1)
OURS, THEIRS = (Authority.create(NOW, DAY) for _ in range(2))
HELLO = Greeting(FORMAT_VERSION, 1, "", "a:1", "a:2", "zone")


class Port:
    """A listener, with a stand-in for the node behind it."""

    def __init__(self, directory):
        self.directory, self.greeted, self.frames = directory, [], asyncio.Queue()
        self.address = Address(LOOPBACK, free_port())
        self.listener = None

    async def open(self, certificate):
        self.listener = PeerListener(self, self.address, certificate)
        await self.listener.start()

    def certificate(self, name, authority=OURS, trusted=None):
        issued = authority.issue(Holder.NODE, name, [], NOW, DAY)
        Bundle(issued.chain, issued.key, trusted or authority.trusted).write(self.directory / name)
        return NodeCertificate(self.directory / name, SystemClock())

    def dial(self, certificate):
        return TcpNetwork(certificate).connect(str(self.address), HELLO)

    def greeting(self):
        return HELLO._replace(node_id=2)

    def accept(self, greeting):
        self.greeted.append(greeting)
        return SimpleNamespace(
            receive=self.frames.put_nowait, close=lambda: self.frames.put_nowait(None)
        )


def on_port(test):
    async def main(port, errors):
        asyncio.get_running_loop().set_exception_handler(lambda _, it: errors.append(it))
        try:
            await test(port)
        finally:
            port.listener.close()

    @functools.wraps(test, assigned=["__name__", "__doc__"])
    def run(tmp_path, caplog):
        uvloop.run(main(Port(tmp_path), errors := []))
        assert errors == []
        assert [each for each in caplog.records if each.levelname == "ERROR"] == []

    del run.__wrapped__
    return run


def presenting(directory, bundle=None):
    """Dials with any certificate or none, and trusts whoever answers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if bundle is not None:
        bundle.write(directory)
        context.load_cert_chain(directory / "tls.crt", directory / "tls.key")
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(directory.parent / "server" / "ca.crt")
    return SimpleNamespace(dialling=context)


@on_port
async def test_only_a_node_of_the_same_authority_gets_a_link(port):
    await port.open(port.certificate("server"))
    operator = presenting(port.directory / "x", OURS.issue(Holder.OPERATOR, "ada", [], NOW, DAY))
    with pytest.raises(FailedPrecondition, match="takes a node's certificate"):
        await port.dial(operator)
    for stranger in (
        None,
        presenting(port.directory / "x"),
        presenting(port.directory / "x", THEIRS.issue(Holder.NODE, "node", [], NOW, DAY)),
        presenting(port.directory / "x", OURS.issue(Holder.NODE, "node", [], NOW - 2 * DAY, DAY)),
    ):
        with pytest.raises(RaftschedError):
            await port.dial(stranger)
    assert port.greeted == []

    link = await port.dial(port.certificate("peer"))
    link.send(frame := Random(1).randbytes(3_000_000))
    assert (await port.frames.get(), port.greeted) == (frame, [HELLO])
    link.close()


@on_port
async def test_a_node_does_not_greet_a_port_of_another_authority(port):
    await port.open(port.certificate("server", THEIRS, [*OURS.trusted, *THEIRS.trusted]))
    with pytest.raises(FailedPrecondition, match="is not trusted here"):
        await port.dial(port.certificate("peer"))
    assert port.greeted == []


@on_port
async def test_a_node_says_that_its_peer_has_no_tls(port):
    await port.open(None)
    with pytest.raises(FailedPrecondition, match="has no TLS"):
        await port.dial(port.certificate("peer"))


@on_port
async def test_links_outlast_a_renewal_but_not_their_authority(port):
    both = [*OURS.trusted, *THEIRS.trusted]
    await port.open(served := port.certificate("server"))
    link = await port.dial(old := port.certificate("old", OURS, both))

    async def renew(*arguments):
        replaced = served.bundle
        port.certificate("server", *arguments)
        served._reload()
        await port.listener.renew(replaced)

    await renew(THEIRS, both)
    link.send(b"still up")
    assert await port.frames.get() == b"still up"
    await renew(THEIRS)
    assert await port.frames.get() is None
    with pytest.raises(Unavailable):
        await port.dial(old)
    (await port.dial(port.certificate("new", THEIRS))).close()
    link.close()


@on_port
async def test_noise_on_a_peer_port_only_ends_its_connection(port):
    await port.open(None)
    random = Random(1)
    for _ in range(200):
        noise = random.randbytes(random.choice([0, 3, 40]))
        size = random.choice([len(noise), len(noise), 2**32 - 1]).to_bytes(4)
        reader, writer = await asyncio.open_connection(*port.address)
        writer.write(random.choice([b"", b"raftpeer", b"raftpeer" + bytes(4)]) + size + noise)
        writer.write_eof()
        await asyncio.gather(reader.read(), return_exceptions=True)
        writer.close()
    link = await port.dial(None)
    assert link.greeting.node_id == 2
    link.close()


@on_port
async def test_frames_arrive_whole_however_they_are_cut(port):
    await port.open(None)
    link, random = await port.dial(None), Random(1)
    frames = [random.randbytes(random.choice([0, 1, 5, 300])) for _ in range(100)]
    stream = b"".join(len(frame).to_bytes(4) + frame for frame in frames)
    while stream:
        size = random.choice([1, 3, 700])
        link.connection.transport.write(stream[:size])
        stream = stream[size:]
        await asyncio.sleep(0)
    assert [await port.frames.get() for _ in frames] == frames
    link.close()


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_link_breaks_before_it_holds_too_much_for_a_peer_that_does_not_read(
    has_tls, tmp_path, caplog
):
    @on_port
    async def check(port):
        await port.open(port.certificate("server") if has_tls else None)
        link, frame = await port.dial(port.certificate("peer") if has_tls else None), bytes(2**21)
        with pytest.raises(Unavailable):
            # The peer shares this event loop, so it reads nothing meanwhile.
            for _ in range(2 * MAX_UNSENT_BYTES // len(frame)):
                link.send(frame)
        link.close()

    check(tmp_path, caplog)


@on_port
async def test_a_node_stops_quietly_while_a_peer_does_not_answer_the_close(port):
    await port.open(port.certificate("server"))
    port.link = await port.dial(port.certificate("peer"))
    port.link.connection.transport.pause_reading()
