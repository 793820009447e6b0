"""Validates workers' reports of finished attempts, and commits them at the partitions' leaders."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack

from raftsched import ids, limits
from raftsched.concurrency import Window
from raftsched.core.api import Complete, Outcome, Refusal, Report
from raftsched.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from raftsched.gateway import fields
from raftsched.gateway.call import LEADER_TIMEOUT_S
from raftsched.gateway.dispatch.served_tenants import ServedTenants
from raftsched.gateway.routing.scatter import scatter
from raftsched.node.leader.leasing.messages import CompleteSoon
from raftsched.node.monitoring.live_attempts import LiveAttempt
from raftsched.node.node import Node
from raftsched.v1 import worker_service_pb2 as pb

_OUTCOMES = {int(outcome): outcome for outcome in Outcome if outcome is not Outcome.RUNNING}
_SUCCEEDED = Outcome.SUCCEEDED
_DURABLE_OUTCOMES = Outcome.SUSPENDED, Outcome.RESTARTED
_MAX_HOLDUP_BYTES = limits.KIB
_STALE = Refusal.of(FailedPrecondition("the lease has ended", "STALE_TOKEN"))


def parse_reports(given: Sequence[pb.Report]) -> list[Report]:
    fields.batch(given, "reports")
    return [_parse(report) for report in given]


def _parse(given: pb.Report) -> Report:
    task_id, outcome, result = given.task_id, _OUTCOMES.get(given.outcome), given.result
    if outcome is None or len(task_id) > limits.MAX_ID_BYTES:
        raise InvalidArgument("each report must have an outcome and its task's task_id")
    report = Report(task_id, given.fencing_token, outcome)
    if log := given.log:
        report.log = fields.truncate(log, limits.MAX_LOG_BYTES)
    if outcome is not _SUCCEEDED:
        if outcome in _DURABLE_OUTCOMES:
            return _with_durable_fields(report, given)
        report.error = fields.truncate(given.error, limits.MAX_ERROR_BYTES)
        report.snooze_us = fields.duration_us(given.snooze, "snooze")
        report.retry_after_us = fields.duration_us(given.retry_after, "retry_after")
        if given.payload_mismatch and outcome is Outcome.FAILED:
            report.mismatch_wait_us = limits.DEFAULT_MISMATCH_WAIT_US
            if given.HasField("mismatch_wait"):
                report.mismatch_wait_us = fields.duration_us(given.mismatch_wait, "mismatch_wait")
    elif len(result) <= limits.MAX_RESULT_BYTES:
        report.result = result
    else:
        report.outcome = Outcome.FAILED_PERMANENTLY
        report.error = f"the result is {len(result)} bytes; the limit is {limits.MAX_RESULT_BYTES}"
    return report


def _with_durable_fields(report: Report, given: pb.Report) -> Report:
    """Completes the report of a suspension or a fresh start, or makes it one of a failure."""
    size, awaited = len(given.next_payload), len(given.waits_for)
    if size > limits.MAX_PAYLOAD_BYTES:
        report.error = f"the next payload is {size} bytes; the limit is {limits.MAX_PAYLOAD_BYTES}"
    elif awaited > limits.MAX_AWAITED_ENTRIES:
        report.error = f"it waits for {awaited} entries; the limit is {limits.MAX_AWAITED_ENTRIES}"
    else:
        report.result, report.waits_for = given.next_payload, tuple(sorted(set(given.waits_for)))
        return report
    report.outcome = Outcome.FAILED_PERMANENTLY
    return report


def _for_format_1(report: Report) -> Report:
    """Release 0.1.0 could not read the outcomes of durable functions."""
    if report.outcome not in _DURABLE_OUTCOMES:
        return report
    error = "a durable function needs format 2, which the cluster uses once all nodes are upgraded"
    return Report(report.id, report.token, Outcome.FAILED_PERMANENTLY, error=error, log=report.log)


def size_of(report: Report) -> int:
    return len(report.result) + len(report.error) + len(report.log)


def record_updates(
    node: Node, served: ServedTenants, session_id: str, updates: Sequence[pb.Update]
) -> None:
    """Keeps running attempts' progress and logs in this node's memory, for monitoring."""
    session = served.session(session_id)
    fields.batch(updates, "updates")
    for each in updates:
        ids.check_id(each.task_id, "task_id")
        if not 0 <= each.progress <= 1:
            raise InvalidArgument(f"progress must be from 0 to 1; got {each.progress}")
        live = LiveAttempt(
            node.env.clock.wall_us(),
            each.progress if each.HasField("progress") else None,
            fields.truncate(each.progress_message, limits.MAX_PROGRESS_MESSAGE_BYTES),
            fields.truncate(each.log, limits.MAX_LOG_BYTES),
            each.stopping,
            fields.truncate(each.holdup, _MAX_HOLDUP_BYTES),
            fields.truncate(each.awaited.id, limits.MAX_ID_BYTES),
        )
        tenant = served.tenant_of(each.tenant)
        node.live.put((tenant, session, each.task_id, each.fencing_token), live)


async def commit_reports(
    node: Node,
    windows: Mapping[int, Window],
    tenant: str,
    queues: tuple[str, ...],
    reports: list[Report],
    positions: dict[int, list[int]],
    deadline: float | None = None,
    *,
    may_wait: bool = False,
) -> list[Refusal | None]:
    """Returns a refusal or None for each report.

    Each partition's `Window` bounds the reports that are in flight to it. Without a deadline,
    reports wait for room there as long as it takes. With `may_wait`, a leader may hold them until
    its next log entry.
    """

    async def send(partition: int, chunk: list[Report]) -> list[Refusal | None]:
        answers: list[Refusal | None] = [None] * len(chunk)
        async with AsyncExitStack() as turn:
            try:
                async with asyncio.timeout_at(deadline):
                    await turn.enter_async_context(windows[partition].admit(len(chunk)))
            except TimeoutError:
                raise ResourceExhausted(f"partition {partition} has too many reports") from None
            until = deadline or asyncio.get_running_loop().time() + LEADER_TIMEOUT_S
            command = Complete(tenant, chunk, queues)
            is_unhurried = may_wait and node.peers.formats.in_use >= 2
            request = CompleteSoon(command) if is_unhurried else command
            for position in await node.router.ask(partition, request, until):
                answers[position] = _STALE
        return answers

    if node.peers.formats.in_use < 2:
        reports = [*map(_for_format_1, reports)]
    return await scatter(reports, positions, size_of, send)
