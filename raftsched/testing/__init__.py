"""Test your handlers against the real scheduler, on virtual time and with no processes.

Start with `cluster`. The `virtual_*` modules underneath it also serve raftsched's own tests and
simulator.
"""

from raftsched.testing.app_cluster import AppCluster, cluster

__all__ = ["AppCluster", "cluster"]
