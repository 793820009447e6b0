"""Disk faults: power loss, a slow or full disk, and damaged or lost files.

Damage hits one node at a time, and the fault lasts until that node has been rebuilt.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from random import Random

from jepsen.nemeses.nemesis import Injection, Nemesis, Target, names
from jepsen.rig.arguments import REFUSING
from jepsen.rig.cluster import Node
from jepsen.rig.processes import wait_for
from jepsen.rig.volumes import Ext4Volume, Volume
from raftsched.errors import Unavailable
from raftsched.limits import SECOND_US

PATIENCE_S = 20
_STOPPED = "replica stopped"
# A pattern is picked first and then a file, so that numerous files are no more likely to be hit.
_FILES = [
    "identity.json",
    "log/*.log",
    "log/*.sst",
    "log/MANIFEST-*",
    "log/CURRENT",
    "state/*/*.sst",
    "state/*/MANIFEST-*",
    "state/*/CURRENT",
]


def _lose_power(injection: Injection, victims: list[Node]) -> None:
    injection.detail = names(victims)
    volumes = [node.volume for node in victims if isinstance(node.volume, Ext4Volume)]
    # A node that loses power sees no errors from its disk, so pause it before the disk stops.
    for node in victims:
        node.pause()
    for volume in volumes:
        volume.cut_power()
    for node in victims:
        node.kill()
    have_forgotten = [volume.restore_power() for volume in volumes]
    if all(have_forgotten):
        injection.evidence = "a write that was not synced is gone from each disk"
    injection.cluster.start(victims)


@contextmanager
def _damaging(injection: Injection) -> Iterator[tuple[Node, int]]:
    """Yield a node to damage, and the offset in its log from which damage reports are expected."""
    node = injection.any_node()
    injection.detail, log_start = node.name, node.log_end
    yield node, log_start
    injection.cluster.wait_until_whole([node])
    node.damaged_spans.append(range(log_start, node.log_end))


def _fill_disk(injection: Injection) -> None:
    with _damaging(injection) as (node, log_start):
        volume = node.volume
        assert volume is not None

        def fill() -> str:
            volume.fill()  # Fill it repeatedly, since the node frees room as it stops replicas.
            return node.find(_STOPPED, log_start)

        injection.evidence = wait_for(fill, PATIENCE_S)
        wait_for(volume.fill, injection.random.uniform(0, 4))
        volume.make_room()


def _wipe(injection: Injection) -> None:
    with _damaging(injection) as (node, log_start):
        _replace(injection, node)
        injection.evidence = wait_for(lambda: node.find("building a new", log_start), PATIENCE_S)


def _slow_down(injection: Injection) -> None:
    node = injection.cluster.leader()
    injection.detail = node.name

    def leads_nothing_and_says_why() -> str:
        status = node.status()
        if status is None or any(n.leaders for n in status.nodes if n.id == status.node_id):
            return ""
        return next((each for each in status.alarms if f"{status.node_id}'s disk is" in each), "")

    node.controls.sync_delay_us = SECOND_US
    injection.evidence = wait_for(leads_nothing_and_says_why, PATIENCE_S)
    injection.hold()
    node.controls.sync_delay_us = 0


def _restore_old_copy(injection: Injection) -> None:
    with _damaging(injection) as (node, log_start):
        copy = node.log_path.with_suffix(".copy")
        node.pause()  # Pausing makes the copy one of a single instant, like a disk snapshot.
        shutil.copytree(node.data_dir, copy)
        node.resume()
        injection.hold()
        # After this, every peer has seen the node get further than the copy.
        injection.cluster.wait_until_whole([])
        node.kill()
        node.wipe()
        shutil.move(copy, node.data_dir)
        injection.cluster.start([node])
        injection.evidence = wait_for(lambda: node.find("is an old copy", log_start), PATIENCE_S)


def _replace(injection: Injection, node: Node) -> None:
    node.kill()
    node.wipe()
    injection.cluster.start([node])


def _spoil_file(spoil: Callable[[Path, Random], None], injection: Injection) -> None:
    with _damaging(injection) as (node, log_start):
        node.kill()
        sorts = [[p for p in sorted(node.data_dir.glob(f)) if p.stat().st_size] for f in _FILES]
        path = injection.random.choice(injection.random.choice([paths for paths in sorts if paths]))
        injection.detail = f"{path.relative_to(node.data_dir)} of {node.name}"
        spoil(path, injection.random)
        if injection.cluster.start([node]):
            injection.evidence = node.find(f"{REFUSING} identity.json", log_start)
            node.kill(may_be_dead=bool(injection.evidence))
            _replace(injection, node)  # This is what the message tells the operator to do.
        elif not node.find(_STOPPED, log_start):
            _read_everything(injection, node, log_start)
        injection.evidence = injection.evidence or node.find(_STOPPED, log_start)
        if not injection.evidence:
            # Damage that lies unnoticed must not be there when the next node is hit.
            _replace(injection, node)


def _read_everything(injection: Injection, node: Node, log_start: int) -> None:
    """Compare digests, which makes the node read its damaged file or reveals wrong data."""

    def is_settled() -> bool:
        with suppress(Unavailable):
            groups = injection.cluster.digests(timeout_s=5)
            if all(all(group.digests.values()) for group in groups):
                for group in groups:
                    injection.cluster.recorder.record(group)
                return True
        return bool(node.find(_STOPPED, log_start))

    wait_for(is_settled, PATIENCE_S, 0.5)


def _flip_bits(path: Path, random: Random) -> None:
    content = bytearray(path.read_bytes())
    for place in random.sample(range(len(content)), min(random.choice([1, 8]), len(content))):
        content[place] ^= 1 << random.randrange(8)
    path.write_bytes(content)


def _truncate(path: Path, random: Random) -> None:
    with path.open("r+b") as file:
        file.truncate(random.randrange(path.stat().st_size))


NEMESES = [
    Nemesis("power-minority", Target.NODES, lambda t: _lose_power(t, t.minority()), Ext4Volume),
    Nemesis("power-all", Target.NODES, lambda t: _lose_power(t, t.cluster.nodes), Ext4Volume),
    Nemesis("disk-full", Target.NODES, _fill_disk, Volume),
    Nemesis("disk-corrupt", Target.NODES, partial(_spoil_file, _flip_bits)),
    Nemesis("disk-truncate", Target.NODES, partial(_spoil_file, _truncate)),
    Nemesis("disk-wipe", Target.NODES, _wipe),
    Nemesis("disk-old-copy", Target.NODES, _restore_old_copy),
    Nemesis("disk-slow", Target.NODES, _slow_down),
]
