"""The log command at which a partition splits, and what a state records of its splits."""

from msgspec import msgpack

from raftsched.core.catalog.cluster_map import Split
from raftsched.core.machine.requests import PartitionCommand, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.storage import keys
from raftsched.storage.interface import Store


class Seal(PartitionCommand[None], tag="seal"):
    """Marks the state to divide. It is alone in its entry, which is the last of its term."""

    split: Split

    @property
    def since_format(self) -> int:
        return 2


@applies(Seal)
def seal(txn: Transaction, command: Seal) -> None:
    txn.put(keys.SEALED, msgpack.encode(command.split))


def read_split(store: Store, key: bytes) -> Split | None:
    """The split under `keys.SEALED` or `keys.LAST_SPLIT`."""
    stored = store.get(key)
    return None if stored is None else msgpack.decode(stored, type=Split)
