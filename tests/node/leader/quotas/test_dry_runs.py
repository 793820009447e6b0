"""A dry run meets the same quotas as its command."""

import pytest

from tests.gateway.rig import on_cluster, seconds
from tests.node.leader.schedules.test_commands import raftctl, unconnected_raftctl  # noqa: F401

# ruff: noqa: F811 - The tests take the imported fixture.


async def reasons(rig, method, definitions, dry_run):
    results = (await rig.call(method, definitions=definitions, dry_run=dry_run)).results
    return sorted(each.error.reason for each in results)


@on_cluster()
async def test_schedules_past_the_quota_are_refused_alike(rig):
    await rig.call("UpdateTenantSettings", settings={"max_schedules": 2})
    schedules = [{"name": name, "type": "job", "every": seconds(3600)} for name in "abc"]
    await rig.call("PutSchedule", definition=schedules[0])
    for dry_run in (True, False):
        assert await reasons(rig, "PutSchedules", schedules, dry_run) == [
            *["", ""],
            "QUOTA_MAX_SCHEDULES",
        ]


@on_cluster()
async def test_a_workflow_counts_for_what_it_grows_by(rig):
    def of_size(size):
        return [{"name": "w", "steps": [{"name": "s", "type": "job", "payload": b"1" * size}]}]

    await rig.call("UpdateTenantSettings", settings={"max_stored_bytes": 1500})
    for size, reason in (1000, ""), (1100, ""), (2000, "QUOTA_MAX_STORED_BYTES"):
        for dry_run in (True, False):
            assert await reasons(rig, "PutWorkflows", of_size(size), dry_run) == [reason]


@pytest.mark.parametrize("flag", ["--dry-run", ""])
def test_a_file_is_weighed_against_the_quota_that_it_leaves(raftctl, client, flag):
    client.set_tenant("default", max_stored_bytes=10)
    file = "queues: [{name: q, weight: 2}]\nworkflows: [{name: w, steps: [{name: s, type: job}]}]\n"
    assert "max_stored_bytes is 10" in raftctl(f"apply -f - {flag}", stdin=file, code=1).stderr
    assert list(client.queue_settings()) == []
    raftctl(f"apply -f - {flag}", stdin=file + "tenants: [{name: default, max_stored_bytes: 1MiB}]")
    assert len(list(client.workflows())) == (0 if flag else 1)
