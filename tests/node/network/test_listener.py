import asyncio
import errno
import socket

from raftsched.addresses import Address
from raftsched.local_cluster import free_port
from raftsched.node.network.listener import Listener


def test_localhost_is_served_where_ipv6_is_turned_off(monkeypatch):
    port, create_server = free_port(), socket.create_server
    places = {socket.AF_INET: ("127.0.0.1", port), socket.AF_INET6: ("::1", port, 0, 0)}
    found = [(family, socket.SOCK_STREAM, 0, "", place) for family, place in places.items()]

    def without_ipv6(place, *, family, **options):
        if family == socket.AF_INET6:
            raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
        return create_server(place, family=family, **options)

    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: found)
    monkeypatch.setattr(socket, "create_server", without_ipv6)

    async def main():
        ended = asyncio.Event()

        class Served(asyncio.Protocol):
            def connection_lost(self, _):
                ended.set()

        listener = Listener(Served, lambda: None, 1)
        await listener.start(Address("localhost", port))
        with socket.socket() as caller:
            caller.connect(places[socket.AF_INET])
        await asyncio.wait_for(ended.wait(), 30)
        listener.close()

    asyncio.run(main())
