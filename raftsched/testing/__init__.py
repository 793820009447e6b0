"""Test your handlers against the real scheduler, on virtual time and with no processes.

Start with `cluster`, or with `context` to call a handler directly. `explore` finds what a dying
worker would break. The `virtual_*` modules also serve raftsched's own tests and simulator.
"""

from raftsched.testing.app_cluster import AppCluster, cluster
from raftsched.testing.exploring import CrashFailure, explore
from raftsched.testing.handler_context import FakeContext, context

__all__ = ["AppCluster", "CrashFailure", "FakeContext", "cluster", "context", "explore"]
