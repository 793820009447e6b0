"""Reconciles the tasks that a worker holds with its stored leases, when its session attaches.

After a reconnect or a failover, the worker may lack tasks that were leased to it, or may still run
tasks whose leases have ended. The answer tells it of both.
"""

import asyncio
from collections.abc import AsyncIterator

from raftsched.core.backup.after_loss import read_token_at_loss
from raftsched.core.machine.segments import read_segments
from raftsched.core.tasks.commands import Complete, Report
from raftsched.core.tasks.records import Outcome, State, TaskRecord, decode_record
from raftsched.core.tasks.spec import Priority, decode_spec
from raftsched.errors import Unavailable
from raftsched.node.leader.leasing.messages import Attach, Attached, Deliveries, Delivery
from raftsched.node.leader.time import LeaderTime
from raftsched.node.replication.group import Group
from raftsched.node.replication.proposals import Proposals
from raftsched.storage import keys

READ_STEP = 250
_FROM_LOST_HISTORY = "its worker no longer held it after a restore or a recovery"


async def reconcile_leases(
    group: Group, proposals: Proposals, time: LeaderTime, request: Attach
) -> Attached:
    """Reads the leases in steps. One that is revoked between steps detaches the session again."""

    async def read(task_keys: list[bytes]) -> AsyncIterator[tuple[bytes, TaskRecord | None]]:
        for start in range(0, len(task_keys), READ_STEP):
            if start:
                await asyncio.sleep(0)
                proposals.require_current()
            step = task_keys[start : start + READ_STEP]
            for key, stored in zip(step, group.store.get_many(step), strict=True):
                yield key, None if stored is None else decode_record(stored)

    if (cluster_us := time.cluster_us()) is None:
        raise Unavailable("no majority of clocks has been heard from")
    deliveries = Deliveries(cluster_us, group.voter_nodes, [])
    answer = Attached({}, [], [], [], deliveries, more_missing=False)
    unmatched, missing = dict(request.held), answer.missing.tasks
    room, horizon_us = request.max_bytes, time.horizon_ms(cluster_us) * 1000
    token_at_loss = read_token_at_loss(group.store)
    forgotten: dict[str, list[Report]] = {}  # by tenant
    segments = read_segments(group.store, request.session)
    async for key, record in read([key for _, each in segments for key in each.members]):
        if record and record.stopping and record.stopping.session == request.session:
            if (token := record.stopping.token) not in unmatched:  # No handler is running it.
                report = Report(keys.id_of(key), token, Outcome.CANCELLED)
                forgotten.setdefault(keys.tenant_of(key), []).append(report)
            continue
        if record is None or not _is_leased_to(record, request.session):
            continue
        token = record.attempts[-1].token
        if unmatched.pop(token, None) is not None:
            if (spec := decode_spec(record.spec)).exclusive:
                answer.exclusive.append(token)
            if spec.priority is Priority.CRITICAL:
                answer.critical.append(token)
            if record.is_kept_apart():
                answer.alone.append(token)
        elif token <= token_at_loss:
            report = Report(keys.id_of(key), token, Outcome.LEASE_LOST, error=_FROM_LOST_HISTORY)
            forgotten.setdefault(decode_spec(record.spec).tenant, []).append(report)
        elif room <= 0 or len(missing) >= request.max_tasks or record.due_us > horizon_us:
            answer.more_missing = True
        else:
            missing.append(delivery := Delivery.of(group.store, key, record))
            room -= delivery.size
    tokens = iter(unmatched)
    async for _, record in read([keys.task(*name) for name in unmatched.values()]):
        token = next(tokens)
        attempt = record.attempt_with(token) if record else None
        # A worker whose report was taken has lost only the receipt, and will report again.
        if not (attempt and attempt.reported):
            answer.ended[token] = record.why_ended(token) if record else Outcome.LEASE_LOST
    for tenant, reports in forgotten.items():
        for start in range(0, len(reports), READ_STEP):
            step = reports[start : start + READ_STEP]
            await proposals.commit(Complete(tenant, step), tasks=len(step))
    return answer


def _is_leased_to(record: TaskRecord, session: bytes) -> bool:
    return record.state is State.RUNNING and record.segment.startswith(session)
