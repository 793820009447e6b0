"""A simulated network. As with TCP, a link may delay frames or break, but keeps their order."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from raftsched.errors import RaftschedError, Unavailable
from raftsched.node.environment import Greeting, LinkReceiver, LinkSender
from raftsched.node.network.peers import Peers
from raftsched.testing.virtual_loop import VirtualLoop, running_loop


class VirtualNetwork:
    """Links between the nodes in one process, with delays and faults that a test controls.

    Nodes are named by their peer addresses, and a route is a (from, to) pair of them.
    """

    def __init__(self, delay_s: Callable[[], float] = lambda: 0.001) -> None:
        self.delay_s = delay_s
        self.extra_delay_s: dict[str, float] = {}  # of the frames to and from a node
        self.listeners: dict[str, Peers] = {}
        self.blocked: Counter[tuple[str, str]] = Counter()
        self.frames_held_back = 0
        self.links: dict[_Link, None] = {}

    async def connect(self, peer_address: str, greeting: Greeting) -> LinkSender:
        await asyncio.sleep(2 * self.delay_s())
        route = greeting.peer_address, peer_address
        listener, loop = self.listeners.get(peer_address), running_loop()
        if listener is None or route in self.blocked or loop.is_frozen(peer_address):
            raise Unavailable("no answer")
        receiver = loop.within(peer_address, listener.accept, greeting)
        link = _Link(self, loop, route, receiver, listener.greeting())
        self.links[link] = None
        return link

    def block(self, source: str, target: str) -> None:
        """Silently hold back frames from `source` to `target`, until every block is lifted."""
        self.blocked[source, target] += 1

    def unblock(self, source: str, target: str) -> None:
        self.blocked -= Counter([(source, target)])
        for link in [link for link in self.links if link.route == (source, target)]:
            link.deliver()

    def heal(self) -> None:
        self.blocked.clear()
        for link in list(self.links):
            link.deliver()

    def reset(self, address: str) -> None:
        """Break every link to and from a node. What was on its way is lost."""
        for link in [link for link in self.links if address in link.route]:
            link.break_off()

    def hang_up(self, address: str) -> None:
        """Close the links of a node whose process has ended. What it already sent still arrives."""
        self.listeners.pop(address, None)
        for link in list(self.links):
            if link.route[0] == address:
                link.close()
            elif link.route[1] == address:
                link.receiver = None
                if link.route not in self.blocked:
                    link.break_off()


@dataclass(eq=False)
class _Link:
    network: VirtualNetwork
    loop: VirtualLoop
    route: tuple[str, str]
    receiver: LinkReceiver | None
    greeting: Greeting

    def __post_init__(self) -> None:
        self._frames: deque[tuple[float, bytes | None]] = deque()  # None is the sender's close
        self._is_open = True

    def send(self, frame: bytes) -> None:
        if not self._is_open:
            raise Unavailable("the link broke")
        self._queue(frame)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._queue(None)

    def break_off(self) -> None:
        self._is_open = False
        self._frames.clear()
        self.network.links.pop(self, None)
        if self.receiver is not None:
            receiver, self.receiver = self.receiver, None
            self._at_target(receiver.close)

    def deliver(self) -> None:
        self._at_target(self._deliver)

    def _at_target(self, work: Callable[[], None]) -> None:
        """Run `work` as the receiving node: now, or when that node thaws."""
        loop, target = self.loop, self.route[1]
        if loop.is_frozen(target):
            loop.within(target, loop.call_soon, work)
        else:
            loop.within(target, work)

    def _deliver(self) -> None:
        now = self.loop.time() + 1e-6
        while self._frames and self._frames[0][0] <= now and self.route not in self.network.blocked:
            frame = self._frames.popleft()[1]
            if frame is None or self.receiver is None:
                self.break_off()
                return
            try:
                self.receiver.receive(frame)
            except RaftschedError:
                self.break_off()

    def _queue(self, frame: bytes | None) -> None:
        arrival = self.loop.time() + self.network.delay_s()
        arrival += sum(self.network.extra_delay_s.get(end, 0) for end in self.route)
        self._frames.append((arrival, frame))
        self.network.frames_held_back += self.route in self.network.blocked
        self.loop.within(self.route[1], self.loop.call_at, arrival, self._deliver)
