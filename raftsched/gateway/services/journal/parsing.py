"""Validates the writes of a WriteJournal call, and converts them to those of the log."""

from hashlib import blake2b

from raftsched import ids, limits
from raftsched.core.api import (
    ORIGIN_DIGITS,
    Action,
    Begin,
    JoinChildren,
    JournalWrite,
    Positions,
    Receive,
    Sleep,
    StartChild,
    StepTry,
)
from raftsched.errors import InvalidArgument
from raftsched.gateway import fields
from raftsched.gateway.auth.access import Access
from raftsched.gateway.auth.rules import RULES
from raftsched.gateway.services.tasks.submitting import TaskParser
from raftsched.internal.v1.encoded_pb2 import EncodedNewTask
from raftsched.node.node import Node
from raftsched.v1 import journal_service_pb2 as pb

# Retries from a step leave gaps among a journal's positions, so a join may span more than it holds.
_MAX_JOIN_SPAN = 40 * limits.MAX_JOURNAL_ENTRIES
# A child keeps its parent's root only if its id is then short enough to have shards of its own.
_MAX_ROOT_BYTES = limits.MAX_PARENT_ID_BYTES - len(ids.SHARED_ROOT) - ORIGIN_DIGITS


def entry_name(name: str, *, is_required: bool = False) -> str:
    if is_required and not name:
        raise InvalidArgument("a signal's name must not be empty")
    return fields.text(name, "name", limits.MAX_ENTRY_NAME_BYTES)


class WriteParser:
    """Parses one tenant's writes of one call."""

    def __init__(self, node: Node, access: Access, tenant: str) -> None:
        self._access = access
        self._tasks = TaskParser(node, access, tenant, None)
        self._specs: list[bytes] = []

    def parse(self, write: pb.JournalWrite) -> JournalWrite:
        ids.check_id(write.task_id, "task_id")
        name = entry_name(write.name, is_required=write.HasField("receive"))
        if write.count < 0:
            raise InvalidArgument(f"count must not be negative; got {write.count}")
        action = self._action(write)
        known = write.known_failures.positions
        if len(known) > limits.MAX_LAST_FAILURES:
            raise InvalidArgument(f"known_failures may name at most {limits.MAX_LAST_FAILURES}")
        return JournalWrite(
            write.task_id,
            write.fencing_token,
            name,
            write.count,
            action,
            write.cancelled,
            list(known) if write.HasField("known_failures") else None,
        )

    def _action(self, write: pb.JournalWrite) -> Action:
        match write.WhichOneof("kind"):
            case "begin":
                return Begin()
            case "step":
                return _step(write.step)
            case "sleep" if write.sleep.HasField("wake_time"):
                return Sleep(fields.time_us(write.sleep.wake_time, "wake_time"))
            case "sleep":
                return Sleep(-fields.duration_us(write.sleep.duration, "duration"))
            case "receive" if write.receive.HasField("timeout"):
                return Receive(fields.duration_us(write.receive.timeout, "timeout"))
            case "receive":
                return Receive(None)
            case "start":
                return self._start(write)
            case "join":
                return _join(write.join)
        raise InvalidArgument("a write must be one of step, sleep, receive, start, join and begin")

    def _start(self, write: pb.JournalWrite) -> StartChild:
        RULES["TaskService/SubmitTask"].check_caller(self._access, "WriteJournal to start a child")
        task = EncodedNewTask.FromString(write.start.task.SerializeToString())
        if task.replace or task.singleton or task.depends_on or task.outbox_row:
            raise InvalidArgument(
                "a child may have none of replace, singleton, depends_on and outbox_row"
            )
        if not (has_own_id := bool(task.id)):
            task.id = _stand_in_id(write, has_key=bool(task.key))
        submission = self._tasks.parse(task, 0)
        if submission.id == write.task_id:
            raise InvalidArgument("a child must not have its parent's id")
        if submission.spec >= len(self._specs):
            self._specs = list(self._tasks.specs)
        spec, submission.spec = self._specs[submission.spec], 0
        return StartChild(spec, submission, has_own_id)


def _stand_in_id(write: pb.JournalWrite, *, has_key: bool) -> str:
    """An id with the root and length of the one that the parent's partition will make."""
    seed = f"{write.task_id} {write.count} {write.name}".encode()
    own = blake2b(seed, digest_size=ORIGIN_DIGITS // 2).hexdigest()
    root = ids.root_of(write.task_id)
    return own if has_key or len(root.encode()) > _MAX_ROOT_BYTES else root + ids.SHARED_ROOT + own


def _step(given: pb.StepWrite) -> StepTry:
    step, result = StepTry(fields.duration_us(given.run_time, "run_time")), given.result
    if given.failed_tries:
        step.failed_tries = fields.number(given.failed_tries, "failed_tries", 1, 2**31 - 1)
        step.error = fields.truncate(given.error, limits.MAX_ERROR_BYTES)
        step.error_details = given.error_details
        if len(step.error_details) > limits.MAX_ERROR_DETAILS_BYTES:
            raise InvalidArgument(
                f"error_details must be at most {limits.MAX_ERROR_DETAILS_BYTES} bytes;"
                f" got {len(step.error_details)}"
            )
        if given.HasField("retry_after"):
            step.retry_after_us = fields.duration_us(given.retry_after, "retry_after")
    elif given.error:
        raise InvalidArgument("a step with an error must have failed_tries")
    elif len(result) > limits.MAX_RESULT_BYTES:
        step.failed_tries = 1
        step.error = f"the result is {len(result)} bytes; the limit is {limits.MAX_RESULT_BYTES}"
    else:
        step.result = result
    return step


def _join(given: pb.JoinWrite) -> JoinChildren:
    fields.batch(given.children, "children", limits.MAX_JOURNAL_ENTRIES)
    positions = list(given.children)
    if positions and (min(positions) < 1 or max(positions) - min(positions) > _MAX_JOIN_SPAN):
        raise InvalidArgument("children must be positions in the task's journal")
    return JoinChildren(Positions.of(positions))
