"""`raftctl`, for a node whose links to other nodes go through a proxy that delays every byte.

The fault harness's proxies read nothing while they wait, so their delay varies up to twofold. This
one's is constant, like that of a long cable.
"""

import asyncio
import time
from contextlib import suppress
from functools import partial

from raftsched.addresses import LOOPBACK, Address
from raftsched.cli import main
from raftsched.node.environment import Greeting, LinkSender
from raftsched.node.network.tcp import TcpNetwork

DELAY_S = 0.04  # each way
_CHUNK_BYTES = 256 * 1024


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def take() -> None:
        with suppress(OSError):
            while data := await source.read(_CHUNK_BYTES):
                under_way.put_nowait((time.monotonic() + DELAY_S, data))
        under_way.put_nowait((0, b""))

    async def deliver() -> None:
        while True:
            arrival_s, data = await under_way.get()
            await asyncio.sleep(arrival_s - time.monotonic())
            if not data or sink.is_closing():
                return sink.close()
            sink.write(data)

    await asyncio.gather(take(), deliver())


async def _relay(peer: Address, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # A cancelled connection handler makes asyncio log an error.
    with suppress(OSError, asyncio.CancelledError):
        far_reader, far_writer = await asyncio.open_connection(*peer)
        await asyncio.gather(_carry(reader, far_writer), _carry(far_reader, writer))
    writer.close()


def _delay_links() -> None:
    connect, proxies = TcpNetwork.connect, dict[str, asyncio.Server]()

    async def by_proxy(self: TcpNetwork, peer_address: str, greeting: Greeting) -> LinkSender:
        if peer_address not in proxies:
            relay = partial(_relay, Address.parse(peer_address, "a peer's address"))
            proxies[peer_address] = await asyncio.start_server(relay, LOOPBACK, 0)
        port = proxies[peer_address].sockets[0].getsockname()[1]
        return await connect(self, f"{LOOPBACK}:{port}", greeting)

    TcpNetwork.connect = by_proxy  # type: ignore[method-assign]


if __name__ == "__main__":
    _delay_links()
    main(prog_name="raftctl")
