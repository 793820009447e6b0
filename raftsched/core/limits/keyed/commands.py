"""What a leader proposes to bring its partition in line with a queue's key limits."""

from raftsched.core.catalog.settings import Limits
from raftsched.core.machine.requests import PartitionCommand


class SetKeyLimits(PartitionCommand[None], tag="keys.set"):
    tenant: str
    queue: str
    limits: Limits


class ReviewKeys(PartitionCommand[None], tag="keys.review"):
    """Files the next keys' turns again, under the limits that hold now."""

    tenant: str
    queue: str


class SortByKey(PartitionCommand[None], tag="keys.sort"):
    """Moves tasks that were stored before their queue had key limits to their keys' lanes."""

    segments: list[bytes]
