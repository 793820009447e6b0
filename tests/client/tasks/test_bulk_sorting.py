"""A bulk is sent sorted by slot, and in fewer calls at a time while the cluster is slow."""

import asyncio
import itertools
import random
from types import SimpleNamespace

import pytest

import raftsched
from raftsched import NewTask, Refusal, ids, limits
from raftsched.client.tasks import batch, chunks, submit_many
from raftsched.client.transport.window import BulkWindow
from tests.client.scripted import HeldTransport, InstantTransport, accept, fail_with
from tests.client.tasks.test_key_order import answer_for, open_calls


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """It stands still unless the test moves it."""
    clock = SimpleNamespace(now_s=0.0, monotonic=lambda: clock.now_s)
    for module in chunks, submit_many:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(chunks, "random", random.Random(1))
    return clock


@pytest.fixture
def batches_of_ten(monkeypatch):
    for module in batch, chunks:
        monkeypatch.setattr(module, "MAX_TASKS", 10)


def numbered(numbers):
    return (NewTask("t", number, id=f"id{number}") for number in numbers)


def sent_ids(transport):
    return [task.id for request in transport.requests for task in request.tasks]


def test_each_call_of_scattered_ids_reaches_few_partitions():
    transport = InstantTransport()
    tasks = raftsched.Client(transport=transport).submit_many(numbered(range(8000)))
    assert [(task.id, task.payload) for task in tasks] == [(f"id{n}", n) for n in range(8000)]
    assert [len(request.tasks) for request in transport.requests] == [1000] * 8
    for request in transport.requests:
        slots = ids.slots_of(request.tenant, [task.id for task in request.tasks])
        assert len({slot * 18 // limits.SLOTS for slot in slots}) <= 4


@pytest.mark.parametrize("count", [0, 10, 11, 80, 81, 235])
def test_outcomes_keep_the_order_of_the_input(batches_of_ten, count):
    kinds = random.Random(count).choices(["t", "taken", "not valid"], [8, 1, 1], k=count)
    transport = InstantTransport(lambda r: accept(r, {"taken": raftsched.AlreadyExists("taken")}))
    tasks = [NewTask(kind, n, id=f"id{n}") for n, kind in enumerate(kinds)]
    outcomes = list(raftsched.Client(transport=transport).submit_each(tasks))
    reasons = {"taken": "ALREADY_EXISTS", "not valid": "INVALID_ARGUMENT"}
    assert [
        (each.index, each.id, each.error.reason)
        if isinstance(each, Refusal)
        else (each.payload, each.id, None)
        for each in outcomes
    ] == [(n, f"id{n}", reasons.get(kind)) for n, kind in enumerate(kinds)]
    assert len(sent_ids(transport)) == count - kinds.count("not valid")


@pytest.mark.parametrize("field", ["id", "key"])
def test_tasks_of_one_id_or_key_stay_in_order_and_never_overlap(batches_of_ten, field):
    names = random.Random(2).choices("abcdefghijklmnopqrstuvw", k=200)
    tasks = [NewTask("t", n, queue="q", **{field: name}) for n, name in enumerate(names)]

    async def scenario():
        transport, sent = HeldTransport(), []
        client = raftsched.AsyncClient(transport=transport)
        submitting = asyncio.create_task(client.submit_many(tasks))
        while calls := await open_calls(transport):
            roots = [{ids.root_of(task.id) for task in request.tasks} for request, _ in calls]
            assert all(a.isdisjoint(b) for a, b in itertools.combinations(roots, 2))
            for request, future in calls:
                sent += [int(task.payload) for task in request.tasks]
                future.set_result(answer_for(request, is_ordered=True))
        await submitting
        return sent

    sent = asyncio.run(scenario())
    assert sent != sorted(sent)
    assert sorted(sent, key=names.__getitem__) == sorted(range(200), key=names.__getitem__)


def test_tasks_are_not_sorted_past_one_with_dependencies(batches_of_ten):
    transport, tasks = InstantTransport(), list(numbered(range(40)))
    tasks[35] = NewTask("t", id="id35", depends_on=["id3"])
    raftsched.Client(transport=transport).submit_many(tasks)
    assert sent_ids(transport) == [task.id for task in tasks]


def test_sorting_makes_no_call_too_large():
    large = NewTask("t", bytes(limits.MAX_PAYLOAD_BYTES), key="k")  # Its copies share a slot.
    tasks = [task if n % 250 else large for n, task in enumerate(numbered(range(6000)))]
    transport = InstantTransport()
    assert len(raftsched.Client(transport=transport).submit_many(tasks)) == 6000
    assert max(request.ByteSize() for request in transport.requests) < limits.MAX_CALL_BYTES


def test_an_endless_input_is_read_only_so_far_ahead(batches_of_ten):
    numbers = itertools.count()
    outcomes = raftsched.Client(transport=InstantTransport()).submit_each(numbered(numbers))
    assert [task.payload for task in itertools.islice(outcomes, 801)] == list(range(801))
    assert next(numbers) <= 800 + 3 * 80


def test_a_slow_input_is_sent_batch_by_batch(batches_of_ten, clock):
    def slowly():
        for number in range(40):
            assert len(transport.requests) == number // 10
            clock.now_s += 0.1
            yield number

    transport = InstantTransport()
    assert len(raftsched.Client(transport=transport).submit_many(numbered(slowly()))) == 40


def test_what_was_read_ahead_is_refused_unsent_once_the_cluster_is_lost(batches_of_ten):
    transport, numbers = InstantTransport(fail_with(raftsched.OutcomeUnknown("no answer"))), []
    client = raftsched.Client(transport=transport, timeout=0.05)
    outcomes = list(client.submit_each(numbered(numbers.append(n) or n for n in range(1000))))
    assert [each.index for each in outcomes] == numbers and len(numbers) < 200
    unknown = {each.id for each in outcomes if isinstance(each.error, raftsched.OutcomeUnknown)}
    assert unknown == set(sent_ids(transport)) and len(unknown) == 40


def test_fewer_calls_overlap_while_they_are_slow(batches_of_ten, clock):
    async def scenario():
        transport, seen = HeldTransport(), []
        client = raftsched.AsyncClient(transport=transport)
        submitting = asyncio.create_task(client.submit_many([NewTask("t")] * 160))
        while calls := await open_calls(transport):
            seen.append(len(calls))
            clock.now_s += 3 if len(seen) <= 3 else 0.1
            for request, future in calls:
                future.set_result(accept(request))
        assert len(await submitting) == 160
        return seen

    assert asyncio.run(scenario()) == [4, 1, 1, 1, 2, 4, 3]


def test_a_call_is_given_longer_after_a_slow_one_but_never_all_the_time():
    window, holds_s = BulkWindow(timeout_s=15), []
    for took_s in 0.1, 3, 14, 0.1:
        window.note_call(took_s)
        holds_s.append(window.hold_s)
    assert holds_s == [3, 6, 7.5, 3]
