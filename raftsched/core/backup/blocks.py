"""The format of a backup: a group's raw keys and values, cut into blocks.

A block is a MessagePack array of [key, value] pairs in key order. Backups are kept for years, so
this format must never change.
"""

from collections.abc import Iterator

from msgspec import MsgspecError, msgpack

from raftsched.errors import InvalidArgument
from raftsched.limits import KIB
from raftsched.storage import keys

# A block stops growing here, so that making or loading one is a short step.
BLOCK_KEYS = 1000
BLOCK_BYTES = 256 * KIB

Item = tuple[bytes, bytes]

# These keys describe the cluster itself and not its data. A backup leaves them out, and a restore
# does not overwrite them.
OWN_KEYS = frozenset(
    {
        keys.POSITION,
        keys.CLUSTER_MAP,
        keys.CATALOG_EPOCH,
        keys.RESTORING,
        keys.RESTORE_PROGRESS,
        keys.TOKEN_AT_LOSS,
        keys.LAST_SPLIT,
        keys.SEALED,
    }
)

_decode = msgpack.Decoder(list[Item]).decode


def take(items: Iterator[Item]) -> list[Item]:
    """Take the items for the next block. Returns an empty list at the end."""
    taken, size = [], 0
    for item in items:
        if item[0] not in OWN_KEYS:
            taken.append(item)
            size += len(item[0]) + len(item[1])
            if len(taken) == BLOCK_KEYS or size >= BLOCK_BYTES:
                break
    return taken


def encode(items: list[Item]) -> bytes:
    return msgpack.encode(items)


def decode(block: bytes) -> list[Item]:
    try:
        items = _decode(block)
    except MsgspecError as error:
        raise InvalidArgument(f"the block is not one of a backup: {error}") from None
    if not all(key < b"\xff" and key not in OWN_KEYS for key, _ in items):
        raise InvalidArgument("the block has a key that no backup holds")
    return items
