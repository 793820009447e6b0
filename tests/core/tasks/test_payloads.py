"""Large payloads are stored once, beside their records, and nothing that users see shows it."""

import pytest
from msgspec import msgpack

from raftsched.core.limits.usage import read_holdings
from raftsched.core.machine.entry import encode_batch
from raftsched.core.machine.segments import read_segments
from raftsched.core.tasks import queries
from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.payloads import APART_FROM_BYTES
from raftsched.core.tasks.records import Outcome, State
from raftsched.core.tasks.spec import Spec
from raftsched.limits import (
    ANSWER_BUDGET_BYTES,
    DAY_US,
    MAX_PAYLOAD_BYTES,
    SECOND_US,
    TASK_OVERHEAD_BYTES,
)
from raftsched.node.leader.leasing.messages import Delivery
from raftsched.storage import keys
from tests.core.rig import TENANT, apply_entry, plan_grant, submission

LARGE, OTHER = b"a" * APART_FROM_BYTES, b"b" * APART_FROM_BYTES
KEY = keys.task(TENANT, "t")


def rows_with(partition, payload):
    return [key for key, value in partition.store.freeze() if payload in value]


def grant(partition):
    return partition.apply(plan_grant(partition.store, partition.now_us // 1000, 1))[0][0]


def test_a_life_of_retries_neither_reads_nor_writes_the_payload(partition, monkeypatch):
    partition.submit(payload=LARGE)
    [row] = rows_with(partition, LARGE)
    assert row != KEY
    get, write = partition.store.get, partition.store.write

    def reading(key):
        assert key != row
        return get(key)

    def writing(changes, records):
        assert row not in changes and LARGE not in msgpack.encode([*records.values()])
        write(changes, records)

    with monkeypatch.context() as patch:
        patch.setattr(partition.store, "get", reading)
        patch.setattr(partition.store, "write", writing)
        partition.run(Outcome.FAILED)
        partition.advance(DAY_US)
        partition.run(Outcome.SUCCEEDED)
    assert (partition.state(), partition.record().payload) == (State.SUCCEEDED, LARGE)
    assert read_holdings(partition.store, TENANT).stored_bytes == len(LARGE) + TASK_OVERHEAD_BYTES
    partition.advance(400 * DAY_US)
    assert rows_with(partition, LARGE) == []
    assert read_holdings(partition.store, TENANT).stored_bytes == 0


def test_a_record_of_format_1_moves_its_payload_when_it_next_changes(partition):
    command = msgpack.encode(submission("r", "t", LARGE))
    apply_entry(partition.store, encode_batch(partition.now_us, [command], format_version=1))
    assert rows_with(partition, LARGE) == [KEY]
    before, holdings = partition.seen(), read_holdings(partition.store, TENANT)
    [delivery] = Delivery.all_of(partition.store, grant(partition))
    assert rows_with(partition, LARGE) == [keys.payload(KEY, 1)]
    assert (delivery.payload, delivery.idempotency_key) == (LARGE, before.idempotency_key)
    assert partition.seen().idempotency_key == before.idempotency_key
    assert read_holdings(partition.store, TENANT) == holdings


def test_a_repeat_is_told_from_other_content(partition):
    partition.submit(payload=LARGE)
    assert not partition.submit(payload=LARGE).created
    for payload in OTHER, b"":
        assert "other content" in partition.submit(payload=payload).message


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("payload", [OTHER, b"small"], ids=["large", "small"])
def test_a_replacement_leaves_nothing_of_the_old_payload(partition, payload, is_running):
    partition.submit(payload=LARGE)
    tokens = partition.lease() if is_running else []
    partition.submit(payload=payload, replace=True)
    for token in tokens:
        assert partition.record().payload == LARGE
        partition.report(token, Outcome.SUCCEEDED)
    assert (partition.record().payload, rows_with(partition, LARGE)) == (payload, [])


def test_a_lease_is_not_delivered_with_the_payload_of_a_later_replacement(partition):
    partition.submit(payload=LARGE)
    leased = grant(partition)
    for _ in range(2):  # The cache forgets the record, so the answer's copy is not updated.
        partition.submit("other", replace=True, due_us=-DAY_US)
    partition.change(Operation.CANCEL)
    partition.submit(payload=OTHER, replace=True)
    assert leased[0][1].state is State.RUNNING
    assert Delivery.all_of(partition.store, leased) == []


def test_a_change_answers_with_the_payload_and_a_lane_still_counts_it(partition):
    partition.submit(payload=LARGE)
    assert partition.change(Operation.PAUSE).record.payload == LARGE
    partition.advance(SECOND_US)
    partition.change(Operation.RESUME)
    [(_, segment)] = read_segments(partition.store, Spec(TENANT, "job").lane)
    assert segment.member_bytes > len(LARGE)


def test_payloads_count_towards_the_size_of_an_answer(partition):
    fitting = ANSWER_BUDGET_BYTES // MAX_PAYLOAD_BYTES
    ids = [f"t{number:02}" for number in range(fitting + 2)]
    for id in ids:
        partition.submit(id, payload=bytes(MAX_PAYLOAD_BYTES))
    found = queries.answer(partition.store, queries.GetSnapshots(TENANT, ids), partition.now_us)
    page = queries.search(partition.store, queries.SearchTasks(TENANT, 100), partition.now_us)
    assert found == page.tasks
    assert [len(each.record.payload) for each in found] == [MAX_PAYLOAD_BYTES] * fitting
