"""The duties of a partition's leader, one to a file."""

from raftsched.node.leader.partition_leader import PartitionLeader

__all__ = ["PartitionLeader"]
