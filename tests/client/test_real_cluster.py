import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import pytest

import raftsched
from raftsched import NewTask, State, limits
from tests.client.by_hand import finish

LATER = datetime(2090, 1, 2, 3, 4, 5, 678_901, tzinfo=timezone(timedelta(hours=2)))


def test_every_option_comes_back_as_it_was_sent(client):
    options = {
        "queue": "email",
        "priority": raftsched.Priority.HIGH,
        "max_attempts": 7,
        "backoff": "fixed",
        "retry_delay": timedelta(seconds=1.5),
        "max_retry_delay": timedelta(minutes=2),
        "retry_jitter": 0,
        "timeout": timedelta(0),
        "cancel_grace": timedelta(seconds=3),
        "max_lost_leases": 2,
        "retention": timedelta(days=1),
        "at_most_once": False,
        "exclusive": True,
        "shards": 2,
        "broadcast": False,
        "labels": {"user": "Zoë"},
        "content_type": "application/vnd.mail+json",
        "headers": {"request-id": "r7"},
    }
    expires = LATER + timedelta(days=1)
    sent = client.submit("t", {"n": 7}, id="a", key="k", at=LATER, expires=expires, **options)
    stored = client.get(sent.id)
    for task in (sent, stored):
        assert (task.id, task.key, task.type, task.payload) == ("k~~a", "k", "t", {"n": 7})
        assert (task.scheduled_time, task.expire_time) == (LATER, expires)
        assert task.state is State.SCHEDULED
        assert task.options == options
    assert "@" in stored.submitter
    assert stored.idempotency_key


def test_bytes_stay_bytes_and_no_backoff_is_one_attempt(client):
    task = client.get(client.submit("t", b"123", backoff="none", max_attempts=5).id)
    assert (task.payload, task.options["max_attempts"]) == (b"123", 1)


def test_an_id_is_repeated_refused_or_replaced(client):
    assert client.submit("t", 1, id="a", delay=3600).created
    assert not client.submit("t", 1, id="a", delay=3600).created
    with pytest.raises(raftsched.AlreadyExists):
        client.submit("t", 2, id="a", delay=3600)
    client.submit("t", 2, id="a", delay=3600, replace=True)
    assert client.get("a").payload == 2


def test_a_task_is_paused_resumed_rescheduled_cancelled_and_retried(client):
    client.submit("t", id="a", delay=timedelta(days=1))
    paused = client.pause("a")
    assert paused.state is State.PAUSED
    with pytest.raises(raftsched.VersionConflict):
        client.resume("a", expected_version=paused.version + 1)
    assert client.resume("a", expected_version=paused.version).state is State.SCHEDULED
    assert client.reschedule("a", at=LATER).scheduled_time == LATER
    assert client.reschedule("a", delay=60).scheduled_time < datetime.now(UTC) + timedelta(hours=1)
    with pytest.raises(raftsched.TaskCancelled):
        _ = client.cancel("a").result
    assert not client.retry("a").state.finished
    with pytest.raises(raftsched.NotFound):
        client.cancel("b")


def test_wait_returns_the_result_or_times_out(client):
    task = client.submit("t", id="a")
    with pytest.raises(raftsched.TaskNotFinished):
        _ = task.result
    for timeout in (0, 0.05):
        with pytest.raises(TimeoutError):
            client.wait("a", timeout)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.wait, "a", 60)
        finish(client, result=b'{"sent": true}')
        assert waiting.result().result == {"sent": True}
    [attempt] = waiting.result().attempts
    assert (attempt.number, attempt.worker, attempt.outcome) == (1, "by-hand", "SUCCEEDED")


def test_a_result_that_an_answer_left_out_is_not_mistaken_for_none(client):
    client.submit("t", id="a")
    finish(client, result=b"1")
    for task in (client.submit("t", id="a"), next(client.list())):
        with pytest.raises(raftsched.FailedPrecondition, match="left out"):
            _ = task.result
    assert next(client.list(with_payloads=True)).result == 1


def test_many_tasks_are_submitted_read_and_listed(client):
    tasks = client.submit_many(
        NewTask("t", i, at=LATER, labels={"odd": str(i % 2)}) for i in range(5500)
    )
    ids = [task.id for task in tasks]
    assert client.states([*ids, "missing"]) == dict.fromkeys(ids, State.SCHEDULED)
    odd = client.list(state="scheduled", labels={"odd": "1"}, since=LATER, page_size=700)
    assert [task.id for task in odd] == sorted(ids[1::2])
    assert list(client.list(until=LATER)) == []
    assert [(queue.name, queue.pending) for queue in client.queues()] == [("default", 5500)]


def test_get_many_reads_more_than_one_answer_holds(client):
    payloads = {str(i): bytes([i]) * limits.MAX_PAYLOAD_BYTES for i in range(24)}
    client.submit_many(NewTask("t", payload, id=id, at=LATER) for id, payload in payloads.items())
    assert {id: task.payload for id, task in client.get_many(payloads).items()} == payloads


def test_dead_letters_are_listed_replayed_and_purged(client):
    client.submit_many(NewTask("t", id=id) for id in "abc")
    finish(client, 3, error="no such user")
    with pytest.raises(raftsched.TaskFailed, match="no such user") as caught:
        _ = client.wait("a").result
    assert caught.value.task.id == "a"
    assert [task.id for task in client.dead_letters()] == ["a", "b", "c"]
    assert client.replay_dead_letters(["a"]) == ["a"]
    with pytest.raises(raftsched.BatchError) as caught:
        client.purge_dead_letters(["a", "b"])
    assert (caught.value.accepted, caught.value.refused[0].id) == (["b"], "a")
    assert set(client.states(["a", "b", "c"])) == {"a", "c"}


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(16) as pool:
        tasks = list(pool.map(lambda i: client.submit("t", i, at=LATER), range(400)))
    stored = client.get_many(task.id for task in tasks)
    assert [stored[task.id].payload for task in tasks] == list(range(400))


def test_event_loops_share_an_async_client_in_turn_and_at_once(client):
    twin = raftsched.AsyncClient(client.settings.endpoints, tenant=client.settings.tenant)

    async def use(queue):
        await asyncio.gather(*(twin.submit("t", i, queue=queue, at=LATER) for i in range(50)))
        await twin.submit_many([NewTask("t", 50, queue=queue, at=LATER)])
        return sorted([task.payload async for task in twin.list(queue=queue, with_payloads=True)])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(asyncio.run, map(use, "abcdef"))) == [list(range(51))] * 6
    asyncio.run(twin.close())


def test_init_confirms_the_running_cluster(client):
    status = client.cluster_status()
    assert status.available
    assert client.init_cluster().cluster_id == status.cluster_id
    assert {group.leader_node_id for group in status.partitions} == {status.node_id}
    assert client.workers() == []
