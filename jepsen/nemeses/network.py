"""Network faults: partitions, delay and connection resets, all made by the rig's proxies."""

from collections.abc import Sequence

from jepsen.nemeses.nemesis import Nemesis, Target, Trial, names
from jepsen.rig.cluster import WORKERS, Node
from jepsen.rig.orders import LEASE_S
from jepsen.rig.proxies import Pair


def _from_to(sources: Sequence[Node], targets: Sequence[Node]) -> list[Pair]:
    return [(source.name, target.name) for source in sources for target in targets]


def _others(trial: Trial, nodes: Sequence[Node]) -> list[Node]:
    return [node for node in trial.cluster.nodes if node not in nodes]


def _cut(trial: Trial, pairs: list[Pair]) -> None:
    trial.cluster.proxies.cut(pairs)
    trial.hold(LEASE_S + 1, 7)
    _note_held(trial, trial.cluster.proxies.heal())


def _note_held(trial: Trial, held_bytes: int) -> None:
    if held_bytes:
        trial.evidence = f"the proxies held back {held_bytes} bytes"


def _split(trial: Trial, side: list[Node], other: list[Node] | None = None) -> None:
    other = other or _others(trial, side)
    trial.detail = f"{names(side)} apart from {names(other)}"
    _cut(trial, _from_to(side, other) + _from_to(other, side))


def _bridge(trial: Trial) -> None:
    """Two sides reach each other only through the node between them."""
    side = trial.minority()
    _split(trial, side, trial.random.sample(_others(trial, side), len(side)))


def _one_way(trial: Trial) -> None:
    side = trial.minority()
    sources, targets = trial.random.sample([side, _others(trial, side)], 2)
    trial.detail = f"nothing from {names(sources)} reaches {names(targets)}"
    _cut(trial, _from_to(sources, targets))


def _cut_off_workers(trial: Trial) -> None:
    nodes = trial.random.choice([trial.cluster.nodes, trial.majority()])
    trial.detail = f"the workers apart from {names(nodes)}"
    _cut(trial, [(WORKERS, node.name) for node in nodes])


def _flap(trial: Trial) -> None:
    flaps, held_bytes = trial.random.randint(3, 6), 0
    trial.detail = f"{flaps} short splits"
    for _ in range(flaps):
        side = trial.minority()
        other = _others(trial, side)
        trial.cluster.proxies.cut(_from_to(side, other) + _from_to(other, side))
        trial.hold(0.2, 1.8)
        held_bytes += trial.cluster.proxies.heal()
        trial.hold(0, 0.4)
    _note_held(trial, held_bytes)


def _delay(trial: Trial) -> None:
    longest_s = trial.random.choice([0.02, 0.1, 0.4])
    trial.detail = f"each link by up to {longest_s * 1000:.0f} ms"
    for pair in trial.cluster.proxies.pairs:
        trial.cluster.proxies.delay(pair, trial.random.uniform(0, longest_s))
    trial.hold()
    _note_held(trial, trial.cluster.proxies.heal())


def _reset(trial: Trial) -> None:
    pairs, rounds, resets = trial.cluster.proxies.pairs, trial.random.randint(5, 15), 0
    trial.detail = f"half of the links, {rounds} times"
    for _ in range(rounds):
        trial.hold(0.05, 0.5)
        resets += trial.cluster.proxies.reset(trial.random.sample(pairs, len(pairs) // 2))
    if resets:
        trial.evidence = f"{resets} connections were reset"


NEMESES = [
    Nemesis("partition-leader", Target.NETWORK, lambda t: _split(t, [t.cluster.leader()])),
    Nemesis("partition-halves", Target.NETWORK, lambda trial: _split(trial, trial.majority())),
    Nemesis("partition-one-way", Target.NETWORK, _one_way),
    Nemesis("partition-bridge", Target.NETWORK, _bridge),
    Nemesis("partition-flapping", Target.NETWORK, _flap),
    Nemesis("partition-workers", Target.NETWORK, _cut_off_workers),
    Nemesis("delay", Target.NETWORK, _delay),
    Nemesis("reset", Target.NETWORK, _reset),
]
