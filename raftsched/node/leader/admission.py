"""Refuses writes when a partition is overloaded or a disk is nearly full.

A refusal changes nothing, so the caller may retry.
"""

from raftsched import limits
from raftsched.errors import ResourceExhausted
from raftsched.node.identity import node_name
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals


def overloaded(group: Group) -> ResourceExhausted:
    return ResourceExhausted(
        f"partition {group.id} is overloaded", retry_after_us=limits.OVERLOAD_RETRY_US
    )


def admit_new_work(group: Group, proposals: Proposals) -> None:
    """Checks a write that adds to what the partition must store and do."""
    # Any replica's disk counts, since all store the same data and a full one is a lost copy.
    for node, status in group.host.topology.live():
        if status.disk_nearly_full and group.id in status.replicas:
            raise ResourceExhausted(
                f"the disk of node {node_name(node)} is nearly full",
                "DISK_FULL",
                retry_after_us=limits.DISK_FULL_RETRY_US,
            )
    if proposals.queued_bytes > limits.MAX_QUEUED_NEW_BYTES:
        raise overloaded(group)


def admit_other_write(group: Group, proposals: Proposals) -> None:
    """Checks any other write, against a higher limit.

    Gateways limit their own calls, but a write stays queued here after its gateway has given up.
    """
    if proposals.queued_bytes > limits.MAX_QUEUED_BYTES:
        raise overloaded(group)
