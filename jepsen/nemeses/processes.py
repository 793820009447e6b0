"""Faults that kill, pause or restart the processes of nodes and workers."""

from collections.abc import Sequence

from jepsen.nemeses.nemesis import Nemesis, Target, Trial, names
from jepsen.rig.orders import LEASE_S
from jepsen.rig.processes import Process


def _kill(trial: Trial, victims: Sequence[Process]) -> None:
    trial.detail = names(victims)
    # Pause all first. Reaping a process takes a while, and the rest must not run on meanwhile.
    for victim in victims:
        victim.pause()
    killed = [victim.kill() for victim in victims]
    if all(killed):
        trial.evidence = "ended by SIGKILL"
    trial.hold(0, 4)
    trial.cluster.start(victims)


def _pause(trial: Trial, victims: Sequence[Process]) -> None:
    trial.detail = names(victims)
    paused = [victim.pause() for victim in victims]
    if all(paused):
        trial.evidence = f"in state T for longer than the lease of {LEASE_S:g} s"
    trial.hold(LEASE_S + 1, LEASE_S + 4)
    for victim in victims:
        victim.resume()


def _restart_in_turn(trial: Trial) -> None:
    trial.detail = names(trial.cluster.nodes)
    clean = []
    for node in trial.cluster.nodes:
        clean.append(node.terminate())
        trial.cluster.start([node])
    if all(clean):
        trial.evidence = "each stopped with status 0 on SIGTERM"


def _some_workers(trial: Trial) -> list[Process]:
    workers = trial.cluster.workers
    return trial.random.sample(workers, trial.random.randint(1, len(workers)))


NEMESES = [
    Nemesis("kill-leader", Target.NODES, lambda trial: _kill(trial, [trial.cluster.leader()])),
    Nemesis("kill-majority", Target.NODES, lambda trial: _kill(trial, trial.majority())),
    Nemesis("kill-all", Target.NODES, lambda trial: _kill(trial, trial.cluster.nodes)),
    Nemesis("kill-workers", Target.WORKERS, lambda trial: _kill(trial, _some_workers(trial))),
    Nemesis("pause-leader", Target.NODES, lambda trial: _pause(trial, [trial.cluster.leader()])),
    Nemesis("pause-majority", Target.NODES, lambda trial: _pause(trial, trial.majority())),
    Nemesis("pause-workers", Target.WORKERS, lambda trial: _pause(trial, _some_workers(trial))),
    Nemesis("restart", Target.NODES, _restart_in_turn),
]
