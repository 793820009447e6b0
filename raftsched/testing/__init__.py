"""Test your handlers against the real scheduler, on virtual time and with no processes."""

from raftsched.testing.app_cluster import AppCluster, cluster

__all__ = ["AppCluster", "cluster"]
