"""Validates new tasks, and sends each to the leader of its partition.

A task's type and options are encoded as a spec. Tasks in a batch mostly share theirs, so each
distinct spec is parsed once, and a command carries it once.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp
from msgspec import structs

from raftsched import ids, limits, tracing
from raftsched.core.api import (
    NO_DEFAULTS,
    NewLinks,
    OutboxRow,
    Refusal,
    RefusedKeys,
    Submission,
    Submit,
    SubmitOutcome,
    decode_spec,
    with_defaults,
)
from raftsched.errors import FailedPrecondition, InvalidArgument, PermissionDenied
from raftsched.gateway import fields
from raftsched.gateway.auth.access import Access
from raftsched.gateway.call import Call
from raftsched.gateway.request_ids import random_id, request_id_for
from raftsched.gateway.routing.scatter import COMMAND_ITEMS, positions_by_partition, scatter
from raftsched.gateway.services.tasks import dependencies
from raftsched.gateway.services.tasks.specs import (
    queue_defaults,
    run_spec,
    spec_for,
    with_compared_options,
)
from raftsched.internal.v1.encoded_pb2 import EncodedNewTask, EncodedSubmissions
from raftsched.node.cluster.dispatch_policy import DispatchPolicy
from raftsched.node.node import Node
from raftsched.v1 import task_pb2
from raftsched.v1 import task_service_pb2 as service_pb
from raftsched.v1.task_pb2 import TraceContext

# What the tasks that share a spec have in common: the type, the encoded options, whether they have
# a key, and the encoded options that a repeat must match.
_Shape = tuple[str, bytes, bool, bytes | None]


async def submit(
    node: Node,
    call: Call,
    request: service_pb.SubmitTaskRequest | service_pb.SubmitTasksRequest,
    run: NewLinks | None = None,
    ordered_queues: set[str] | None = None,
) -> list[tuple[str, SubmitOutcome | Refusal]]:
    """Returns each task's full id and its result. With `run`, the one task is a workflow's run.

    The queues that order any of the tasks are added to `ordered_queues`.
    """
    # Parse again with nested messages left as bytes, which can serve as cache keys.
    tasks = EncodedSubmissions.FromString(request.SerializeToString()).tasks
    fields.batch(tasks, "tasks")
    tenant = fields.tenant(request.tenant)
    submitter = fields.text(request.submitter, "submitter", limits.MAX_NAME_BYTES) or call.caller
    this_request = request_id_for(node, request.request_id)
    parser, deadline = TaskParser(node, call.access, tenant, run), call.deadline()
    await node.settings_loaded(deadline)
    refused: list[tuple[int, str, Refusal]] = []
    valid: list[Submission] = []
    for position, task in enumerate(tasks):
        try:
            valid.append(parser.parse(task, position))
        except (InvalidArgument, PermissionDenied, FailedPrecondition) as error:
            if task.outbox_row and isinstance(error, FailedPrecondition):
                raise  # A relay must wait for the upgrade, not set the row aside.
            shown = task.id.encode()[: limits.MAX_ID_BYTES].decode(errors="ignore")
            refused.append((position, shown, Refusal.of(error)))
        if position % COMMAND_ITEMS == 0 and position:
            await asyncio.sleep(0)
    specs, policy = list(parser.specs), DispatchPolicy(node.settings)
    if (ordered_ids := policy.ordered_ids(specs, valid)) and ordered_queues is not None:
        ordered_queues.update(s.queue for s in map(decode_spec, specs) if policy.is_ordered(s))

    async def send(partition: int, chunk: list[Submission]) -> list[SubmitOutcome | Refusal]:
        used = _specs_used(chunk, specs)
        command = Submit(tenant, submitter, this_request, used, chunk, call.access.queues)
        return await node.router.ask(partition, command, deadline)

    def size_of(task: Submission) -> int:
        size = len(task.payload) + len(specs[task.spec]) + len(task.trace)
        return size if task.linking is None else size + dependencies.weight_of(task.linking)

    async def send_all(wave: list[Submission]) -> list[SubmitOutcome | Refusal]:
        positions = positions_by_partition(node, tenant, [task.id for task in wave])
        refused_keys = RefusedKeys(ordered_ids)

        async def send_in_order(
            partition: int, chunk: list[Submission]
        ) -> Sequence[SubmitOutcome | Refusal]:
            return await refused_keys.send(chunk, partial(send, partition))

        return await scatter(wave, positions, size_of, send_in_order if ordered_ids else send)

    task_ids = [task.id for task in valid]
    if len(set(task_ids)) < len(task_ids):
        _number_copies(valid)
    if parser.has_links:
        answers = await dependencies.submit_in_waves(
            node, tenant, valid, ordered_ids, send_all, deadline
        )
    else:
        answers = await send_all(valid)
    results: list[tuple[str, SubmitOutcome | Refusal]] = list(zip(task_ids, answers, strict=True))
    for position, task_id, refusal in refused:
        results.insert(position, (task_id, refusal))
    return results


def _number_copies(tasks: list[Submission]) -> None:
    """Numbers identical tasks, so that a partition does not take them for a repeated call."""
    seen: Counter[tuple[object, ...]] = Counter()
    for task in tasks:
        content = task.id, task.spec, task.payload, task.due_us, task.expires_us
        task.copy = seen[content]
        seen[content] += 1


def _specs_used(chunk: list[Submission], specs: list[bytes]) -> list[bytes]:
    """Renumbers the chunk's specs, so that its command carries no others."""
    if len(specs) == 1:
        return specs
    used: dict[int, int] = {}
    for task in chunk:
        task.spec = used.setdefault(task.spec, len(used))
    return [specs[position] for position in used]


def _jitter_for(task_id: str, allowed_us: int) -> int:
    """A jitter that depends only on the id, so that a repeated submission is the same task."""
    return allowed_us * int.from_bytes(blake2b(task_id.encode(), digest_size=8).digest()) >> 64


def _own_jitter_us(task_id: str, allowed_us: int, sent_due_us: int, expires_us: int) -> int:
    if 0 < sent_due_us <= expires_us < sent_due_us + allowed_us:
        raise InvalidArgument("jitter must not reach past expire_time")
    return _jitter_for(task_id, allowed_us)


class TaskParser:
    """Turns one call's tasks into `Submission`s, and caches what they have in common."""

    def __init__(self, node: Node, access: Access, tenant: str, run: NewLinks | None) -> None:
        self._run = run
        self.has_links = False
        self._access = access
        self._node = node
        self._tenant = tenant
        self._root = ""  # of the ids that the gateway makes
        # For each shape: its index in `specs`, its queue's jitter, and whether it has children.
        self._shapes: dict[_Shape, tuple[int, int, bool]] = {}
        # These are by encoded message. Setting up a `functools.cache` costs more than a task does.
        self._times_us: dict[bytes, int] = {}
        self._delays_us: dict[bytes, int] = {b"": 0}
        self._traces: dict[bytes, bytes] = {}
        self.specs: dict[bytes, int] = {}

    def parse(self, task: EncodedNewTask, position: int) -> Submission:
        key, payload = task.key, task.payload
        task_id = task.id or self._new_id(position)
        if key:
            task_id = ids.keyed_id(key, task_id)
        ids.check_new_id(task_id)
        if len(payload) > limits.MAX_PAYLOAD_BYTES:
            raise InvalidArgument(
                f"payload must be at most {limits.MAX_PAYLOAD_BYTES} bytes; got {len(payload)}"
            )
        compared = task.compared_options if task.HasField("compared_options") else None
        shape = task.type, task.options, bool(key), compared
        spec_index, queue_jitter_us, is_parent = self._shapes.get(shape) or self._add(
            shape, payload
        )
        if is_parent:
            dependencies.check_parent_id(task_id)
        if (at := task.scheduled_time) or task.HasField("scheduled_time"):
            sent_due_us = self._time_us(at, "scheduled_time")
        else:
            # A negative time is a delay, counted from when the leader takes the command.
            sent_due_us = -self._delay_us(task.delay)
        expires_us = own_jitter_us = 0
        if task.HasField("expire_time"):
            expires_us = self._time_us(task.expire_time, "expire_time")
            if expires_us < sent_due_us:
                raise InvalidArgument("expire_time must not be before scheduled_time")
        if task.jitter:
            allowed_us = fields.duration_us(Duration.FromString(task.jitter), "jitter")
            own_jitter_us = _own_jitter_us(task_id, allowed_us, sent_due_us, expires_us)
            sent_due_us += own_jitter_us if sent_due_us > 0 else -own_jitter_us
        submission = Submission(task_id, spec_index, payload, sent_due_us, expires_us, task.replace)
        submission.own_jitter_us = own_jitter_us
        if trace := task.trace:
            submission.trace = self._trace(trace)
        if queue_jitter_us and not task.HasField("jitter"):
            submission.jitter_us = _jitter_for(task_id, queue_jitter_us)
        if task.singleton or task.HasField("max_delay"):
            self._set_repeat_rule(submission, task, is_parent)
        if task.depends_on or self._run is not None:
            submission.linking, self.has_links = self._linking(task), True
        if row := task.outbox_row:
            submission.outbox_row = self._outbox_row(task_pb2.OutboxRow.FromString(row))
        return submission

    def _set_repeat_rule(self, target: Submission, task: EncodedNewTask, is_parent: bool) -> None:
        name = "singleton" if task.singleton else "max_delay"
        if not task.id:
            raise InvalidArgument(f"{name} needs an id")
        if task.singleton and task.replace:
            raise InvalidArgument("singleton and replace exclude each other; give one of them")
        if task.HasField("max_delay"):
            if not task.replace:
                raise InvalidArgument("max_delay bounds a debounce, so it needs replace")
            max_delay = Duration.FromString(task.max_delay)
            target.max_delay_us = fields.duration_us(max_delay, "max_delay")
        # A task with dependencies or children cannot give way to a new generation.
        if is_parent or task.depends_on or self._run is not None:
            raise InvalidArgument(
                f"{name} does not go with depends_on, shards, broadcast or a workflow's run"
            )
        if self._node.peers.formats.in_use < 2:
            raise FailedPrecondition(
                f"{name} needs format 2, which the cluster uses once all its nodes are upgraded",
                "UPGRADE_PENDING",
            )
        target.singleton = task.singleton

    def _outbox_row(self, row: task_pb2.OutboxRow) -> OutboxRow:
        if self._node.peers.formats.in_use < 2:
            raise FailedPrecondition(
                "an outbox needs format 2, which the cluster uses once all its nodes are upgraded",
                "UPGRADE_PENDING",
            )
        ids.check_name(row.id, "outbox_row.id")
        if row.after:
            ids.check_name(row.after, "outbox_row.after")
        return OutboxRow(row.id, row.after, fields.duration_us(row.age, "outbox_row.age"))

    def _new_id(self, position: int) -> str:
        self._root = self._root or random_id(self._node)
        return f"{self._root}{ids.SHARED_ROOT}{position:04}"

    def _time_us(self, encoded: bytes, field: str) -> int:
        if (time_us := self._times_us.get(encoded)) is None:
            time_us = self._times_us[encoded] = fields.time_us(Timestamp.FromString(encoded), field)
        return time_us

    def _delay_us(self, encoded: bytes) -> int:
        if (delay_us := self._delays_us.get(encoded)) is None:
            delay_us = fields.duration_us(Duration.FromString(encoded), "delay")
            self._delays_us[encoded] = delay_us
        return delay_us

    def _trace(self, encoded: bytes) -> bytes:
        if encoded not in self._traces:
            given = TraceContext.FromString(encoded)
            trace = tracing.parse(given.traceparent, given.tracestate)
            self._traces[encoded] = b"" if trace is None else trace.SerializeToString()
        return self._traces[encoded]

    def _linking(self, task: EncodedNewTask) -> NewLinks:
        if task.replace:
            raise InvalidArgument("replace goes neither with depends_on nor with a workflow's run")
        # A task gets its dependencies' results, which may be from any queue.
        if self._access.queues:
            raise PermissionDenied("depends_on takes a token for all queues")
        return structs.replace(
            self._run or NewLinks(), depends_on=dependencies.parse(task.depends_on)
        )

    def _add(self, shape: _Shape, payload: bytes) -> tuple[int, int, bool]:
        task_type, options, keyed, compared = shape
        spec = spec_for(self._tenant, task_type, options, keyed)
        if compared is not None and self._node.peers.formats.in_use >= 2:
            spec = with_compared_options(spec, compared)
        if self._run is not None:
            spec = run_spec(spec, payload)
        defaults = queue_defaults(self._node, spec)
        if defaults != NO_DEFAULTS:
            spec = with_defaults(spec, defaults)
        decoded = decode_spec(spec)
        fields.headers_allowed(decoded.headers, self._node.peers.formats.in_use)
        self._access.require_queue(decoded.queue)
        position = self.specs.setdefault(spec, len(self.specs))
        known = self._shapes[shape] = position, defaults.jitter_us or 0, decoded.mode is not None
        return known
