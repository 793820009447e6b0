"""Divides a node's file descriptors between storage and its ports.

Each connection takes a descriptor. Half of them are never given to connections, so storage cannot
run short. Each port has its own share, so a flood at one port shuts nobody out of another.
"""

import resource
from contextlib import suppress
from typing import NamedTuple

# The limit is capped here, because some systems report an infinite hard limit.
_ENOUGH = 2**20
_MAX_SMALL_PORT = 1024


class Shares(NamedTuple):
    tables: int  # RocksDB's table files. As many again are left for all other files.
    clients: int
    peers: int
    http: int
    health: int

    @staticmethod
    def of(limit: int) -> "Shares":
        part = limit // 64
        peers, http, health = (min(parts * part, _MAX_SMALL_PORT) for parts in (4, 3, 1))
        return Shares(limit // 4, limit // 2 - peers - http - health, peers, http, health)


def shares() -> Shares:
    return Shares.of(_bounded(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))


def raise_limit() -> None:
    """Raises the soft limit to the hard one. The usual 1,024 only protects users of select()."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS may allow less than it says. The shares follow what it gave.
        resource.setrlimit(resource.RLIMIT_NOFILE, (_bounded(hard), hard))


def _bounded(limit: int) -> int:
    return _ENOUGH if limit == resource.RLIM_INFINITY else min(limit, _ENOUGH)
