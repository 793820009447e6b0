"""The log commands that bring a partition up to date with a change in a queue's key limits."""

from raftsched.core.catalog.settings import Limits
from raftsched.core.machine.requests import PartitionCommand


class SetKeyLimits(PartitionCommand[None], tag="keys.set"):
    """Copies a queue's key limits from the catalog, so that all replicas switch at one entry."""

    tenant: str
    queue: str
    limits: Limits


class ReviewKeys(PartitionCommand[None], tag="keys.review"):
    """Recomputes the turns of the next batch of keys under the current limits."""

    tenant: str
    queue: str


class SortByKey(PartitionCommand[None], tag="keys.sort"):
    """Moves tasks that were stored before their queue had key limits to their keys' lanes."""

    segments: list[bytes]
