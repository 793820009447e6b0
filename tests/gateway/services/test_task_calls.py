import asyncio

import pytest

from raftsched import limits
from raftsched.errors import (
    AlreadyExists,
    FailedPrecondition,
    NotFound,
    Unavailable,
    VersionConflict,
)
from tests.gateway.rig import DAY_S, Worker, on_cluster, seconds, state_name


@on_cluster()
async def test_a_task_is_read_back_at_any_node_with_its_defaults(rig):
    task = {"id": "t", "type": "job", "key": "k", "payload": b"{}", "delay": seconds(60)}
    answer = await rig.call("SubmitTask", task=task, submitter="ci@build")
    stored = answer.task
    assert answer.created
    assert (stored.id, stored.key, stored.submitter) == ("k~~t", "k", "ci@build")
    assert stored.scheduled_time.ToMicroseconds() - stored.create_time.ToMicroseconds() == 60e6
    assert (stored.options.queue, stored.options.retention.seconds) == ("default", 30 * DAY_S)
    assert [await rig.get("k~~t", via) for via in rig.machines] == [stored] * 3
    assert not (await rig.call("SubmitTask", rig.machines[1], task=task)).created
    with pytest.raises(AlreadyExists, match="other content"):
        await rig.call("SubmitTask", task={**task, "payload": b"[]"})
    with pytest.raises(NotFound):
        await rig.get("k~~t", tenant="acme")


@on_cluster(nodes=1)
async def test_a_batch_answers_item_by_item_in_order(rig):
    await rig.submit("taken")
    tasks = [
        {"id": "bad id", "type": "job"},
        {"id": "new", "type": "job"},
        {"id": "taken", "type": "other"},
        {"id": "no-type"},
        {"id": "new", "type": "job"},
        {"type": "job"},
    ]
    results = (await rig.call("SubmitTasks", tasks=tasks)).results
    assert [(each.created, each.error.reason) for each in results] == [
        (False, "INVALID_ARGUMENT"),
        (True, ""),
        (False, "ALREADY_EXISTS"),
        (False, "INVALID_ARGUMENT"),
        (False, ""),
        (True, ""),
    ]
    assert await rig.state(results[-1].id) == "QUEUED"


@on_cluster(nodes=1, partitions=1)
async def test_tasks_with_one_id_take_effect_in_order_however_large_the_batch(rig):
    def version(payload):
        return {"id": "t", "type": "job", "payload": payload, "replace": True}

    once = {"id": "once", "type": "job"}
    filler = [{"id": f"f{number}", "type": "job"} for number in range(1500)]
    tasks = [once, version(b"on"), version(b"off"), *filler, version(b"on"), once]
    for _ in range(2):
        results = (await rig.call("SubmitTasks", tasks=tasks, request_id="r")).results
        stored = await rig.get("t")
        assert (stored.payload, stored.generation) == (b"on", 3)
        assert (results[0].created, results[-1].created) == (True, False)


@pytest.mark.parametrize("method", ["SubmitTasks", "PurgeDeadLetters"])
@on_cluster(nodes=1)
async def test_a_full_batch_of_refusals_fits_in_one_answer(rig, method):
    ids = [f"{n}".rjust(limits.MAX_ID_BYTES, "x") for n in range(limits.MAX_BATCH_ITEMS)]
    if method == "SubmitTasks":
        await rig.submit_all(ids)
        results = (await rig.call(method, tasks=[{"id": id, "type": "new"} for id in ids])).results
    else:
        results = (await rig.call(method, ids=ids)).results
    assert [result.id for result in results if result.error.reason] == ids
    assert results[0].error.message


@on_cluster()
async def test_a_batch_get_says_what_is_missing_and_what_did_not_fit(rig):
    ids = [f"t{number}" for number in range(30)]
    for half in (ids[:15], ids[15:]):
        await rig.submit_all(half, payload=bytes(limits.MAX_PAYLOAD_BYTES))
    found, missing, remaining = [], [], ["none", *ids]
    while remaining:
        answer = await rig.call("GetTasks", ids=remaining)
        found += [task.id for task in answer.tasks]
        missing += answer.missing_ids
        remaining = answer.remaining_ids
    assert (sorted(found), missing) == (sorted(ids), ["none"])
    [brief] = (await rig.call("GetTasks", ids=["t1"], state_only=True)).tasks
    assert (state_name(brief), brief.version, brief.payload) == ("QUEUED", 1, b"")
    assert len(await rig.list_all(with_payloads=True)) == 30


@on_cluster()
async def test_lists_apply_every_filter_in_pages(rig):
    base = rig.after(0).seconds
    options = {"queue": "mail", "labels": {"user": "7", "team": "ops"}}
    await rig.submit("a1", options=options, scheduled_time={"seconds": base + 100})
    await rig.submit("a2", options={"labels": {"user": "7"}}, type="other")
    await rig.submit("b", options={"labels": {"user": "77"}})
    await rig.submit("x", key="k", scheduled_time={"seconds": base + 200})
    await rig.submit_all(["k~~unkeyed", "é"])
    await rig.call("PauseTask", id="b")
    await rig.call("SubmitTask", tenant="defaults", task={"id": "a3", "type": "job"})
    for filters, expected in [
        ({}, ["a1", "a2", "b", "k~~unkeyed", "k~~x", "é"]),
        ({"state": "STATE_SCHEDULED"}, ["a1", "k~~x"]),
        ({"state": "STATE_PAUSED"}, ["b"]),
        ({"queue": "mail"}, ["a1"]),
        ({"type": "other"}, ["a2"]),
        ({"labels": {"user": "7"}}, ["a1", "a2"]),
        ({"labels": {"user": "7", "team": "ops"}}, ["a1"]),
        ({"labels": {"user": "7"}, "state": "STATE_QUEUED"}, ["a2"]),
        ({"key": "k"}, ["k~~x"]),
        ({"key": "k", "id_prefix": "a"}, []),
        ({"parent": "k"}, []),
        ({"id_prefix": "a"}, ["a1", "a2"]),
        ({"id_prefix": "k~~"}, ["k~~unkeyed", "k~~x"]),
        ({"since": {"seconds": base + 100}, "until": {"seconds": base + 200}}, ["a1"]),
    ]:
        for page_size in (1, 2, 100):
            listed = await rig.list_all(page_size=page_size, **filters)
            assert [task.id for task in listed] == expected, filters


@on_cluster(nodes=1, partitions=2)
async def test_a_page_examines_a_bounded_number_yet_paging_finds_everything(rig):
    await rig.submit_all(f"hay{number}" for number in range(6000))
    await rig.submit("needle", type="rare")
    page = await rig.call("ListTasks", type="rare")
    assert not page.tasks and page.next_page_token
    assert [task.id for task in await rig.list_all(type="rare")] == ["needle"]


@on_cluster()
async def test_a_wait_ends_with_the_task_or_with_its_time(rig):
    await rig.submit("t", delay=seconds(3))
    Worker(rig, finishes=True)
    began = rig.loop.time()
    for arguments, state, elapsed_s in [
        ({"wait": seconds(1)}, "SCHEDULED", 1),
        ({"timeout_s": 1}, "SCHEDULED", 1.6),
        ({}, "SUCCEEDED", 3),
    ]:
        assert state_name((await rig.call("WaitTask", id="t", **arguments)).task) == state
        assert rig.loop.time() - began == pytest.approx(elapsed_s, abs=0.1)
    with pytest.raises(NotFound):
        await rig.call("WaitTask", id="none")


@on_cluster()
async def test_a_wait_outlasts_its_leader(rig):
    [id], leader = rig.ids_in(1), rig.leader_of(1)
    await rig.submit(id)
    waiting = asyncio.create_task(rig.call("WaitTask", rig.other_than(leader), id=id))
    await asyncio.sleep(0.1)
    leader.kill()
    await rig.call("CancelTask", id=id)
    assert state_name((await asyncio.wait_for(waiting, 1)).task) == "CANCELLED"


@on_cluster()
async def test_changes_honour_versions_and_request_ids(rig):
    version = (await rig.submit("t", delay=seconds(60))).version
    with pytest.raises(VersionConflict):
        await rig.call("PauseTask", id="t", expected_version=version + 1)
    await rig.call("PauseTask", id="t", expected_version=version, request_id="r")
    await rig.call("ResumeTask", id="t")
    repeated = await rig.call("PauseTask", id="t", expected_version=version, request_id="r")
    assert state_name(repeated.task) == "SCHEDULED"
    await rig.call("RescheduleTask", id="t", delay=seconds(0.5))
    [task] = await rig.lease(wait_s=1)
    with pytest.raises(FailedPrecondition, match="it is RUNNING"):
        await rig.call("RescheduleTask", id="t", delay=seconds(1))
    await rig.complete(task)
    assert state_name((await rig.call("RetryTask", id="t")).task) == "QUEUED"


@on_cluster(nodes=1)
async def test_dead_letters_are_replayed_and_purged_item_by_item(rig):
    await rig.submit_all(["a", "b"])
    keys = {task.id: task.idempotency_key for task in await rig.list_all()}
    for task in await rig.lease(2):
        await rig.complete(task, "FAILED_PERMANENTLY")
    await rig.skip(90 * DAY_S)
    replayed = (await rig.call("ReplayDeadLetters", ids=["none", "a"])).results
    purged = (await rig.call("PurgeDeadLetters", ids=["a", "b"])).results
    assert [each.error.reason for each in (*replayed, *purged)] == [
        "NOT_FOUND",
        "",
        "WRONG_STATE",
        "",
    ]
    assert [(task.id, task.idempotency_key) for task in await rig.lease(2)] == [("a", keys["a"])]
    assert [task.id for task in await rig.list_all()] == ["a"]


@on_cluster()
async def test_queues_are_counted_across_partitions_in_pages(rig):
    await rig.submit_all([f"t{number}" for number in range(10)], options={"queue": "a"})
    await rig.submit("later", delay=seconds(60), options={"queue": "a"})
    await rig.submit("other", options={"queue": "b"})
    await rig.complete((await rig.lease(3, queues=["a"]))[0])
    page = await rig.call("ListQueues", page_size=1)
    [a] = page.queues
    assert (a.name, a.pending, a.queued, a.running, a.succeeded) == ("a", 8, 7, 2, 1)
    [b] = (await rig.call("ListQueues", page_token=page.next_page_token)).queues
    assert (b.name, b.pending) == ("b", 1)


@pytest.mark.parametrize("cut_off_s", [0, 3])
@on_cluster()
async def test_an_isolated_node_answers_retryably_within_the_deadline(rig, cut_off_s):
    isolated, [id, old] = rig.leader_of(1), rig.ids_in(1, 2)
    await rig.submit(old)
    rig.isolate(isolated)
    await asyncio.sleep(cut_off_s)
    for method, fields in [
        ("SubmitTask", {"task": {"id": id, "type": "job"}}),
        ("GetTask", {"id": old}),
        ("WaitTask", {"id": old}),
        ("ListTasks", {}),
        ("CancelTask", {"id": old}),
        ("LeaseTasks", {}),
    ]:
        began = rig.loop.time()
        with pytest.raises(Unavailable):
            await rig.call(method, isolated, timeout_s=2, **fields)
        assert rig.loop.time() - began < 2, method
    assert (await rig.get(old, isolated, stale=True)).id == old
    await rig.submit(id, rig.other_than(isolated))
    rig.network.heal()
    await rig.until(rig.is_available)
    assert sorted(task.id for task in await rig.list_all()) == sorted([id, old])


@on_cluster(partitions=1)
async def test_overload_is_refused_retryably_and_what_was_accepted_is_kept(rig):
    term = (await rig.status()).partitions[0].term
    calls = [
        rig.call("SubmitTasks", tasks=[{"id": f"t{n}", "type": "job", "payload": bytes(200_000)}])
        for n in range(40)
    ]
    results = [answer.results[0] for answer in await asyncio.gather(*calls)]
    assert {result.error.reason for result in results} == {"", "OVERLOADED"}
    accepted = sorted(result.id for result in results if result.created)
    assert [task.id for task in await rig.list_all()] == accepted
    assert (await rig.status()).partitions[0].term == term
