"""Records which leases a worker holds, in the partitions that its session has to do with."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from raftsched.node.leader.leasing.messages import TaskName
from raftsched.node.node import Node

# A tenant, a queue and a type. Only tasks of one kind share a batch.
Kind = tuple[str, str, str]


@dataclass(slots=True)
class HeldLeases:
    """A session's leases in one partition, by fencing token."""

    partition: int
    # A random number that identifies the latest attachment.
    attachment: int
    is_attached: bool = False
    # A call to the partition is under way.
    is_busy: bool = False
    is_attaching: bool = False
    wants: dict[bytes, int] = field(default_factory=dict)  # counts by lane, in the call under way
    unreported: dict[int, TaskName] = field(default_factory=dict)
    reported: dict[int, TaskName] = field(default_factory=dict)  # until the report is committed
    # Leased early, and kept here until they are due.
    withheld: set[int] = field(default_factory=set)
    exclusive: set[int] = field(default_factory=set)
    alone: set[int] = field(default_factory=set)
    critical: set[int] = field(default_factory=set)
    limited: set[int] = field(default_factory=set)
    releasing: set[int] = field(default_factory=set)  # Their ends may make other tasks ready.
    stopping: set[int] = field(default_factory=set)  # told to stop, and still running
    batched: dict[Kind, set[int]] = field(default_factory=dict)  # those of batch types

    @property
    def is_idle(self) -> bool:
        """Whether the session has no lease here, and the leader agrees."""
        return self.is_attached and not (self.is_busy or self.unreported or self.reported)

    @property
    def marks(self) -> tuple[set[int], ...]:
        return (
            self.stopping,
            self.exclusive,
            self.alone,
            self.critical,
            self.limited,
            self.releasing,
        )

    def pass_on(self, token: int, child: "HeldLeases") -> None:
        """Files a lease under the partition that a split has given its task to."""
        if token in self.withheld:  # The worker never saw it, so the child will send it again.
            del self.unreported[token]
        elif token in self.unreported:
            child.unreported[token] = self.unreported.pop(token)
            for ours, theirs in zip(self.marks, child.marks, strict=True):
                theirs.update(ours.intersection([token]))
            for kind in [kind for kind, tokens in self.batched.items() if token in tokens]:
                child.batched.setdefault(kind, set()).add(token)
        else:
            child.reported[token] = self.reported.pop(token)
        self.unmark([token])

    def unmark(self, tokens: Collection[int]) -> None:
        for marked in self.withheld, *self.marks, *self.batched.values():
            if marked:
                marked.difference_update(tokens)


class Holdings(dict[int, HeldLeases]):
    """A session's records, by partition. One that is not attached must attach.

    A partition without a record has no lease for the session, or else its leader will say so.
    """

    def __init__(self, node: Node) -> None:
        self._node = node
        self._known_partitions = len(node.topology.map.partitions)
        self.split: set[int] = set()  # the partitions that have split since the stream began

    def at(self, partition: int) -> HeldLeases:
        if partition not in self:
            self[partition] = HeldLeases(partition, nonce(self._node))
        return self[partition]

    def count_of(self, tenant: str) -> int:
        return sum(own == tenant for each in self.values() for own, _ in each.unreported.values())

    def hold(self, leases: Iterable[tuple[TaskName, int]]) -> None:
        for name, token in leases:
            self.at(self._node.router.partition_of(*name)).unreported[token] = name

    def hold_item(self, kind: Kind, name: TaskName, token: int) -> None:
        held = self.at(self._node.router.partition_of(*name))
        held.unreported[token] = name
        held.batched.setdefault(kind, set()).add(token)

    def note_stopping(self, name: TaskName, token: int) -> None:
        held = self.get(self._node.router.partition_of(*name))
        if held and token in held.unreported:
            held.stopping.add(token)

    def follow_splits(self) -> None:
        """Files each lease under its task's present partition, and has the parents attach again."""
        cluster_map = self._node.topology.map
        children = cluster_map.partitions[self._known_partitions :]
        self._known_partitions = len(cluster_map.partitions)
        parents = {cluster_map.parents[each] for each in children}
        self.split |= parents
        for held in filter(None, map(self.get, sorted(parents))):
            held.is_attached = False
            for token, name in (held.reported | held.unreported).items():
                if (owner := self._node.router.partition_of(*name)) != held.partition:
                    held.pass_on(token, self.at(owner))

    def settle_moved(self, name: TaskName, token: int) -> None:
        """Forgets a lease that a split moved while its report was being committed."""
        held = self.get(self._node.router.partition_of(*name))
        if held and held.reported.get(token) == name:
            del held.reported[token]


def nonce(node: Node) -> int:
    return node.env.random.getrandbits(62) + 1
