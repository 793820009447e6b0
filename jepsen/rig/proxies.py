"""A loopback TCP proxy for each ordered pair of processes, to cut the network without root."""

import asyncio
import socket
import struct
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from raftsched.addresses import LOOPBACK

T = TypeVar("T")
Pair = tuple[str, str]  # The names of the side that connects and of the side that listens.

_CHUNK_BYTES = 256 * 1024
_LINGER_NOT = struct.pack("ii", 1, 0)


class _Link:
    """One proxy. When cut, it silently holds bytes back, like a network that drops packets."""

    def __init__(self, target_port: int) -> None:
        self._target_port = target_port
        self.is_whole = asyncio.Event()
        self.is_whole.set()
        self.delay_s = 0.0
        self.hindered_bytes = 0
        self.writers: set[asyncio.StreamWriter] = set()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ends = {writer}
        self.writers.add(writer)
        try:
            # A cancelled connection handler makes asyncio log an error.
            with suppress(OSError, asyncio.CancelledError):
                first = await self._take(reader)
                far_reader, far_writer = await asyncio.open_connection(LOOPBACK, self._target_port)
                ends.add(far_writer)
                far_writer.write(first)
                await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))
        finally:
            self.writers.discard(writer)
            for end in ends:
                end.transport.abort()

    def reset(self) -> int:
        writers = [writer for writer in self.writers if not writer.is_closing()]
        for writer in writers:
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_NOT)
            writer.transport.abort()
        return len(writers)

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await self._take(reader):
                writer.write(data)
                await writer.drain()
        writer.close()

    async def _take(self, reader: asyncio.StreamReader) -> bytes:
        """Read the next bytes, or b"" at the end of the stream. A cut link delays the end too."""
        try:
            data = await reader.read(_CHUNK_BYTES)
        except OSError:
            data = b""
        if self.delay_s or not self.is_whole.is_set():
            self.hindered_bytes += len(data)
            await asyncio.sleep(self.delay_s)
            await self.is_whole.wait()
        return data


class Proxies:
    """All of a run's proxies, on a thread of their own. Any other thread may call the methods."""

    def __init__(self) -> None:
        self._links: dict[Pair, _Link] = {}
        self._servers: list[asyncio.Server] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxies", daemon=True)
        self._thread.start()

    @property
    def pairs(self) -> list[Pair]:
        return list(self._links)

    @property
    def hindered_bytes(self) -> int:
        return sum(link.hindered_bytes for link in self._links.values())

    def add(self, pair: Pair, target_port: int) -> str:
        """Add a proxy to a local port, and return the proxy's address."""
        link = self._links[pair] = _Link(target_port)
        server = self._run(asyncio.start_server(link.serve, LOOPBACK, 0))
        self._servers.append(server)
        return f"{LOOPBACK}:{server.sockets[0].getsockname()[1]}"

    def cut(self, pairs: Iterable[Pair]) -> None:
        def cut_all() -> None:
            for pair in pairs:
                self._links[pair].is_whole.clear()

        self._on_loop(cut_all)

    def delay(self, pair: Pair, delay_s: float) -> None:
        self._links[pair].delay_s = delay_s

    def reset(self, pairs: Iterable[Pair]) -> int:
        """Returns how many connections were reset."""
        return self._on_loop(lambda: sum(self._links[pair].reset() for pair in pairs))

    def heal(self) -> int:
        """End all cuts and delays, and return how many bytes were held back since the last heal."""

        def heal_all() -> int:
            hindered_bytes = self.hindered_bytes
            for link in self._links.values():
                link.is_whole.set()
                link.delay_s = link.hindered_bytes = 0
            return hindered_bytes

        return self._on_loop(heal_all)

    def close(self) -> None:
        async def close_all() -> None:
            for server in self._servers:
                server.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self._run(close_all())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _on_loop(self, function: Callable[[], T]) -> T:
        async def call() -> T:
            return function()

        return self._run(call())

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
