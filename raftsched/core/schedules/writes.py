"""What users do to schedules: create or update, pause, resume, delete, trigger and backfill."""

import hashlib
from collections.abc import Callable

from msgspec import msgpack

from raftsched import limits
from raftsched.core.backup import lost_history
from raftsched.core.machine import recent_requests
from raftsched.core.machine.requests import Refusal, applies
from raftsched.core.machine.transaction import Transaction
from raftsched.core.schedules import cursors, run_names, runs
from raftsched.core.schedules.commands import (
    ChangeResult,
    ChangeSchedule,
    Plan,
    PutEffect,
    PutSchedules,
    ScheduleAction,
    ScheduleToPut,
)
from raftsched.core.schedules.records import Backfill, Overlap, ScheduleRecord, decode_definition
from raftsched.core.tasks.records import State
from raftsched.errors import FailedPrecondition, InvalidArgument, NotFound, VersionConflict
from raftsched.storage import keys

_decode_puts = msgpack.Decoder(list[PutEffect | Refusal]).decode
_decode_change = msgpack.Decoder(ChangeResult | Refusal).decode


def is_unchanged(wanted: ScheduleToPut, old: ScheduleRecord | None) -> bool:
    return old is not None and (old.definition, old.payload) == (wanted.definition, wanted.payload)


def judge(wanted: ScheduleToPut, old: ScheduleRecord | None) -> PutEffect | Refusal:
    """The answer that putting this schedule would get. It changes nothing."""
    if wanted.expected_version and (refusal := _check(wanted.name, old, wanted.expected_version)):
        return refusal
    if old is not None:
        return PutEffect.UNCHANGED if is_unchanged(wanted, old) else PutEffect.UPDATED
    if wanted.plan is not None and wanted.plan.cursor.is_over:
        return Refusal.of(InvalidArgument(f"schedule {wanted.name!r} never fires from now on"))
    return PutEffect.CREATED


@applies(PutSchedules)
def put(txn: Transaction, command: PutSchedules) -> list[PutEffect | Refusal] | None:
    schedules = command.schedules
    if txn.format_version < 2 or txn.get(_put_key(command, schedules)) is not None:
        return _put_once(txn, command, schedules)
    # Each schedule's answer is remembered apart, since a split may come before the repeat.
    olds = txn.schedules.load(keys.schedule(command.tenant, each.name) for each in schedules)
    for wanted, old in zip(schedules, olds, strict=True):
        if not _is_planned(wanted, old) and txn.get(_put_key(command, [wanted])) is None:
            return None
    return [answer for each in schedules for answer in _put_once(txn, command, [each]) or ()]


def _put_key(command: PutSchedules, schedules: list[ScheduleToPut]) -> bytes:
    # One request id may span several commands, or be reused with other content by mistake.
    content = [(each.name, each.definition, each.payload) for each in schedules]
    digest = hashlib.blake2b(msgpack.encode((command.request_id, content)), digest_size=16)
    return keys.request(keys.schedule(command.tenant, schedules[0].name), b"put " + digest.digest())


def _is_planned(wanted: ScheduleToPut, old: ScheduleRecord | None) -> bool:
    return is_unchanged(wanted, old) or _is_current(wanted.plan, old)


def _put_once(
    txn: Transaction, command: PutSchedules, schedules: list[ScheduleToPut]
) -> list[PutEffect | Refusal] | None:
    schedule_keys = [keys.schedule(command.tenant, each.name) for each in schedules]
    request_key = _put_key(command, schedules)
    if (remembered := txn.get(request_key)) is not None:
        earlier: list[PutEffect | Refusal] = _decode_puts(remembered)
        return earlier
    pairs = list(zip(schedules, txn.schedules.load(schedule_keys), strict=True))
    if not all(_is_planned(wanted, old) for wanted, old in pairs):
        return None
    answers = [judge(wanted, old) for wanted, old in pairs]
    for key, (wanted, old), answer in zip(schedule_keys, pairs, answers, strict=True):
        if answer is PutEffect.CREATED or answer is PutEffect.UPDATED:
            _define(txn, key, wanted, old)
    txn.counters.holdings[command.tenant].schedules += answers.count(PutEffect.CREATED)
    recent_requests.remember_answer(txn, request_key, answers)
    return answers


def _define(
    txn: Transaction, key: bytes, wanted: ScheduleToPut, schedule: ScheduleRecord | None
) -> None:
    plan = wanted.plan
    assert plan is not None
    if schedule is None:
        incarnation = cursors.next_revision(txn)
        schedule = ScheduleRecord(b"", b"", incarnation, txn.now_us, plan.cursor, version=0)
    _follow_plan(txn, key, schedule, plan)
    schedule.definition, schedule.payload = wanted.definition, wanted.payload
    schedule.anchor_us, schedule.delay_jitter_us = plan.anchor_us, plan.delay_jitter_us
    schedule.version += 1
    schedule.open_skip = b""
    runs.start_next(txn, key, schedule)
    cursors.reindex(txn, key, schedule)


def change_key(command: ChangeSchedule) -> bytes:
    """The key under which the command's answer is remembered, in case it is repeated."""
    request = b"act %d %d %b" % (command.action, command.start_us, command.request_id.encode())
    return keys.request(keys.schedule(command.tenant, command.name), request)


@applies(ChangeSchedule)
def change(txn: Transaction, command: ChangeSchedule) -> ChangeResult | Refusal | None:
    key, request_key = keys.schedule(command.tenant, command.name), change_key(command)
    if (remembered := txn.get(request_key)) is not None:
        earlier: ChangeResult | Refusal = _decode_change(remembered)
        return earlier
    [schedule] = txn.schedules.load([key])
    answer: ChangeResult | Refusal | None = _check(command.name, schedule, command.expected_version)
    if answer is None and schedule is not None:
        if not _is_current(command.plan, schedule):
            return None
        answer = _ACTIONS[command.action](txn, key, schedule, command) or ChangeResult()
        if command.action is not ScheduleAction.DELETE:
            cursors.reindex(txn, key, schedule)
    recent_requests.remember_answer(txn, request_key, answer)
    return answer


def _pause(txn: Transaction, key: bytes, schedule: ScheduleRecord, act: ChangeSchedule) -> None:
    if not schedule.paused_because:
        runs.pause(txn, key, schedule, act.reason or "on request")


def _resume(txn: Transaction, key: bytes, schedule: ScheduleRecord, act: ChangeSchedule) -> None:
    if schedule.paused_because:
        _follow_plan(txn, key, schedule, act.plan)
        schedule.paused_because, schedule.failures = "", 0


def _delete(txn: Transaction, key: bytes, schedule: ScheduleRecord, act: ChangeSchedule) -> None:
    _follow_plan(txn, key, schedule, act.plan)
    runs.end(txn, key, schedule.waiting, State.SKIPPED, "its schedule was deleted")
    cursors.unindex(txn, key, schedule)
    txn.schedules.put(key, None)
    lost_history.note(txn, key, None)
    txn.counters.holdings[act.tenant].schedules -= 1


def _trigger(
    txn: Transaction, key: bytes, schedule: ScheduleRecord, act: ChangeSchedule
) -> ChangeResult | Refusal:
    overlap = decode_definition(schedule.definition).overlap
    waits = schedule.is_busy and overlap in (Overlap.SKIP, Overlap.QUEUE)
    if waits and len(schedule.waiting) >= limits.MAX_WAITING_RUNS:
        return _refuse(act, f"{len(schedule.waiting)} of its runs are waiting already")
    tag = run_names.tag_of(run_names.Cause.TRIGGER, act.request_id)
    run = run_names.name_of(txn.now_us, schedule.incarnation, tag)
    txn.load([task_key := keys.run(key, run)])
    if txn.task(task_key) is None:
        if overlap is Overlap.REPLACE:
            waits = runs.cancel_replaced(txn, key, schedule)
        runs.create(txn, key, schedule, run, txn.now_us, txn.now_us, waits=waits)
    return ChangeResult(task_id=keys.id_of(task_key))


def _backfill(
    txn: Transaction, key: bytes, schedule: ScheduleRecord, act: ChangeSchedule
) -> ChangeResult | Refusal:
    if decode_definition(schedule.definition).calendar.after_each_us:
        return _refuse(act, "a fixed delay has no past ticks")
    if schedule.backfill is not None:
        return _refuse(act, "another backfill is under way")
    if act.ticks:
        tag = run_names.tag_of(run_names.Cause.BACKFILL, act.request_id)
        schedule.backfill = Backfill(tag, act.start_us - 1, act.end_us)
        lost_history.note(txn, key, lost_history.Fact.BEGAN_LATER)
    return ChangeResult(ticks=act.ticks)


def _stop_backfill(
    txn: Transaction, key: bytes, schedule: ScheduleRecord, _: ChangeSchedule
) -> None:
    schedule.backfill = None
    runs.skip_waiting(txn, key, schedule, run_names.Cause.BACKFILL, "its backfill was stopped")


def _follow_plan(txn: Transaction, key: bytes, schedule: ScheduleRecord, plan: Plan | None) -> None:
    assert plan is not None
    if plan.skip is not None:
        cursors.record_skip(txn, key, schedule, plan.skip)
    schedule.cursor = plan.cursor


def _is_current(plan: Plan | None, schedule: ScheduleRecord | None) -> bool:
    return plan is not None and plan.revision == (schedule.revision if schedule else 0)


def _check(name: str, schedule: ScheduleRecord | None, expected_version: int) -> Refusal | None:
    if schedule is None:
        return Refusal.of(NotFound(f"there is no schedule {name!r}"))
    if expected_version in (0, schedule.version):
        return None
    return Refusal.of(
        VersionConflict(f"schedule {name!r} has version {schedule.version}, not {expected_version}")
    )


def _refuse(act: ChangeSchedule, why: str) -> Refusal:
    verb = act.action.name.lower()
    return Refusal.of(FailedPrecondition(f"cannot {verb} schedule {act.name!r}: {why}"))


_Act = Callable[[Transaction, bytes, ScheduleRecord, ChangeSchedule], ChangeResult | Refusal | None]
_ACTIONS: dict[ScheduleAction, _Act] = {
    ScheduleAction.PAUSE: _pause,
    ScheduleAction.RESUME: _resume,
    ScheduleAction.DELETE: _delete,
    ScheduleAction.TRIGGER: _trigger,
    ScheduleAction.BACKFILL: _backfill,
    ScheduleAction.STOP_BACKFILL: _stop_backfill,
}
