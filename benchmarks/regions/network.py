"""Network namespaces that are joined by links with a fixed delay.

Each namespace has one TUN device, and a router process carries the IP packets between them. So
TCP's handshakes and windows meet the delay too, and the kernel needs no `netem`.
"""

import asyncio
import fcntl
import multiprocessing
import os
import socket
import struct
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

TUN = Path("/dev/net/tun")
# From linux/if_tun.h: a device of bare IP packets.
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_MTU = 1500
_QUEUE_PACKETS = 10_000
_DESTINATION = slice(16, 20)  # in an IPv4 header

RoundTrips = Mapping[frozenset[str], float]  # in seconds, for each pair of addresses


class Region(NamedTuple):
    address: str
    prefix: list[str]  # runs a command in the region


@contextmanager
def regions(addresses: Sequence[str], round_trips_s: RoundTrips) -> Iterator[list[Region]]:
    """The first region is the caller's own namespace, which must be a new and empty one."""
    with ExitStack() as stack:
        made, devices = [], {}
        for number, address in enumerate(addresses):
            pid = stack.enter_context(_namespace()) if number else os.getpid()
            made.append(Region(address, ["nsenter", f"--target={pid}", "--net"]))
            devices[address] = stack.enter_context(_device(f"region{number}", pid, made[-1]))
        router = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(_route(devices, round_trips_s))
        )
        router.start()
        stack.callback(router.kill)
        yield made


@contextmanager
def _namespace() -> Iterator[int]:
    command = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        yield holder.pid


@contextmanager
def _device(name: str, pid: int, region: Region) -> Iterator[int]:
    with TUN.open("r+b", buffering=0) as device:
        fcntl.ioctl(
            device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI)
        )
        subprocess.run(["ip", "link", "set", name, "netns", str(pid)], check=True)
        for command in (
            "link set lo up",
            f"address add {region.address}/24 dev {name}",
            f"link set {name} mtu {_MTU} txqueuelen {_QUEUE_PACKETS} up",
        ):
            subprocess.run([*region.prefix, "ip", *command.split()], check=True)
        yield device.fileno()


async def _route(devices: Mapping[str, int], round_trips_s: RoundTrips) -> None:
    loop = asyncio.get_running_loop()

    def forward(source: str) -> None:
        packet = os.read(devices[source], _MTU)
        destination = socket.inet_ntoa(packet[_DESTINATION])
        if (round_trip_s := round_trips_s.get(frozenset((source, destination)))) is not None:
            loop.call_later(round_trip_s / 2, os.write, devices[destination], packet)

    for address, device in devices.items():
        loop.add_reader(device, forward, address)
    # Ending with its parent lets the namespaces go, even if that is killed.
    parent, ended = multiprocessing.parent_process(), asyncio.Event()
    assert parent is not None
    loop.add_reader(parent.sentinel, ended.set)
    await ended.wait()
