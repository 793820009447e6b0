"""Faults that kill, pause or restart the processes of nodes and workers."""

from collections.abc import Sequence

from jepsen.nemeses.nemesis import Injection, Nemesis, Target, names
from jepsen.rig.arguments import LEASE_S
from jepsen.rig.processes import Process


def _kill(injection: Injection, victims: Sequence[Process]) -> None:
    injection.detail = names(victims)
    # Pause all first. Reaping a process takes a while, and the rest must not run on meanwhile.
    for victim in victims:
        victim.pause()
    killed = [victim.kill() for victim in victims]
    if all(killed):
        injection.evidence = "ended by SIGKILL"
    injection.hold(0, 4)
    injection.cluster.start(victims)


def _pause(injection: Injection, victims: Sequence[Process]) -> None:
    injection.detail = names(victims)
    paused = [victim.pause() for victim in victims]
    if all(paused):
        injection.evidence = f"in state T for longer than the lease of {LEASE_S:g} s"
    injection.hold(LEASE_S + 1, LEASE_S + 4)
    for victim in victims:
        victim.resume()


def _restart_in_turn(injection: Injection) -> None:
    injection.detail = names(injection.cluster.nodes)
    clean = []
    for node in injection.cluster.nodes:
        clean.append(node.terminate())
        injection.cluster.start([node])
    if all(clean):
        injection.evidence = "each stopped with status 0 on SIGTERM"


def _some_workers(injection: Injection) -> list[Process]:
    workers = injection.cluster.workers
    return injection.random.sample(workers, injection.random.randint(1, len(workers)))


NEMESES = [
    Nemesis(
        "kill-leader",
        Target.NODES,
        lambda injection: _kill(injection, [injection.cluster.leader()]),
    ),
    Nemesis(
        "kill-majority", Target.NODES, lambda injection: _kill(injection, injection.majority())
    ),
    Nemesis("kill-all", Target.NODES, lambda injection: _kill(injection, injection.cluster.nodes)),
    Nemesis(
        "kill-workers", Target.WORKERS, lambda injection: _kill(injection, _some_workers(injection))
    ),
    Nemesis(
        "pause-leader",
        Target.NODES,
        lambda injection: _pause(injection, [injection.cluster.leader()]),
    ),
    Nemesis(
        "pause-majority", Target.NODES, lambda injection: _pause(injection, injection.majority())
    ),
    Nemesis(
        "pause-workers",
        Target.WORKERS,
        lambda injection: _pause(injection, _some_workers(injection)),
    ),
    Nemesis("restart", Target.NODES, _restart_in_turn),
]
