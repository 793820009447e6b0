"""Usage for each tenant and day."""

import asyncio
import csv
from datetime import timedelta

import pytest

import raftsched
from raftsched.errors import InvalidArgument
from tests.gateway.rig import DAY_S, on_cluster, seconds


def counted(rows):
    return [(row.day, row.tenant, row.tasks, row.attempts, row.bytes) for row in rows]


@on_cluster()
async def test_usage_adds_up_what_the_tasks_records_show_and_outlasts_them(rig):
    options = {"retry_delay": seconds(0), "retention": seconds(60)}
    for _ in range(2):
        await rig.submit_all("abcde", payload=b"12345", options=options)
    endings = ["FAILED", "RELEASED", "SUCCEEDED", "CANCELLED"]
    for ending in endings:
        [task] = await rig.lease(wait_s=1)
        await asyncio.sleep(2)
        if ending == "CANCELLED":
            await rig.call("CancelTask", id=task.id)
        for _ in range(2 * (ending != "CANCELLED")):
            await rig.complete(task, ending, result=b"abc" * (ending == "SUCCEEDED"))
    await rig.lease(wait_s=1, lease_duration=seconds(1))
    await asyncio.sleep(3)
    attempts = [a for task in await rig.list_all() for a in task.attempts if a.outcome != 6]
    run_us = sum(a.end_time.ToMicroseconds() - a.start_time.ToMicroseconds() for a in attempts)
    rig.leader_of(1).kill()
    await rig.skip(120)
    await rig.until(rig.is_available)
    [row] = (await rig.call("ListUsage")).usage
    assert counted([row]) == [("2027-01-15", "default", 5, 4, 5 * 5 + 3)]
    assert row.run_seconds == run_us / 1e6 > 7


@on_cluster()
async def test_usage_is_listed_by_day_and_tenant_in_pages(rig):
    for tenants in ("ab", "", "bc"):
        for tenant in tenants:
            await rig.call(
                "SubmitTasks",
                tenant=tenant,
                tasks=[{"id": f"{tenants}{n}", "type": "job"} for n in range(9)],
            )
        await rig.skip(DAY_S)
        await rig.until(rig.is_available)

    async def listed(method, **fields):
        rows, token = [], ""
        while True:
            page = await rig.call(method, page_size=1, page_token=token, **fields)
            rows += [(row.day[-2:], row.tenant, row.tasks) for row in page.usage]
            if not (token := page.next_page_token):
                return rows

    everything = [("15", "a", 9), ("15", "b", 9), ("17", "b", 9), ("17", "c", 9)]
    assert await listed("ListClusterUsage") == everything
    assert await listed("ListClusterUsage", last_day="2027-01-15") == everything[:2]
    assert await listed("ListUsage", tenant="b") == everything[1:3]
    assert await listed("ListUsage", tenant="b", first_day="2027-01-17") == everything[2:3]
    for days in ({"first_day": "2030-01-01"}, {"first_day": "2020-01-01"}, {"last_day": "1/2/27"}):
        with pytest.raises(InvalidArgument, match="day"):
            await rig.call("ListUsage", **days)


def test_runs_of_schedules_and_replacements_count_as_tasks(cluster, client):
    client.put_schedule("s", "job", every=timedelta(hours=7), jitter=0)
    for _ in range(2):
        client.submit("unserved", id="a", replace=True)
    cluster.advance(timedelta(days=1))
    assert [(row.day.day, row.tasks, row.attempts) for row in client.usage()] == [
        (7, 4, 2),
        (8, 1, 1),
    ]


def test_a_spreadsheet_reads_every_tenants_name_as_text(raftctl, cluster):
    marked, plain = ["007", "1e5", "2030-01-02", "TRUE", "mar-1"], ["acme", "marketing"]
    for name in marked + plain:
        request = raftsched.v1.task_service_pb2.SubmitTaskRequest(tenant=name, task={"type": "job"})
        cluster.call("/raftsched.v1.TaskService/SubmitTask", request)
    rows = list(csv.DictReader(raftctl("tenant usage --all -o csv").stdout.splitlines()))
    assert {row["tenant"] for row in rows} == {*plain, *(f"'{name}" for name in marked)}
    assert ",".join(rows[0].values()) == "2030-01-07,'007,1,0,0.000,0"
    [row] = raftctl.json("tenant usage 007 --from 2030-01-07 --to 2030-01-07")
    assert (row["day"], row["tenant"], row["tasks"]) == ("2030-01-07", "007", 1)
    assert "7/1/2030" in raftctl("tenant usage --from 7/1/2030", code=2).stderr
