"""Searches by time, by error and by own id, through the API of a cluster with three partitions."""

import pytest

from raftsched.core.finding import by_time, overview, timelines
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.tasks import queries
from raftsched.errors import InvalidArgument, PermissionDenied
from raftsched.storage import keys
from tests.finding.rig import (
    FAILED,
    age,
    assert_findable,
    fill,
    finish_all,
    finished_us,
    found,
    groups,
    ids_by,
    made_us,
)
from tests.gateway.auth.rig import secure, token_for
from tests.gateway.rig import HOUR_S, on_cluster, seconds, state_name
from tests.node.recovery.rig import assert_sound, contents

FILTERS = [
    ({}, lambda task: True),
    ({"state": FAILED}, lambda task: state_name(task) == "FAILED"),
    ({"state": "STATE_SUCCEEDED"}, lambda task: state_name(task) == "SUCCEEDED"),
    ({"labels": {"customer": "b"}}, lambda task: task.options.labels.get("customer") == "b"),
    ({"key": "a"}, lambda task: task.id.startswith("a~~")),
    ({"id_prefix": "ua"}, lambda task: task.id.startswith("ua")),
    ({"id": "u-own2"}, lambda task: task.id.endswith("~~u-own2")),
    (
        {"state": FAILED, "key": "b", "labels": {"customer": "b"}},
        lambda task: state_name(task) == "FAILED" and task.id.startswith("b~~"),
    ),
]


@pytest.mark.parametrize("few", [0, 2000], ids=["by timeline", "sorted in memory"])
@on_cluster(nodes=1)
async def test_every_filter_gives_the_right_tasks_in_order_across_pages(rig, monkeypatch, few):
    monkeypatch.setattr(by_time, "FEW_TASKS", few)
    monkeypatch.setattr(queries, "MAX_EXAMINED", 4)
    monkeypatch.setattr(timelines, "SHARED_ROW_BYTES", 40)
    await fill(rig, "t", 6)
    await rig.skip(2)
    await fill(rig, "u", 6)
    tasks = await rig.list_all()
    for name, time_us in ("created", made_us), ("finished", finished_us):
        # The bounds are the times of tasks, so that it shows which end is included.
        times = sorted(filter(None, map(time_us, tasks)))
        since_us, until_us = times[10], times[-1]
        bounds = {
            f"{name}_{end}": {"time": {"seconds": us // 10**6, "nanos": us % 10**6 * 1000}}
            for end, us in (("since", since_us), ("until", until_us))
        }
        for filters, holds in FILTERS:
            right = [task for task in tasks if holds(task) and since_us <= time_us(task) < until_us]
            assert right, filters
            for sort in "SORT_NEWEST", "SORT_OLDEST":
                listed = await found(rig, sort=sort, page_size=3, **bounds, **filters)
                assert listed == ids_by(time_us, right, sort), (name, filters)
            assert await found(rig, sort="SORT_ID", **bounds, **filters) == [t.id for t in right]


@on_cluster(nodes=1)
async def test_a_search_reads_only_the_tasks_that_it_returns(rig, monkeypatch):
    monkeypatch.setattr(by_time, "FEW_TASKS", 0)
    await fill(rig, "old", 30)
    await rig.skip(2 * HOUR_S)
    await fill(rig, "new")
    [group, _] = await groups(rig)
    read, get, scan = [], WriteBack.get, WriteBack.scan

    def noting_get(store, key):
        read.extend([keys.id_of(key)] if key.startswith(keys.TASKS) else [])
        return get(store, key)

    def refusing_scan(store, start, end):
        assert not start.startswith(keys.TASKS)
        return scan(store, start, end)

    monkeypatch.setattr(WriteBack, "get", noting_get)
    monkeypatch.setattr(WriteBack, "scan", refusing_scan)
    recent = {"finished_since": age(HOUR_S)}
    for filters in (
        {"created_since": age(HOUR_S)},
        {"state": FAILED, **recent},
        {"state": FAILED, "labels": {"customer": "a"}, **recent},
        {"state": FAILED, "key": "b", **recent},
        {"error_group": group.id, **recent},
        {"id": "new-own1"},
    ):
        read.clear()
        listed = await found(rig, **filters)
        assert listed and sorted(set(read) - {"new-own1"}) == sorted(listed), filters


@on_cluster(nodes=1)
async def test_later_pages_count_an_age_from_the_first_and_repeat_nothing(rig):
    await fill(rig)
    filters = {"state": FAILED, "finished_since": age(60)}
    right = await found(rig, **filters)
    first = await rig.call("ListTasks", page_size=5, **filters)
    await rig.call("ReplayDeadLetters", ids=right[:2])
    await rig.skip(HOUR_S)
    await finish_all(rig, "again")
    rest = await rig.call("ListTasks", page_token=first.next_page_token, **filters)
    assert [task.id for task in (*first.tasks, *rest.tasks)] == right
    assert sorted(await found(rig, **filters)) == sorted(right[:2])


@on_cluster(nodes=1)
async def test_the_indexes_follow_replays_replacements_purges_and_sweeps(rig):
    await fill(rig, retention=seconds(60))
    failed = [task.id for task in await assert_findable(rig)]
    await rig.call("ReplayDeadLetters", ids=failed[:6])
    await rig.call("PurgeDeadLetters", ids=failed[6:9])
    await rig.submit(failed[-1], replace=True, options={"retention": seconds(60)})
    await assert_findable(rig)
    await finish_all(rig, "ValueError: something else")
    await rig.call("CancelTask", id="t-later")
    assert len(await groups(rig)) == 3
    await rig.skip(120)
    failed = [task.id for task in await assert_findable(rig)]
    assert await found(rig, state="STATE_SUCCEEDED", sort="SORT_NEWEST") == []
    await assert_sound(rig)
    await rig.call("PurgeDeadLetters", ids=failed)
    await rig.skip(31 * 24 * HOUR_S)
    kinds = {key[:1] for partition in (1, 2, 3) for key in contents(rig, partition)}
    assert kinds.isdisjoint([keys.TASKS, keys.TIMELINES, keys.OWN_IDS, keys.ERROR_GROUPS])


@on_cluster(nodes=1)
async def test_groups_add_up_over_partitions_and_pages(rig, monkeypatch):
    monkeypatch.setattr(overview, "MAX_GROUPS_EXAMINED", 2)
    for queue in "pqr":
        await rig.submit_all((f"{queue}{n}" for n in range(9)), options={"queue": queue})
        for number, task in enumerate(await rig.lease(9, queues=[queue])):
            error = f"no order {number}" if number else "disk full"
            await rig.complete(task, "FAILED_PERMANENTLY", error=error)
    listed = await groups(rig, page_size=2)
    assert sorted((g.queue, g.type, g.error, g.count) for g in listed) == [
        (queue, "job", *each) for queue in "pqr" for each in [("disk full", 1), ("no order *", 8)]
    ]
    assert await groups(rig, queue="q") == [group for group in listed if group.queue == "q"]
    assert await groups(rig, type="other") == await groups(rig, tenant="other") == []
    await assert_findable(rig)


@on_cluster(nodes=1)
async def test_an_own_id_finds_the_task_under_every_key_and_no_other(rig):
    for key in "a", "b", "":
        await rig.submit_all(["order-7", "order-77"], key=key)
    await rig.submit("batch~~order-7")  # It shares a root, but has no key.
    assert await found(rig, id="order-7", page_size=1) == ["a~~order-7", "b~~order-7", "order-7"]
    assert await found(rig, id="order-7", key="b") == ["b~~order-7"]
    assert await found(rig, id="a~~order-7") == ["a~~order-7"]
    assert await found(rig, id="order-7", tenant="other") == []


@on_cluster(nodes=1)
async def test_a_search_that_makes_no_sense_is_refused_with_the_cause(rig):
    await rig.submit_all("ab")
    token = (await rig.call("ListTasks", sort="SORT_NEWEST", page_size=1)).next_page_token
    for cause, filters in [
        ("must not be after", {"created_since": age(1), "created_until": age(2)}),
        ("needs a time or an age", {"finished_since": {}}),
        ("has no finish time", {"finished_since": age(1), "state": "STATE_RUNNING"}),
        ("exclude each other", {"since": rig.after(0), "since_age": seconds(1)}),
        ("16 hex digits", {"error_group": "TimeoutError"}),
        ("selects FAILED", {"error_group": "0" * 16, "state": "STATE_QUEUED"}),
        ("page_token", {"sort": "SORT_OLDEST", "page_token": token}),
        ("page_token", {"sort": "SORT_NEWEST", "page_token": token[:9]}),
        ("page_token", {"page_token": token}),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            await rig.call("ListTasks", **filters)


@on_cluster(nodes=1, init=False)
async def test_a_caller_is_shown_only_its_own_tenants_and_queues(rig, tmp_path):
    async def tenants(token):
        names, page_token = [], ""
        while True:
            page = await rig.call("ListTenants", token=token, page_size=2, page_token=page_token)
            names += page.tenants
            if not (page_token := page.next_page_token):
                return names

    await secure(rig, tmp_path)
    for tenant, queue in ("a", "p"), ("b", "q"), ("c", "p"), ("default", "p"), ("default", "q"):
        task = {"id": queue, "type": "job", "options": {"queue": queue}}
        await rig.call("SubmitTask", tenant=tenant, task=task)
    for task in await rig.lease(2, queues=["p", "q"]):
        await rig.complete(task, "FAILED_PERMANENTLY", error=f"a secret of {task.id}")
    of_b = await token_for(rig, "admin", "of-b", tenants=["b"])
    of_q = await token_for(rig, "producer", "of-q", queues=["q"])
    assert await tenants(rig.token) == ["a", "b", "c", "default"]
    assert await tenants(of_b) == ["b"]
    assert await tenants(of_q) == ["b", "default"]
    assert [group.error for group in await groups(rig, token=of_q)] == ["a secret of q"]
    assert await found(rig, token=of_q, state=FAILED, sort="SORT_NEWEST") == ["q"]
    with pytest.raises(PermissionDenied):
        await groups(rig, token=of_b, tenant="default")
    producer = await token_for(rig, "producer")
    with pytest.raises(PermissionDenied, match="may not purge"):
        await rig.call("ChangeTasks", token=producer, operation="BULK_OPERATION_PURGE", all=True)
