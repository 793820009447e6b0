"""A node's clock, disk, network and options. Tests pass in simulated ones to use virtual time."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple, Protocol

from raftsched.consensus import Timeouts
from raftsched.core.catalog.cluster_map import NodeId
from raftsched.limits import MIB, MILLISECOND_US
from raftsched.node.network.certificate import NodeCertificate
from raftsched.storage.interface import KNOWN_FORMATS, Disk
from raftsched.timing.clock import Clock


class Greeting(NamedTuple):
    """What a node says about itself when a link opens."""

    format_version: int
    node_id: NodeId
    cluster_id: str
    address: str
    peer_address: str
    zone: str
    oldest_format_version: int = 1
    gateway_only: bool = False
    run_id: int = 0
    uptime_us: int = 0


class LinkSender(Protocol):
    """The sending end of a link. Frames arrive in order, until it breaks."""

    greeting: Greeting  # of the node at the other end

    def send(self, frame: bytes) -> None:
        """Never waits. Raises Unavailable once the link is broken, or has too much to send."""

    def close(self) -> None: ...


class LinkReceiver(Protocol):
    """The receiving end of a link."""

    def receive(self, frame: bytes) -> None:
        """Raises a RaftschedError to have the link closed."""

    def close(self) -> None: ...


class Network(Protocol):
    async def connect(self, peer_address: str, greeting: Greeting) -> LinkSender:
        """Raises a RaftschedError if nobody answers, or the greeting is refused."""


# Makes an HTTP POST, given a URL, headers and a body. Raises Unavailable unless that succeeds.
Post = Callable[[str, Mapping[str, str], bytes], Awaitable[None]]


@dataclass(frozen=True)
class Tuning:
    timeouts: Timeouts = field(default_factory=Timeouts)
    # Leases are committed up to this far ahead, which hides the Raft round trip.
    # The gateway holds each task back until it is due.
    lead_us: int = 50 * MILLISECOND_US
    # The Raft logs are trimmed to about this size in all, but for what a follower still needs.
    log_bytes: int = 48 * MIB
    log_entries: int = 10_000  # for each group
    wheel_timers: int = 20_000  # for each partition
    # A new leader gives workers this long to find it before it starts a broadcast.
    roll_call_s: float = 3
    scrub_rest_s: float = 20  # The least time between two readings of a replica's files.


@dataclass(frozen=True)
class Environment:
    address: str
    peer_address: str
    zone: str
    join: tuple[str, ...]
    clock: Clock
    random: Random
    network: Network
    disk: Disk
    post: Post
    tuning: Tuning = field(default_factory=Tuning)
    gateway_only: bool = False
    formats: range = KNOWN_FORMATS
    min_free_bytes: int | None = None  # None derives it from the disk's size.
    certificate: NodeCertificate | None = None  # With one, every call needs a token.
    # Under `serve --processes`, the peer addresses of all the processes, this one included.
    service: tuple[str, ...] = ()
