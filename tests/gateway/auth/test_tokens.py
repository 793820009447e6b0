"""Who gets in, to do what, and for how long."""

import asyncio
import logging
from itertools import combinations

import pytest

from raftsched import limits, tokens
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Holder, instant
from raftsched.errors import (
    AlreadyExists,
    NotFound,
    PermissionDenied,
    RaftschedError,
    Unauthenticated,
)
from raftsched.gateway.auth import rules
from raftsched.gateway.call import credential_in
from tests.gateway.auth.rig import YEAR, proof_by, secure, token_for
from tests.gateway.descriptors import METHODS, request_of
from tests.gateway.rig import Worker, on_cluster, seconds

UNARY = {name: method for name, method in METHODS.items() if not method.client_streaming}


async def refusal_of(rig, method, token, **fields):
    try:
        await rig.send(method.name, request_of(method, **fields), timeout_s=0.5, token=token)
    except RaftschedError as error:
        return type(error)
    return None


@on_cluster(nodes=1, init=False)
async def test_no_call_is_served_without_a_token_of_this_cluster(rig, tmp_path):
    ours = await secure(rig, tmp_path)
    theirs = Authority.create(instant(rig.now_us()), YEAR)
    old = proof_by(rig, ours)
    await rig.skip(limits.OPERATOR_PROOF_US / limits.SECOND_US + 1)
    digest = tokens.digest_of(rig.token)
    bad = ["", "x", "a.b.c", tokens.new_secret(), digest, old]

    for token in [*bad, proof_by(rig, theirs), proof_by(rig, ours, Holder.NODE)]:
        assert {await refusal_of(rig, m, token) for m in UNARY.values()} == {Unauthenticated}
        worker = Worker(rig, token=token)
        await rig.until(lambda: worker.endings)  # noqa: B023
        assert worker.endings[0] in ("NO_TOKEN", "BAD_TOKEN", "BAD_CERTIFICATE")
    caller = (await rig.call("GetCaller", token=proof_by(rig, ours))).caller
    assert caller.name == "operator ada"


@pytest.mark.parametrize("role", ["producer", "worker", "viewer"])
@on_cluster(nodes=1, init=False)
async def test_a_role_makes_the_calls_of_its_rows_and_no_other(rig, tmp_path, role):
    await secure(rig, tmp_path)
    token = await token_for(rig, role)

    # A worker reads a journal with its lease's token, and everyone else reads it without one.
    fields = {"JournalService/ReadJournal": {"fencing_token": int(role == "worker")}}
    denied = {
        name
        for name, method in UNARY.items()
        if await refusal_of(rig, method, token, **fields.get(name, {})) is PermissionDenied
    }
    assert denied == {name for name in UNARY if role not in rules.RULES[name].roles}


@on_cluster(nodes=1, init=False)
async def test_a_call_without_a_row_is_refused_even_to_an_admin(rig, tmp_path, monkeypatch):
    await secure(rig, tmp_path)
    monkeypatch.delitem(rules.RULES, "TaskService/ListTasks")
    with pytest.raises(PermissionDenied, match="nobody may"):
        await rig.call("ListTasks")


@on_cluster(nodes=1, init=False)
async def test_an_admin_of_one_tenant_makes_no_call_about_another_or_the_cluster(rig, tmp_path):
    await secure(rig, tmp_path)
    token = await token_for(rig, "admin", "of-a", tenants=["a"])

    allowed = [
        n for n, m in UNARY.items() if await refusal_of(rig, m, token) is not PermissionDenied
    ]
    assert allowed == [
        "AccessService/GetCaller",
        "TaskService/GetLedSlots",
        "TenantService/ListTenants",
    ]
    with pytest.raises(PermissionDenied, match="is for tenant a, not 'b'"):
        await rig.call("LeaseTasks", token=token, worker={"tenants": ["a", "b"]})
    worker = Worker(rig, token=token, tenant="b")
    await rig.until(lambda: worker.endings == ["PERMISSION_DENIED"])


@on_cluster(init=False)
async def test_a_tenant_learns_nothing_of_anothers_tasks(rig, tmp_path):
    await secure(rig, tmp_path)
    token = await token_for(rig, "admin", "of-a", tenants=["a"])

    async def all_that_a_can_see(page_token, lease):
        answers = []
        for method, fields in {
            "GetTask": {"id": "t1"},
            "GetTasks": {"ids": ["t1", "t2"]},
            "WaitTask": {"id": "t1"},
            "CancelTask": {"id": "t1"},
            "ListTasks": {"page_token": page_token, "labels": {"user": "7"}},
            "ListQueues": {},
            "ListWorkers": {},
            "ListUsage": {},
            "GetHoldings": {},
            "ReplayDeadLetters": {"ids": ["t1"]},
            "Heartbeat": {"session_id": "s", "leases": [lease]},
            "CompleteTasks": {"reports": [{**lease, "outcome": "OUTCOME_SUCCEEDED"}]},
        }.items():
            try:
                answers.append(await rig.call(method, token=token, tenant="a", **fields))
            except RaftschedError as error:
                answers.append(error.message)
        worker = {"tenant": "a", "session_id": "s"}
        return [*answers, await rig.call("LeaseTasks", token=token, worker=worker, wait={})]

    tasks = [{"id": f"t{n}", "type": "job", "options": {"labels": {"user": "7"}}} for n in (1, 2)]
    await rig.call("SubmitTasks", tenant="b", tasks=tasks)
    page_token = (await rig.call("ListTasks", tenant="b", page_size=1)).next_page_token
    [leased] = await rig.lease(wait_s=1, tenant="b", session_id="s")
    Worker(rig, token=rig.token, tenant="b", slots=0)
    lease = {"task_id": leased.id, "fencing_token": leased.fencing_token}
    seen = await all_that_a_can_see(page_token, lease)

    assert (await rig.get(leased.id, tenant="b")).attempts[0].outcome == 0
    for task in tasks:
        await rig.call("CancelTask", tenant="b", id=task["id"])
    # A cancelled task is not swept while its handler may still be running.
    await rig.call("CompleteTasks", tenant="b", reports=[{**lease, "outcome": "OUTCOME_CANCELLED"}])
    await rig.skip(31 * 86_400)
    assert await rig.list_all(tenant="b") == []
    assert await all_that_a_can_see(page_token, lease) == seen


@on_cluster(init=False)
async def test_a_token_for_some_queues_neither_sees_nor_touches_the_others(rig, tmp_path):
    await secure(rig, tmp_path)
    admin, token = rig.token, await token_for(rig, "producer worker", "mail", queues=["mail"])
    await rig.submit("other")
    [leased] = await rig.lease(wait_s=1)
    before, rig.token = await rig.get("other"), token

    await rig.submit("own", options={"queue": "mail"})
    for refused in rig.submit("new"), rig.lease(), rig.call("GetQueueSettings", name="default"):
        with pytest.raises(PermissionDenied, match="is for queue mail"):
            await refused
    with pytest.raises(AlreadyExists):
        await rig.submit("other", options={"queue": "mail"}, replace=True)
    for method in "GetTask", "WaitTask", "CancelTask":
        with pytest.raises(NotFound):
            await rig.call(method, timeout_s=1, id="other")
    assert await rig.complete(leased) == "STALE_TOKEN"
    assert (await rig.call("GetTasks", ids=["other"], state_only=True)).missing_ids == ["other"]
    assert [task.id for task in await rig.list_all()] == ["own"]
    assert [queue.name for queue in (await rig.call("ListQueues")).queues] == ["mail"]
    assert await rig.complete(*await rig.lease(wait_s=1, queues=["mail"])) == ""

    rig.token = admin
    assert await rig.get("other") == before


@pytest.mark.parametrize("ending", ["revoked", "expired"])
@on_cluster(init=False)
async def test_streams_and_long_polls_end_with_their_token_at_every_node(rig, tmp_path, ending):
    await secure(rig, tmp_path)
    token = await token_for(rig, "worker", lifetime=seconds(3 if ending == "expired" else 3600))
    workers = [Worker(rig, m.name, via=m, token=token) for m in rig.machines]
    bystander = Worker(rig, "bystander", token=rig.token)
    poll = asyncio.create_task(rig.call("LeaseTasks", token=token))
    await asyncio.sleep(2)
    assert not poll.done() and [each.endings for each in workers] == [[]] * 3

    await (rig.call("RevokeToken", name="worker") if ending == "revoked" else asyncio.sleep(1))
    await asyncio.sleep(0.01)
    assert [each.endings for each in workers] == [["BAD_TOKEN"]] * 3
    assert isinstance(poll.exception(), Unauthenticated) and not bystander.endings
    with pytest.raises(Unauthenticated, match=ending):
        await rig.call("GetCaller", token=token)


@on_cluster(nodes=1, init=False)
async def test_making_a_token_is_safe_to_repeat_and_never_takes_a_name_over(rig, tmp_path):
    await secure(rig, tmp_path)
    secret = tokens.new_secret()
    assert [await token_for(rig, "viewer", secret=secret) for _ in range(2)] == [secret] * 2
    for clash in token_for(rig, "viewer"), token_for(rig, "admin", "other", secret=secret):
        with pytest.raises(AlreadyExists):
            await clash
    assert [token.name for token in (await rig.call("ListTokens")).tokens] == ["admin", "viewer"]


@on_cluster(init=False)
async def test_changes_are_audited_and_no_secret_or_payload_is_stored_or_logged(
    rig, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG)
    await secure(rig, tmp_path)
    token = await token_for(rig, "producer", secret=tokens.new_secret())
    definition = {"name": "nightly", "cron": "@daily", "type": "job", "payload": b"4111-1111"}
    await rig.call("PutSchedule", token=token, tenant="a", definition=definition)
    await rig.call("UpdateQueueSettings", name="q", settings={"paused": True}, dry_run=True)
    await rig.submit("t", payload=b"4111-1111")
    with pytest.raises(NotFound):
        await rig.call("RevokeToken", name="nobody")

    entries = (await rig.call("ListAuditEntries")).entries
    assert [(each.actor, each.call.partition("/")[2], each.tenant) for each in entries] == [
        ("operator ada", "InitCluster", ""),
        ("operator ada", "CreateToken", ""),
        ("token admin", "CreateToken", ""),
        ("token producer", "PutSchedule", "a"),
    ]
    assert '"nightly"' in entries[-1].request and "nightly" in caplog.text
    stored = [
        value for store in rig.machines[0].disk.stores.values() for value in store.items.values()
    ]
    for secret in rig.token, token:
        assert secret not in caplog.text + str(entries) + str(stored)
    assert "4111-1111" not in caplog.text + str(entries)


@on_cluster(nodes=5, partitions=5)
async def test_a_change_is_made_while_the_catalog_is_down_and_audited_afterwards(rig):
    placements = rig.running[0].node.topology.map.placements
    by_id = {machine.node.identity.node: machine for machine in rig.machines}
    for down in combinations(placements[0].nodes, 2):
        if alive := [p.group for p in placements if len(set(p.nodes) - set(down)) >= 2]:
            break
    [name] = rig.ids_in(alive[0])
    for node in down:
        by_id[node].kill()
    await asyncio.sleep(3)

    await rig.call("PutSchedule", definition={"name": name, "cron": "@daily", "type": "job"})
    await asyncio.sleep(20)
    by_id[down[0]].start()
    await asyncio.sleep(5)
    entries = (await rig.call("ListAuditEntries", last=1)).entries
    assert [each.call for each in entries] == ["ScheduleService/PutSchedule"]


@on_cluster(nodes=1)
async def test_the_audit_log_keeps_its_latest_entries_and_pages(rig, monkeypatch):
    monkeypatch.setattr(limits, "MAX_AUDIT_ENTRIES", 3)
    for weight in range(2, 7):
        await rig.call("UpdateQueueSettings", name="q", settings={"weight": weight})
    first = await rig.call("ListAuditEntries", page_size=2)
    rest = await rig.call("ListAuditEntries", page_token=first.next_page_token)
    assert [each.number for each in (*first.entries, *rest.entries)] == [4, 5, 6]


@pytest.mark.parametrize(
    ("header", "credential"),
    [
        ("", ""),
        ("Bearer x", "x"),
        ("bearer  x ", "x"),
        ("Basic x", "Basic x"),
        ("Bearer", "Bearer"),
    ],
)
def test_a_header_that_holds_no_token_is_not_taken_for_no_header(header, credential):
    assert credential_in(header) == credential


@on_cluster(3, 1)
async def test_a_batch_whose_outcome_is_unknown_is_audited(rig):
    await asyncio.sleep(3)
    leader = rig.leader_of(1)
    rig.network.block(leader.name, (via := rig.other_than(leader)).name)
    daily = {"name": "s", "type": "job", "cron": "@daily"}
    [result] = (await rig.call("PutSchedules", via, 0.3, definitions=[daily])).results
    assert result.error.reason == "OUTCOME_UNKNOWN"
    rig.network.heal()
    await asyncio.sleep(15)
    [entry] = [e for e in (await rig.call("ListAuditEntries")).entries if "PutSchedules" in str(e)]
    assert entry.outcome_unknown


@on_cluster(1, partitions=1)
async def test_a_token_for_some_queues_is_not_told_which_task_a_handler_waits_for(rig):
    await rig.submit("waiter")
    [task] = await rig.lease(1, wait_s=1, session_id="poller")
    update = {"task_id": task.id, "fencing_token": task.fencing_token, "awaited": {"id": "hush"}}
    await rig.call("Heartbeat", session_id="poller", updates=[update])
    assert (await rig.call("ExplainTask", id="waiter")).blockers == ["hush"]
    rig.token = await token_for(rig, "viewer", queues=["default"])
    explained = await rig.call("ExplainTask", id="waiter")
    assert (explained.message, explained.blockers) == ("its handler waits for a task", [])
