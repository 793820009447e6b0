"""After a restore or a recovery, finds the at-most-once tasks that may already have run.

A grant makes the same check, so no such task can start meanwhile. This scan makes them show as dead
letters without waiting for a worker to ask for them.
"""

import asyncio

from raftsched.core.backup import blocks
from raftsched.core.backup.after_loss import UNSTARTED, ReviewTasks
from raftsched.core.backup.lost_history import decode_stretch
from raftsched.core.tasks.records import decode_record
from raftsched.core.tasks.spec import decode_spec
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

STEP = 500
# The scan commits its position this often, so that a new leader need not begin again.
READS_A_COMMIT = 50
FORMAT_WAIT_S = 0.5


async def review_tasks(group: Group, proposals: Proposals) -> None:
    stretch = decode_stretch(group.store.get(keys.LOST_STRETCH))
    start, reads = stretch.unreviewed if stretch else b"", 0
    # An earlier leader may have heard of format 2 before this node has.
    while start and group.host.peers.formats.in_use < 2:  # noqa: ASYNC110
        await asyncio.sleep(FORMAT_WAIT_S)
    while start:
        found = blocks.take(group.store.scan(start, keys.end_of(keys.TASKS)))[:STEP]
        start, reads = found[-1][0] + b"\0" if found else b"", reads + 1
        suspects = [key for key, stored in found if _is_suspect(stored)]
        if suspects or not start or reads % READS_A_COMMIT == 0:
            await proposals.commit(ReviewTasks(suspects, start), tasks=len(suspects), yields=True)
        else:
            await asyncio.sleep(0)


def _is_suspect(stored: bytes) -> bool:
    record = decode_record(stored)
    return record.state in UNSTARTED and decode_spec(record.spec).at_most_once
