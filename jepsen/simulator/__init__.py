"""Whole nodes, clients and workers in one process, on virtual time. A seed replays exactly."""

from jepsen.simulator.shape import Shape
from jepsen.simulator.simulation import Result, Schedule, Simulation, simulate

__all__ = ["Result", "Schedule", "Shape", "Simulation", "simulate"]
