import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import raftsched
from raftsched import NewTask, ids, limits
from raftsched.client.tasks import chunks
from tests.client.scripted import HeldTransport, InstantTransport, accept, fail_with


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


def answer_next(transport, **errors):
    request, future = transport.next_call()
    future.set_result(accept(request, errors))
    return [task.type for task in request.tasks]


def test_submissions_made_during_a_call_share_the_next_one():
    async def scenario():
        transport = HeldTransport()
        client = raftsched.AsyncClient(transport=transport)
        a, b, c, d = [await started(client.submit(name)) for name in "abcd"]
        assert transport.calls.qsize() == 1
        assert answer_next(transport) == ["a"]
        assert answer_next(transport, c=raftsched.AlreadyExists("taken")) == ["b", "c", "d"]
        assert (await a).type == "a"
        assert ids.root_of((await b).id) == ids.root_of((await d).id)
        with pytest.raises(raftsched.AlreadyExists):
            await c

    asyncio.run(scenario())


def test_an_item_that_is_being_retried_holds_up_no_other():
    async def scenario():
        transport = HeldTransport()
        client = raftsched.AsyncClient(transport=transport)
        _, stuck, neighbour = [await started(client.submit(name)) for name in "abc"]
        answer_next(transport)
        answer_next(transport, b=raftsched.Unavailable("no leader"))
        assert (await neighbour).created
        request, retry = transport.next_call()
        later = await started(client.submit("d"))
        assert answer_next(transport) == ["d"]
        assert (await later).created
        assert not stuck.done()
        retry.set_result(accept(request))
        assert (await stuck).type == "b"

    asyncio.run(scenario())


def test_a_cancelled_caller_or_closed_loop_leaves_the_others_their_answers():
    transport = HeldTransport()
    client = raftsched.AsyncClient(transport=transport)
    asyncio.run(started(client.submit("abandoned")))

    async def scenario():
        cancelled, kept = [await started(client.submit(name)) for name in "ab"]
        cancelled.cancel()
        answer_next(transport)
        answer_next(transport)
        return await kept

    assert asyncio.run(scenario()).type == "b"


def test_a_broken_transport_fails_the_caller_and_not_the_client():
    transport = InstantTransport(fail_with(RuntimeError("broken")))
    client = raftsched.Client(transport=transport)
    with pytest.raises(raftsched.OutcomeUnknown, match="broken"):
        client.submit("t")
    transport.answer = accept
    assert client.submit("t").created


def test_each_call_of_a_bulk_has_one_root_and_ids_in_order():
    transport = InstantTransport()
    tasks = raftsched.Client(transport=transport).submit_many(NewTask("t", i) for i in range(2500))
    assert [task.payload for task in tasks] == list(range(2500))
    assert len({task.id for task in tasks}) == 2500
    assert [len(request.tasks) for request in transport.requests] == [1000, 1000, 500]
    for request in transport.requests:
        sent = [task.id for task in request.tasks]
        assert sent == sorted(sent)
        assert len(set(map(ids.root_of, sent))) == 1


def test_an_async_bulk_lets_the_loop_run_between_its_calls():
    async def scenario():
        transport = InstantTransport()
        client = raftsched.AsyncClient(transport=transport)
        bulk = await started(client.submit_many([NewTask("t")] * 3000))
        assert len(transport.requests) == 1
        assert len(await bulk) == 3000

    asyncio.run(scenario())


def test_large_payloads_make_smaller_calls():
    transport = InstantTransport()
    largest = NewTask("t", bytes(limits.MAX_PAYLOAD_BYTES))
    assert len(raftsched.Client(transport=transport).submit_many([largest] * 30)) == 30
    assert max(request.ByteSize() for request in transport.requests) < 2 * limits.MIB


def test_refusals_keep_their_places_among_the_accepted():
    transport = InstantTransport(lambda r: accept(r, {"taken": raftsched.AlreadyExists("taken")}))
    bad = {0: NewTask("a b"), 3: NewTask("taken"), 1001: "no task", 1200: NewTask("taken", id="x")}
    with pytest.raises(raftsched.BatchError, match="4 of 1500 items") as caught:
        raftsched.Client(transport=transport).submit_many(
            bad.get(i, NewTask("t", i)) for i in range(1500)
        )
    assert [(item.index, item.error.reason) for item in caught.value.refused] == [
        (0, "INVALID_ARGUMENT"),
        (3, "ALREADY_EXISTS"),
        (1001, "INVALID_ARGUMENT"),
        (1200, "ALREADY_EXISTS"),
    ]
    assert [t.payload for t in caught.value.accepted] == [i for i in range(1500) if i not in bad]


def test_calls_overlap_unless_they_share_an_id(monkeypatch):
    monkeypatch.setattr(chunks, "SLOW_INPUT_S", 0)  # Sorting would put both in one call.
    transport = HeldTransport()
    tasks = [NewTask("t", id=str(i)) for i in [*range(2000), 0]]
    with ThreadPoolExecutor(1) as pool:
        submitting = pool.submit(raftsched.Client(transport=transport).submit_many, tasks)
        overlapping = [transport.next_call(), transport.next_call()]
        for request, future in overlapping:
            future.set_result(accept(request))
        answer_next(transport)
        assert len(submitting.result()) == 2001

    transport = InstantTransport()
    outcomes = raftsched.Client(transport=transport).submit_each(tasks)
    next(outcomes)
    assert len(transport.requests) == 2  # The third waits for the first's answer.


def test_an_endless_input_stops_when_the_cluster_is_lost():
    transport = InstantTransport(fail_with(raftsched.Unavailable("down")))
    client = raftsched.Client(transport=transport, timeout=0.2)
    with pytest.raises(raftsched.Unavailable) as caught:
        client.submit_many(itertools.repeat(NewTask("t")))
    assert isinstance(caught.value, raftsched.BatchError)
    assert not isinstance(caught.value, raftsched.OutcomeUnknown)


def test_losing_the_cluster_part_of_the_way_is_not_called_no_change():
    transport = InstantTransport(lambda r: accept(r, {"b": raftsched.Unavailable("down")}))
    with pytest.raises(raftsched.OutcomeUnknown) as caught:
        raftsched.Client(transport=transport, timeout=0.2).submit_many(map(NewTask, "ab"))
    assert [task.type for task in caught.value.accepted] == ["a"]


def test_items_before_a_fault_in_the_input_are_answered_for():
    tasks = (NewTask("t", 1 / count) for count in (2, 1, 0))
    outcomes = raftsched.Client(transport=InstantTransport()).submit_each(tasks)
    assert [next(outcomes).payload, next(outcomes).payload] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(outcomes)
