"""A durable function through the public API, on real nodes."""

import pytest

from raftsched import limits
from raftsched.errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    QuotaExceeded,
)
from tests.gateway.auth.rig import secure, token_for
from tests.gateway.rig import DAY_S, on_cluster, seconds
from tests.gateway.services.journal.rig import (
    begin,
    entries,
    journal,
    lease_one,
    refusal,
    start,
    status_of,
    suspend,
    write,
    write_all,
)


@on_cluster()
async def test_a_function_steps_sleeps_receives_and_joins_across_partitions(rig):
    [id], [far] = rig.ids_in(1), rig.ids_in(2, prefix="far")
    task = await begin(rig, id)
    assert task.journal_entries == 0
    await write(rig, task, "charge", step={"result": b"7"})
    await suspend(rig, task, await write(rig, task, "nap", sleep={"duration": seconds(DAY_S)}))
    assert (await rig.call("ExplainTask", id=id)).message.startswith("it sleeps until 20")
    await rig.skip(DAY_S)

    task = await lease_one(rig, id)
    assert (task.journal_entries, task.attempt) == (2, 1)
    await suspend(rig, task, await write(rig, task, "approval", receive={}))
    assert (await rig.call("ExplainTask", id=id)).message == "it waits for the signal 'approval'"
    await rig.call("SignalTask", id=id, name="approval", payload=b"true")

    task = await lease_one(rig, id)
    children = [await write(rig, task, name, start=start(name)) for name in ("", far)]
    assert [*map(status_of, children)] == ["STARTED"] * 2
    join = {"children": [each.position for each in children]}
    await suspend(rig, task, await write(rig, task, "join", join=join))
    explanation = await rig.call("ExplainTask", id=id)
    assert explanation.message == f"it waits for 2 of its children: {children[0].child_id}, {far}"
    for _ in children:
        [child] = await rig.lease(wait_s=5, queues=["children"])
        await rig.complete(child, result=child.id.encode())

    task = await lease_one(rig, id)
    results = [each.result for each in await entries(rig, id, fencing_token=task.fencing_token)]
    assert results == [b"7", b"", b"true", children[0].child_id.encode(), far.encode(), b""]
    assert (await journal(rig, id))[-1] == "join SUCCEEDED"
    assert await rig.replicas_agree()


def log_length(rig):
    return rig.leader_of(1).node.replicas.groups[1].replica.last_index


@on_cluster(nodes=1, partitions=1)
async def test_a_step_is_one_commit_and_a_replay_of_1000_is_one_read(rig):
    task = await begin(rig)
    before = log_length(rig)
    await write(rig, task, step={"result": b"0"})
    assert log_length(rig) == before + 1
    await write_all(rig, task, [{"name": "s", "count": n, "step": {}} for n in range(1, 1000)])
    before = log_length(rig)
    page = await rig.call("ReadJournal", id="t", fencing_token=task.fencing_token)
    assert ([each.count for each in page.entries], page.next_position) == ([*range(1000)], 0)
    assert log_length(rig) == before


@on_cluster(nodes=1, partitions=1)
async def test_many_children_are_made_in_several_log_entries(rig):
    task = await begin(rig)
    before = log_length(rig)
    results = await write_all(rig, task, [{"count": n, "start": start()} for n in range(600)])
    assert len({each.entry.child_id for each in results}) == 600
    assert log_length(rig) >= before + 3


@on_cluster(nodes=1, partitions=1)
async def test_large_results_come_back_in_answers_that_fit(rig):
    task, results = await begin(rig), [bytes([n]) * limits.MAX_RESULT_BYTES for n in range(20)]
    for count, result in enumerate(results):
        await write(rig, task, count=count, step={"result": result})
    repeats = await write_all(rig, task, [{"name": "s", "count": n, "step": {}} for n in range(20)])
    assert (repeats[0].entry.result, repeats[-1].error.reason) == (results[0], "OVERLOADED")
    read, position = [], 0
    while not read or position:
        page = await rig.call("ReadJournal", id="t", from_position=position)
        read, position = read + [each.result for each in page.entries], page.next_position
    assert read == results


@on_cluster(nodes=1, partitions=1)
async def test_a_bad_write_is_refused_with_its_cause_and_spoils_no_other(rig):
    task = await begin(rig)
    bad = {
        "one of step": {},
        "at most 256": {"name": "x" * 257, "step": {}},
        "name must": {"name": "a\0b", "step": {}},
        "must not be empty": {"receive": {}},
        "count must": {"count": -1, "step": {}},
        "duration": {"sleep": {"duration": seconds(-1)}},
        "must have failed_tries": {"step": {"error": "no"}},
        "error_details": {"step": {"failed_tries": 1, "error_details": b"x" * 20_000}},
        "no child at position 1": {"join": {"children": [1]}},
        "positions in": {"join": {"children": [1, 2**62]}},
        "parent's id": {"start": start("t")},
        "singleton": {"start": start("c", singleton=True)},
        "replace": {"start": start("c", replace=True)},
        "type": {"start": start(type="")},
    }
    *refused, good = await write_all(rig, task, [*bad.values(), {"name": "good", "step": {}}])
    for cause, result in zip(bad, refused, strict=True):
        assert (result.error.reason, cause in result.error.message) == ("INVALID_ARGUMENT", True)
    too_large = await write(rig, task, step={"result": b"x" * (limits.MAX_RESULT_BYTES + 1)})
    assert "the limit is" in too_large.error
    assert (good.entry.position, await journal(rig)) == (1, ["good SUCCEEDED", "s FAILED"])
    for fields in {"name": ""}, {"name": "a", "payload": b"x" * (limits.MAX_PAYLOAD_BYTES + 1)}:
        with pytest.raises(InvalidArgument):
            await rig.call("SignalTask", id="t", **fields)


@on_cluster(nodes=1, partitions=2)
async def test_a_child_may_have_a_key_a_delay_or_shards(rig):
    task = await begin(rig)
    keyed = await write(rig, task, "keyed", start=start(key="k", delay=seconds(DAY_S)))
    assert (await rig.get(keyed.child_id)).key == "k"
    assert await rig.state(keyed.child_id) == "SCHEDULED"
    sharded = await write(rig, task, start=start(options={"queue": "children", "shards": 2}))
    await suspend(rig, task, await write(rig, task, join={"children": [sharded.position]}))
    for result in b"1", b"2":
        [shard] = await rig.lease(wait_s=5, queues=["children"])
        await rig.complete(shard, result=result)
    await lease_one(rig)
    assert (await entries(rig))[1].result == b"[1,2]"


@on_cluster(nodes=1, partitions=1)
async def test_a_worker_is_told_that_steps_are_being_done_again(rig):
    task = await begin(rig)
    await write(rig, task, step={})
    await rig.complete(task, "FAILED_PERMANENTLY")
    await rig.call("RetryTask", id="t")
    task = await lease_one(rig)
    assert (task.journal_entries, task.journal_rewinds) == (1, 0)
    await rig.complete(task)
    await rig.call("RetryTask", id="t", from_step="s")
    task = await lease_one(rig)
    assert (task.journal_entries, task.journal_rewinds) == (0, 1)


@pytest.mark.parametrize("child_id", ["", "far"])
@on_cluster(nodes=1, partitions=2)
async def test_quotas_refuse_children_and_signals_but_never_a_step(rig, child_id):
    await rig.call("UpdateTenantSettings", settings={"max_pending": 1, "max_stored_bytes": 5000})
    task = await begin(rig)
    assert (await refusal(rig, task, start=start(child_id))).reason == "QUOTA_MAX_PENDING"
    await rig.call("UpdateTenantSettings", settings={"max_pending": 2})
    await rig.skip(1)
    assert status_of(await write(rig, task, start=start(child_id))) == "STARTED"
    await write(rig, task, step={"result": b"x" * 6000})
    await rig.skip(5)
    assert (await rig.call("GetHoldings")).stored_bytes > 6000
    with pytest.raises(QuotaExceeded):
        await rig.call("SignalTask", id="t", name="a", payload=b"x" * 100)
    assert status_of(await write(rig, task, start=start(child_id))) == "STARTED"


@on_cluster(nodes=1, init=False)
async def test_a_token_reaches_only_its_own_journals_and_needs_the_right_to_submit(rig, tmp_path):
    await secure(rig, tmp_path, partitions=1)
    worker, viewer, producer = [await token_for(rig, r) for r in ("worker", "viewer", "producer")]
    stranger = await token_for(rig, "worker producer", "stranger", tenants=["other"])
    elsewhere = await token_for(rig, "worker producer", "elsewhere", queues=["children"])
    at_home = await token_for(rig, "worker producer", "home", queues=["default"])
    task = await begin(rig)
    lease = {"fencing_token": task.fencing_token}

    assert not (await refusal(rig, task, token=worker, step={})).reason
    assert (await refusal(rig, task, token=elsewhere, step={})).reason == "STALE_TOKEN"
    for token in worker, at_home:
        assert (await refusal(rig, task, token=token, start=start())).reason == "PERMISSION_DENIED"
    for token in viewer, producer, stranger:
        with pytest.raises(PermissionDenied):
            await refusal(rig, task, token=token, step={})

    assert await entries(rig, token=worker, **lease) == await entries(rig, token=viewer) != []
    for token, fields in (worker, {}), (viewer, lease), (stranger, {}):
        with pytest.raises(PermissionDenied):
            await entries(rig, token=token, **fields)
    for token, tenant in (elsewhere, ""), (stranger, "other"):
        with pytest.raises(NotFound):
            await entries(rig, token=token, tenant=tenant)
        with pytest.raises(NotFound):
            await rig.call("SignalTask", token=token, tenant=tenant, id="t", name="a")
    for token in worker, viewer, stranger:
        with pytest.raises(PermissionDenied):
            await rig.call("SignalTask", token=token, id="t", name="a")
    await rig.call("SignalTask", token=producer, id="t", name="a")


@on_cluster(nodes=1, init=False)
async def test_nothing_is_recorded_until_the_cluster_uses_format_2(rig):
    rig.machines[0].formats = range(1, 2)
    await rig.start(partitions=1)
    task = await begin(rig)
    assert (await refusal(rig, task, step={})).reason == "UPGRADE_PENDING"
    calls = {"SignalTask": {"name": "a"}, "ReadJournal": {}, "RetryTask": {"from_step": "a"}}
    for method, fields in calls.items():
        with pytest.raises(FailedPrecondition, match="needs format 2"):
            await rig.call(method, id="t", **fields)
    await rig.complete(task, "SUSPENDED", waits_for=[1])
    assert "needs format 2" in (await rig.get("t")).error
