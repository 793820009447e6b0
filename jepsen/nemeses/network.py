"""Network faults: partitions, delay and connection resets, all made by the rig's proxies."""

from collections.abc import Sequence

from jepsen.nemeses.nemesis import Injection, Nemesis, Target, names
from jepsen.rig.arguments import LEASE_S
from jepsen.rig.cluster import WORKERS, Node
from jepsen.rig.proxies import Pair


def _from_to(sources: Sequence[Node], targets: Sequence[Node]) -> list[Pair]:
    return [(source.name, target.name) for source in sources for target in targets]


def _others(injection: Injection, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in injection.cluster.nodes if node not in nodes]


def _cut(injection: Injection, pairs: list[Pair]) -> None:
    injection.cluster.proxies.cut(pairs)
    injection.hold(LEASE_S + 1, 7)
    _note_held(injection, injection.cluster.proxies.heal())


def _note_held(injection: Injection, held_bytes: int) -> None:
    if held_bytes:
        injection.evidence = f"the proxies held back {held_bytes} bytes"


def _split(injection: Injection, side: list[Node], other: list[Node] | None = None) -> None:
    other = other or _others(injection, side)
    injection.detail = f"{names(side)} apart from {names(other)}"
    _cut(injection, _from_to(side, other) + _from_to(other, side))


def _bridge(injection: Injection) -> None:
    """Two sides reach each other only through the node between them."""
    side = injection.minority()
    _split(injection, side, injection.random.sample(_others(injection, side), len(side)))


def _one_way(injection: Injection) -> None:
    side = injection.minority()
    sources, targets = injection.random.sample([side, _others(injection, side)], 2)
    injection.detail = f"nothing from {names(sources)} reaches {names(targets)}"
    _cut(injection, _from_to(sources, targets))


def _cut_off_workers(injection: Injection) -> None:
    nodes = injection.random.choice([injection.cluster.nodes, injection.majority()])
    injection.detail = f"the workers apart from {names(nodes)}"
    _cut(injection, [(WORKERS, node.name) for node in nodes])


def _flap(injection: Injection) -> None:
    flaps, held_bytes = injection.random.randint(3, 6), 0
    injection.detail = f"{flaps} short splits"
    for _ in range(flaps):
        side = injection.minority()
        other = _others(injection, side)
        injection.cluster.proxies.cut(_from_to(side, other) + _from_to(other, side))
        injection.hold(0.2, 1.8)
        held_bytes += injection.cluster.proxies.heal()
        injection.hold(0, 0.4)
    _note_held(injection, held_bytes)


def _delay(injection: Injection) -> None:
    longest_s = injection.random.choice([0.02, 0.1, 0.4])
    injection.detail = f"each link by up to {longest_s * 1000:.0f} ms"
    for pair in injection.cluster.proxies.pairs:
        injection.cluster.proxies.delay(pair, injection.random.uniform(0, longest_s))
    injection.hold()
    _note_held(injection, injection.cluster.proxies.heal())


def _reset(injection: Injection) -> None:
    pairs, rounds, resets = injection.cluster.proxies.pairs, injection.random.randint(5, 15), 0
    injection.detail = f"half of the links, {rounds} times"
    for _ in range(rounds):
        injection.hold(0.05, 0.5)
        resets += injection.cluster.proxies.reset(injection.random.sample(pairs, len(pairs) // 2))
    if resets:
        injection.evidence = f"{resets} connections were reset"


NEMESES = [
    Nemesis("partition-leader", Target.NETWORK, lambda t: _split(t, [t.cluster.leader()])),
    Nemesis(
        "partition-halves",
        Target.NETWORK,
        lambda injection: _split(injection, injection.majority()),
    ),
    Nemesis("partition-one-way", Target.NETWORK, _one_way),
    Nemesis("partition-bridge", Target.NETWORK, _bridge),
    Nemesis("partition-flapping", Target.NETWORK, _flap),
    Nemesis("partition-workers", Target.NETWORK, _cut_off_workers),
    Nemesis("delay", Target.NETWORK, _delay),
    Nemesis("reset", Target.NETWORK, _reset),
]
