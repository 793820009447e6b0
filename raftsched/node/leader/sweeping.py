"""Expires tasks that have missed their start deadline, and deletes history past its retention."""

import asyncio
import math

from raftsched.core.machine.segments import first_segments
from raftsched.core.tasks.commands import Expire, Sweep
from raftsched.limits import SECOND_US
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

CHECK_S = 0.5
STEP = 500


async def keep_sweeping(group: Group, proposals: Proposals, time: LeaderTime) -> None:
    def due(index: bytes, now_us: int | None) -> list[bytes]:
        return [] if now_us is None else first_segments(group.store, index, now_us // 1000, STEP)

    while True:
        if deadlines := due(keys.DEADLINES, time.agreed_us()):
            await proposals.commit(Expire(deadlines))
        if history := due(keys.HISTORY, time.trusted_us()):
            await proposals.commit(Sweep(history))
        if not (deadlines or history):
            await _wait_for_more(group)


async def _wait_for_more(group: Group) -> None:
    """Waits until the state has changed, or some clock has reached the first time in it."""
    ticker, applied = group.host.ticker, group.position.index
    await asyncio.sleep(CHECK_S)
    if group.position.index != applied:
        return
    firsts = [
        key
        for index in (keys.DEADLINES, keys.HISTORY)
        for key in first_segments(group.store, index, None, 1)
    ]
    due_us = min(map(keys.time_ms_of, firsts), default=math.inf) * 1000 - SECOND_US
    if ticker.latest_us < due_us:
        await ticker.until_time(due_us, group.advanced)
