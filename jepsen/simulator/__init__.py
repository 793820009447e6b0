"""Runs whole nodes, clients and workers in one process on virtual time. A seed replays exactly.

Start at `simulation.py`. `mix.py` chooses a seed's features and faults, and `nemesis.py` makes
those from `faults.py`. The checks are in `invariants.py` (during a run), `audit.py` (of stored
state) and `judging.py` (of the history). `planted/` has the bugs that prove them.
"""

from jepsen.simulator.shape import Shape
from jepsen.simulator.simulation import Result, Schedule, Simulation, simulate

__all__ = ["Result", "Schedule", "Shape", "Simulation", "simulate"]
