"""Bugs to patch into the product, which show that the simulator finds bugs.

`BUGS` lists them. `search.py` runs random seeds until they are caught.
"""

from jepsen.simulator.planted import features, functions, replication, splits  # noqa: F401
from jepsen.simulator.planted.bug import BUGS, Bug

__all__ = ["BUGS", "Bug"]
