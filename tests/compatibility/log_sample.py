"""Raft logs from simulator runs, with the state that each entry led to.

In a rolling upgrade, two releases apply the same entries, and their replicas must hold the same
bytes. `python -m tests.compatibility.log_sample` stores a sample; run it once for each format, with
the code that is released.
"""

import logging
import lzma
import zlib
from pathlib import Path
from unittest import mock

from msgspec import Struct, msgpack

from jepsen.simulator.simulation import simulate
from raftsched.consensus import EntryKind
from raftsched.core.catalog import machine as catalog
from raftsched.core.catalog.cluster_map import CATALOG
from raftsched.core.machine import partition
from raftsched.core.machine.write_back import WriteBack
from raftsched.node.replication.group import Group
from raftsched.storage.interface import FORMAT_VERSION
from raftsched.storage.memory import MemoryStore

SEEDS = range(120)


class Log(Struct):
    group: int
    first_state: dict[bytes, bytes]
    entries: list[bytes]
    checksums: list[int]  # of the whole state, after each entry


def path_of(version):
    return Path(__file__).with_name("released") / f"format-{version}-logs.xz"


def read(version):
    return msgpack.decode(lzma.decompress(path_of(version).read_bytes()), type=list[Log])


def replay(log):
    """Yields each entry, what applying it gave, and the checksum of the state after it."""
    store = WriteBack(MemoryStore(dict(log.first_state), lambda: 0))
    for entry in log.entries:
        applied = (catalog if log.group == CATALOG else partition).apply(store, entry)
        store.write(applied.changes, applied.tasks)
        yield entry, applied, zlib.crc32(msgpack.encode(list(store.freeze())))


def commands_in(entry):
    return [command[0] for command in msgpack.decode(entry)[2]]


def record(seed):
    """What each replica applied, from when its store was opened."""
    logs, apply = {}, Group._apply

    def recording(group, entry):
        if entry.kind == EntryKind.DATA:
            if group.store not in logs:
                logs[group.store] = Log(group.id, dict(group.store.freeze()), [], [])
            logs[group.store].entries.append(bytes(entry.data))
        apply(group, entry)

    with mock.patch.object(Group, "_apply", recording):
        simulate(seed)
    return sorted(logs.values(), key=lambda log: -len(log.entries))


def varied_logs():
    """Keeps a log only if it changes a kind of key by a kind of command that none before it did."""
    seen = set()
    for log in (log for seed in SEEDS for log in record(seed)):
        pairs = set()
        for entry, applied, checksum in replay(log):
            log.checksums.append(checksum)
            kinds = {key[0] for key in applied.changes}
            kinds |= {task and task.state.name for task in applied.tasks.values()}
            if len(commands := commands_in(entry)) == 1:
                pairs |= {(commands[0], kind) for kind in kinds}
        if not pairs <= seen:
            seen |= pairs
            yield log


if __name__ == "__main__":
    logging.disable()
    path_of(FORMAT_VERSION).write_bytes(lzma.compress(msgpack.encode(list(varied_logs()))))
