"""One `submit_many` keeps the order of each key from batch to batch."""

import asyncio

import pytest

import raftsched
from raftsched import NewTask, QuotaExceeded, Refusal, Unavailable
from raftsched.client.tasks import batch
from tests.client.scripted import HeldTransport, InstantTransport, accept


@pytest.fixture(autouse=True)
def batches_of_two(monkeypatch):
    monkeypatch.setattr(batch, "MAX_TASKS", 2)


def tasks(*names):
    """The task `a1` has the key `a`, and its name is its type."""
    return [NewTask(name, key=name[0], queue="q") for name in names]


def answer_for(request, is_ordered, **errors):
    response = accept(request, errors)
    response.ordered_queues.extend(["q"] * is_ordered)
    return response


async def open_calls(transport):
    for _ in range(20):  # The loop turns until the client has sent all that it may.
        await asyncio.sleep(0)
    return [transport.next_call() for _ in range(transport.calls.qsize())]


def types_in(requests):
    return [[task.type for task in request.tasks] for request in requests]


@pytest.mark.parametrize(
    ("names", "is_ordered", "rounds"),
    [
        ("a1 a2 a3 a4 a5 a6", True, [1, 1, 1]),
        ("a1 a2 a3 a4 a5 a6", False, [1, 2]),
        ("a1 a2 b1 b2 b3 c1", True, [2, 1]),
    ],
)
def test_batches_overlap_unless_they_may_share_an_ordered_key(names, is_ordered, rounds):
    async def scenario():
        transport, seen = HeldTransport(), []
        client = raftsched.AsyncClient(transport=transport)
        submitting = asyncio.create_task(client.submit_many(tasks(*names.split())))
        while calls := await open_calls(transport):
            seen.append(len(calls))
            for request, future in calls:
                future.set_result(answer_for(request, is_ordered))
        assert (len(await submitting), seen) == (6, rounds)

    asyncio.run(scenario())


def test_a_later_batch_waits_for_the_retries_of_an_earlier_one():
    errors = [{"a2": Unavailable("no leader")}]
    transport = InstantTransport(lambda r: answer_for(r, True, **(errors.pop() if errors else {})))
    raftsched.Client(transport=transport).submit_many(tasks("a1", "a2", "a3"))
    assert types_in(transport.requests) == [["a1", "a2"], ["a2"], ["a3"]]


@pytest.mark.parametrize("is_ordered", [True, False])
def test_no_task_is_sent_after_one_of_its_ordered_key_that_a_quota_refused(is_ordered):
    full = QuotaExceeded("it is full", "QUOTA_MAX_PENDING")
    transport = InstantTransport(lambda request: answer_for(request, is_ordered, a2=full))
    names = ["a1", "a2", "a3", "b1", "a4", "a5"]
    outcomes = list(raftsched.Client(transport=transport).submit_each(tasks(*names)))
    refused = [each for each in outcomes if isinstance(each, Refusal)]
    assert [names[each.index] for each in refused] == ["a2", *["a3", "a4", "a5"] * is_ordered]
    assert {each.error.quota for each in refused} == {"max_pending"}
    assert outcomes[3].type == "b1" and outcomes[3].created
    assert ("a3" in types_in(transport.requests)[1]) != is_ordered


def test_a_batch_that_was_withheld_whole_does_not_show_its_queue_to_be_unordered():
    full = QuotaExceeded("it is full", "QUOTA_MAX_PENDING")
    transport = InstantTransport(lambda request: answer_for(request, True, a2=full))
    list(raftsched.Client(transport=transport).submit_each(tasks("a1", "a2", "a3", "a4", "a5")))
    assert types_in(transport.requests) == [["a1", "a2"]]


def test_no_task_is_sent_after_one_of_its_key_whose_outcome_is_unknown():
    def answer(request):
        raise raftsched.OutcomeUnknown("no answer")

    transport = InstantTransport(answer)
    client = raftsched.Client(transport=transport, timeout=0.11)
    errors = [type(each.error) for each in client.submit_each(tasks("a1", "a2", "a3"))]
    assert errors == [raftsched.OutcomeUnknown] * 2 + [Unavailable]
    assert ["a3"] not in types_in(transport.requests)
