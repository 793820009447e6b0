import math
from random import Random

import pytest
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import FieldDescriptor

from raftsched import limits
from raftsched.errors import InvalidArgument, RaftschedError
from tests.gateway.rig import METHODS, on_cluster, seconds

BAD_TASKS = [
    ({"id": "a b"}, "id must be 1 to 256 bytes"),
    ({"id": "a~b"}, "id must be .* '~' only as"),
    ({"id": "é" * 129}, "id must be 1 to 256 bytes"),
    ({"key": "a~b"}, "key must be"),
    ({"type": ""}, "type must be 1 to 128"),
    ({"payload": bytes(limits.MAX_PAYLOAD_BYTES + 1)}, "payload must be at most 262144 bytes"),
    ({"delay": seconds(-1)}, "delay must be from 0 s to 36500 days"),
    ({"delay": {"nanos": 2_000_000_000}}, "delay must be"),
    ({"scheduled_time": {"seconds": -1}}, "scheduled_time must be a time in the years"),
    ({"scheduled_time": {"seconds": 1_800_000_000_000}}, "scheduled_time must be a time"),
    ({"expire_time": {"nanos": -1}}, "expire_time must be a time"),
    ({"scheduled_time": {"seconds": 9}, "expire_time": {"seconds": 8}}, "must not be before"),
]
BAD_OPTIONS = [
    ({"queue": "a\0b"}, "queue must be"),
    ({"priority": 9}, "priority must be from 0 to 4"),
    ({"backoff": -1}, "backoff must be from 0 to 2"),
    ({"max_attempts": 0}, "max_attempts must be from 1 to 10000"),
    ({"max_lost_leases": 10_001}, "max_lost_leases must be from 1 to 10000"),
    ({"retry_jitter": math.nan}, "retry_jitter must be from 0 to 1"),
    ({"retry_delay": seconds(2), "max_retry_delay": seconds(1)}, "max_retry_delay must not be"),
    ({"timeout": seconds(-1)}, "timeout must be from"),
    ({"retention": {"seconds": 2**62}}, "retention must be from"),
    ({"labels": {f"l{n}": "" for n in range(9)}}, "labels may hold at most 8"),
    ({"labels": {"a b": ""}}, "label's name must be"),
    ({"labels": {"user": "a\0b"}}, "label user must be .* without control"),
    ({"content_type": "x" * 129}, "content_type must be at most 128 bytes"),
]
GOOD = {"id": "t", "type": "job"}
BAD_CALLS = [
    *(("SubmitTask", {"task": GOOD | task}, rule) for task, rule in BAD_TASKS),
    *(("SubmitTask", {"task": GOOD | {"options": o}}, rule) for o, rule in BAD_OPTIONS),
    ("SubmitTask", {"task": GOOD, "tenant": "a b"}, "tenant must be"),
    ("SubmitTask", {"task": GOOD, "request_id": "x" * 129}, "request_id must be at most 128"),
    ("SubmitTask", {"task": GOOD, "submitter": "a\nb"}, "submitter must be"),
    ("SubmitTasks", {"tasks": [GOOD] * 10_001}, "tasks may hold at most 10000"),
    ("GetTask", {}, "id must be"),
    ("GetTasks", {"ids": ["t", "~"]}, "each of ids must be"),
    ("ListTasks", {"page_size": -1}, "page_size must be"),
    ("ListTasks", {"page_token": "?"}, "page_token must be"),
    ("ListTasks", {"state": 99}, "state must be"),
    ("ListTasks", {"since": {"seconds": 2}, "until": {"seconds": 1}}, "since must not be after"),
    ("WaitTask", {"id": "kept", "wait": seconds(-1)}, "wait must be"),
    ("RescheduleTask", {"id": "kept"}, "one of scheduled_time and delay"),
    ("PurgeDeadLetters", {"ids": ["kept", ""]}, "each of ids must be"),
    ("LeaseTasks", {"max_tasks": -1}, "max_tasks must be"),
    ("LeaseTasks", {"worker": {"lease_duration": seconds(0.5)}}, "lease_duration must be from 1 s"),
    ("LeaseTasks", {"worker": {"queues": [""]}}, "each of queues must be"),
    ("Heartbeat", {}, "session_id must be"),
    ("CompleteTasks", {"reports": [{"task_id": "kept"}]}, "must have an outcome"),
    ("InitCluster", {"replicas": 2}, "replicas must be 1, 3 or 5"),
    ("InitCluster", {"partitions": 257}, "partitions must be from 1 to 256"),
    ("TransferLeadership", {"partition": 4}, "partition must be from 1 to 3"),
]


@pytest.mark.parametrize(("method", "fields", "rule"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
@on_cluster(nodes=1)
async def test_bad_input_names_the_field_and_the_rule_and_changes_nothing(
    rig, method, fields, rule
):
    kept = await rig.submit("kept")
    with pytest.raises(InvalidArgument, match=rule):
        await rig.call(method, **fields)
    assert await rig.list_all() == [kept]


@on_cluster(nodes=1)
async def test_input_at_every_limit_is_taken(rig):
    longest = {"seconds": limits.MAX_DURATION_US // limits.SECOND_US}
    durations = "retry_delay", "max_retry_delay", "timeout", "cancel_grace", "retention"
    options = dict.fromkeys(durations, longest) | {
        "max_attempts": limits.MAX_ATTEMPTS,
        "retry_jitter": 1,
        "labels": {f"{n}" * limits.MAX_NAME_BYTES: "é" * 128 for n in range(limits.MAX_LABELS)},
    }
    last = {"seconds": limits.LATEST_TIME_US // limits.SECOND_US - 1}
    id, payload = "é" * 128, bytes(limits.MAX_PAYLOAD_BYTES)
    await rig.submit(id, payload=payload, options=options, scheduled_time={}, expire_time=last)
    await rig.submit("last", scheduled_time=last)
    [task] = await rig.lease(2)
    assert await rig.complete(task, "FAILED") == ""
    assert [await rig.state(id), await rig.state("last")] == ["RETRYING", "SCHEDULED"]


ODD_TEXTS = ["", "a~b", "a~~b", "~", "\0", " ", "é", "\U0010ffff", "x" * 256, "é" * 256, "YQ=="]
ODD_NUMBERS = [0, -1, 9, 999_999_999, 2**31 - 1, -(2**31)]


def fill(message, random, tokens):
    """Mostly plausible values, so that requests get past the first check."""

    def value_for(field):
        is_odd = random.random() < 0.12
        match field.cpp_type:
            case FieldDescriptor.CPPTYPE_STRING if field.type == FieldDescriptor.TYPE_BYTES:
                return random.randbytes(random.randrange(3))
            case FieldDescriptor.CPPTYPE_STRING if field.name == "webhook_url" and not is_odd:
                return "https://pager.test"
            case FieldDescriptor.CPPTYPE_STRING:
                return random.choice(ODD_TEXTS if is_odd else "abc")
            case FieldDescriptor.CPPTYPE_BOOL:
                return random.random() < 0.5
            case FieldDescriptor.CPPTYPE_DOUBLE:
                return random.choice([math.inf, math.nan, -0.0]) if is_odd else random.random()
            case FieldDescriptor.CPPTYPE_INT64 if is_odd:
                return random.choice([2**63 - 1, -(2**63), 3_153_600_000, 221_845_391_999])
            case _ if field.name == "fencing_token":
                return random.choice(tokens[-3:])
            case _ if field.name == "outcome":
                return random.randrange(10)
        return random.choice(ODD_NUMBERS) if is_odd else random.randrange(3)

    needed = "id", "ids", "type", "task", "tasks", "reports", "task_id", "fencing_token", "outcome"
    needed += "name", "definition", "definitions", "roles", "operation", "all", "run", "steps"
    needed += ("webhook_url",)
    is_schedule = message.DESCRIPTOR.name == "ScheduleDefinition"
    if is_schedule:
        message.cron = random.choice(["@yearly", "0 0 29 2 *", "@every 1s"])
    is_intricate = is_schedule or message.DESCRIPTOR.name in ("Step", "WorkflowDefinition")
    for field in message.DESCRIPTOR.fields:
        left_out = 0.95 if is_intricate or field.name == "tenant" else 0.7
        if field.name not in needed and random.random() < left_out:
            continue
        current = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            current[random.choice("ab")] = random.choice(ODD_TEXTS)
        elif hasattr(current, "add"):
            for _ in range(random.randrange(4)):
                fill(current.add(), random, tokens)
        elif hasattr(current, "append"):
            current.extend(value_for(field) for _ in range(random.randrange(4)))
        elif field.message_type:
            current.SetInParent()
            fill(current, random, tokens)
        else:
            setattr(message, field.name, value_for(field))


@pytest.mark.parametrize("seed", [2, 4])
@on_cluster(nodes=4)
async def test_no_request_stops_a_partition(rig, seed):
    random, tokens, served = Random(seed), [0], set()
    # A restore that is taken stops the cluster by design; tests/node/recovery gives it bad input.
    restore = {"BeginRestore", "LoadBlock", "FinishRestore", "ReadBlock"}
    methods = sorted(METHODS.keys() - {"Work", "VerifyCluster", "TransferLeadership"} - restore)
    node_ids = [node.id for node in (await rig.status()).nodes]
    for number in range(200 * len(methods)):
        if number >= 40 * len(methods) and len(served) >= len(methods) - 2:
            break
        method = random.choice([*methods, "SubmitTask", "CompleteTasks", "LeaseTasks"])
        if number >= 40 * len(methods) and number % 4:
            # By now only the calls that are hard to get right are still missing.
            method = random.choice(sorted(set(methods) - served))
        request = message_factory.GetMessageClass(METHODS[method].input_type)()
        fill(request, random, tokens)
        if hasattr(request, "node_id") and random.random() < 0.5:
            # Only tried, since a node that has been removed serves nothing.
            request.node_id, request.dry_run = random.choice(node_ids), True
        if method == "SplitPartition" or (
            method == "ConfigureCluster" and (request.HasField("replicas") or request.partitions)
        ):
            request.dry_run = True  # Moves and splits change leaders, which calls may notice.
        try:
            answer = await rig.send(method, request, random.choice(rig.machines), timeout_s=0.4)
        except RaftschedError as error:
            assert not error.retryable, request
            continue
        served.add(method)
        json_format.MessageToDict(answer)  # It refuses times and durations that JSON cannot have.
        if method == "LeaseTasks":
            tokens += [task.fencing_token for task in answer.tasks]
    assert len(served) >= len(methods) - 2 and len(tokens) > 3, set(methods) - served
    assert await rig.replicas_agree()
