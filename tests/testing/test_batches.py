"""Batch handlers on the test cluster: what a handler gets, and what becomes of each item."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest

import raftsched
from raftsched import InvalidArgument, PermanentError, Snooze, State, testing
from raftsched.v1.task_service_pb2 import GetTaskRequest


@dataclass
class Doc:
    id: int
    price: Decimal = Decimal(0)


@pytest.fixture
def app():
    return raftsched.App()


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.ERROR)
    yield
    logging.disable(logging.NOTSET)


def submit_all(app, handler, items):
    return [task.id for task in app.client.submit_many(map(handler.new_task, items))]


def states(app, ids):
    found = app.client.get_many(ids)
    return [found[each].state for each in ids]


@pytest.mark.parametrize("is_async", [False, True])
def test_items_arrive_typed_and_each_gets_its_own_result(app, is_async):
    calls = []

    def plain(docs: list[Doc]) -> list[Decimal | Exception] | None:
        calls.append(docs)
        return [doc.price * 2 for doc in docs]

    async def awaited(docs: list[Doc]) -> list[Decimal | Exception] | None:
        return plain(docs)

    double = app.batch(max_size=3, max_wait=2)(awaited if is_async else plain)
    docs = [Doc(number, Decimal("1.10") * number) for number in range(4)]
    with testing.cluster(app) as cluster:
        tasks = [double.submit(doc) for doc in docs]
        start = cluster.now
        cluster.advance(1.9)
        assert calls == [docs[:3]]
        assert [double.wait(task) for task in tasks] == [doc.price * 2 for doc in docs]
        assert calls == [docs[:3], docs[3:]]
        assert cluster.now - start == timedelta(seconds=2)


def test_the_wait_counts_from_the_first_item(app):
    calls = []
    note = app.batch(10, 5, name="note")(lambda items: calls.append(items))
    with testing.cluster(app) as cluster:
        for number in range(4):
            note.submit(number)
            cluster.advance(2)
        assert calls == [[0, 1, 2]]


def test_a_payload_is_the_item_itself(app):
    @app.batch(max_wait=0)
    def index(docs: list[Doc]) -> list[int]:
        return [doc.id for doc in docs]

    @app.schedule(every=60, payload={"id": 3})
    @app.batch(max_wait=0)
    def refresh(docs: list[Doc]) -> None:
        refreshed.extend(docs)

    @app.batch(max_wait=0, content_type="image/png")
    def measure(images: list[bytes]) -> list[int]:
        return [len(image) for image in images]

    refreshed = []
    with testing.cluster(app) as cluster:
        assert index.submit(Doc(1)).payload == {"id": 1, "price": "0"}
        assert index.wait(app.client.submit("index", {"id": 2})) == 2
        assert measure.wait(measure.submit(b"\x89PNG")) == 4
        cluster.advance(100)
        assert refreshed[0] == Doc(3)


def test_a_returned_exception_is_about_its_item_alone(app):
    @app.batch(max_wait=0, retry_on=OSError, retry_delay=60)
    def mixed(numbers: list[int]):
        return [7, OSError("later"), KeyError("no"), PermanentError("never"), Snooze(9), object()]

    with testing.cluster(app) as cluster:
        ids = submit_all(app, mixed, range(6))
        cluster.advance()
        tasks = [app.client.get(each) for each in ids]
    expected = "SUCCEEDED RETRYING FAILED FAILED SCHEDULED FAILED"
    assert [task.state.name for task in tasks] == expected.split()
    assert tasks[1].error == "OSError: later"
    assert "cannot be written as JSON" in tasks[5].error


@pytest.mark.parametrize(
    ("payload", "error"),
    [({"id": "x"}, "the item does not fit index"), ([1], "does not fit"), (b"{", "not valid JSON")],
)
def test_an_item_that_does_not_fit_fails_alone(app, payload, error):
    @app.batch(max_wait=0, max_attempts=1)
    def index(docs: list[Doc]) -> list[str]:
        return [f"{d.id} {i.task_id}" for d, i in zip(docs, raftsched.context().items, strict=True)]

    with testing.cluster(app) as cluster:
        index.options(id="a").submit(Doc(1))
        data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        app.client.submit("index", data, id="b", content_type="application/json")
        index.options(id="c").submit(Doc(3))
        cluster.advance()
        assert [index.wait(each) for each in "ac"] == ["1 a", "3 c"]
        assert error in app.client.get("b").error


@pytest.mark.parametrize(
    ("returned", "said"), [([1], "a list of length 1"), ({}, "a value of type dict")]
)
def test_a_result_of_the_wrong_shape_fails_every_item_and_says_why(app, returned, said):
    short = app.batch(max_wait=0, name="short")(lambda items: returned)
    with testing.cluster(app) as cluster:
        ids = submit_all(app, short, range(3))
        cluster.advance()
        for task in app.client.get_many(ids).values():
            assert task.state is State.RETRYING
            assert f"returned {said} for a batch of size 3" in task.error


@pytest.mark.parametrize("error", [ValueError, PermanentError, KeyError])
def test_one_bad_item_of_500_is_the_only_dead_letter(app, error):
    sizes = []

    @app.batch(max_size=500, max_wait=2, retry_on=ValueError)
    def index(numbers: list[int]) -> None:
        if 137 in numbers:
            sizes.append(len(numbers))
            raise error("137")

    with testing.cluster(app) as cluster:
        ids = submit_all(app, index, range(500))
        cluster.advance(60)
        ended = states(app, ids)
    assert ended.pop(137) is State.FAILED
    assert set(ended) == {State.SUCCEEDED}
    assert (len(sizes), sizes[0], sizes[-1]) == (4, 500, 1)
    assert sizes[1] <= 63
    assert sizes[2] <= 8


def test_a_last_attempt_runs_alone_and_retries_do_not_join_new_items(app):
    calls = []

    @app.batch(max_size=100, max_wait=5, max_attempts=2)
    def index(numbers: list[int]) -> None:
        calls.append(numbers)
        assert 0 not in numbers

    with testing.cluster(app) as cluster:
        submit_all(app, index, range(3))
        cluster.advance(5)
        submit_all(app, index, [7, 8])
        cluster.advance(60)
    assert calls[0] == [0, 1, 2]
    assert sorted(calls[1:]) == [[0], [1], [2], [7, 8]]


def test_a_snooze_spends_no_attempt_and_keeps_the_batch_whole(app):
    calls = []

    @app.batch(max_size=20)
    def index(numbers: list[int]) -> None:
        calls.append((len(numbers), raftsched.context().attempt))
        if len(calls) == 1:
            raise Snooze(30)

    with testing.cluster(app) as cluster:
        submit_all(app, index, range(20))
        cluster.advance(60)
    assert calls == [(20, 1), (20, 1)]


def test_a_batch_is_bounded_in_bytes_and_grows_again(app):
    calls = []
    store = app.batch(50, max_bytes=1000, name="store")(lambda texts: calls.append(len(texts)))
    with testing.cluster(app) as cluster:
        submit_all(app, store, ["x" * 298] * 7 + ["x" * 5000])
        cluster.advance(5)
        assert calls == [3, 3, 1, 1]
        submit_all(app, store, ["x"] * 101)
        cluster.advance(5)
        assert calls[4:] == [1, 50, 50]


def test_queues_are_not_mixed(app):
    calls = []
    note = app.batch(name="note")(lambda items: calls.append((raftsched.context().queue, items)))
    with testing.cluster(app) as cluster:
        for number, queue in enumerate("abab"):
            note.options(queue=queue).submit(number)
        cluster.advance(5)
    assert sorted(calls) == [("a", [0, 2]), ("b", [1, 3])]


def test_gathering_spends_neither_the_timeout_nor_the_lease(app):
    note = app.batch(10, 3600, name="note", timeout=1, max_attempts=1)(lambda items: items)
    with testing.cluster(app) as cluster:
        task = note.submit(7)
        for _ in range(100):
            cluster.advance(30)
        assert note.wait(task) == 7
        assert len(app.client.get(task.id).attempts) == 1


def test_a_batch_starts_in_time_for_an_items_deadline(app):
    note = app.batch(10, 600, name="note")(lambda items: items)
    with testing.cluster(app) as cluster:
        start = cluster.now
        assert note.wait(note.options(expires=start + timedelta(seconds=30)).submit(7)) == 7
        assert cluster.now - start < timedelta(seconds=30)


def test_each_item_has_its_own_timeout(app):
    @app.batch(max_wait=0, max_attempts=1)
    def slow(numbers: list[int]) -> list[int]:
        with suppress(TimeoutError):
            app.client.wait("later", timeout=20)
        return numbers

    with testing.cluster(app) as cluster:
        app.client.submit("unserved", id="later")
        short, long = (slow.options(timeout=each).submit(each) for each in (10, 30))
        cluster.advance(60)
        assert "outran its timeout of 10 s" in app.client.get(short.id).error
        assert slow.wait(long) == 30


def test_a_cancelled_item_leaves_its_batch_and_frees_its_limit(app):
    calls = []
    note = app.batch(3, 10, name="note")(lambda items: calls.append(items))
    with testing.cluster(app) as cluster:
        app.client.set_queue("default", max_running=2)
        ids = submit_all(app, note, range(3))
        cluster.advance(1)
        app.client.cancel(ids[0])
        cluster.advance(10)
    assert calls == [[1, 2]]


def test_limits_count_items(app):
    calls = []
    note = app.batch(100, 1, name="note")(lambda items: calls.append(len(items)))
    with testing.cluster(app) as cluster:
        app.client.set_queue("default", max_running=4)
        submit_all(app, note, range(10))
        cluster.advance(10)
    assert calls == [4, 4, 2]


def test_a_rate_counts_items(app):
    calls = []
    note = app.batch(100, 2.5, name="note")(lambda items: calls.append(len(items)))
    with testing.cluster(app) as cluster:
        app.client.set_queue("default", rate="1/s", burst=1)
        submit_all(app, note, range(6))
        cluster.advance(10)
    assert calls == [3, 3]


@pytest.mark.parametrize("setting", [{"key_max_running": 1}, {"ordered": True}])
def test_a_batch_has_one_item_of_each_key_that_runs_one_at_a_time(app, setting):
    calls = []
    note = app.batch(name="note")(lambda items: calls.append(sorted(items)))
    with testing.cluster(app) as cluster:
        app.client.set_queue("default", **setting)
        for item in "a1", "a2", "b1", "a3", "b2":
            note.options(key=item[0]).submit(item)
        cluster.advance(10)
    assert calls == [["a1", "b1"], ["a2", "b2"], ["a3"]]


@pytest.mark.parametrize("of_item", [False, True])
def test_a_durable_call_is_refused(app, of_item):
    @app.batch(max_wait=0)
    def steps(numbers: list[int]) -> None:
        context = raftsched.context()
        (context.items[0] if of_item else context).step("one", int)

    with testing.cluster(app) as cluster:
        task = steps.submit(1)
        cluster.advance(60)
        assert "cannot be used in a batch handler" in app.client.get(task.id).error


def test_middleware_runs_once_round_a_batch_and_sees_what_its_items_share(app):
    seen = []

    @app.middleware
    def transaction(ctx):
        yield
        seen.append((ctx.task_id, ctx.headers, [item.headers["user"] for item in ctx.items]))
        raise OSError("the commit failed")

    note = app.batch(max_wait=0, name="note", max_attempts=1)(lambda items: items)
    with testing.cluster(app) as cluster:
        for user in "ab":
            note.options(id=user, headers={"user": user, "region": "eu"}).submit(1)
        cluster.advance()
        assert states(app, ["a", "b"]) == [State.FAILED] * 2
    assert seen == [("a", {"region": "eu"}, ["a", "b"])]


def test_only_items_have_idempotency_keys(app):
    @app.batch(max_wait=0)
    def keys(numbers: list[int]) -> list[str]:
        with pytest.raises(RuntimeError, match=r"use context\(\).items\[i\].idempotency_key"):
            raftsched.context().idempotency_key  # noqa: B018
        return [item.idempotency_key for item in raftsched.context().items]

    with testing.cluster(app):
        assert len({keys.wait(each) for each in submit_all(app, keys, [1, 1])}) == 2


def test_every_item_has_the_log_and_a_long_one_is_kept_whole_once(app):
    @app.batch(max_size=200)
    def chatty(numbers: list[int]) -> None:
        print("first", "x" * 10_000, "last")

    with testing.cluster(app) as cluster:
        ids = submit_all(app, chatty, range(200))
        cluster.advance()
        whole, cut = (next(app.client.logs(each)).text for each in ids[:2])
    assert len(whole) > 10_000
    assert len(cut) < 1500
    assert cut.startswith(f"[Task {ids[0]} has the batch's whole log.]\nfirst")
    assert cut.endswith("last\n")


def test_a_codec_covers_items_results_and_errors():
    class Reversed:
        encode = decode = staticmethod(lambda data: data[::-1])

    app = raftsched.App(codec=Reversed())

    @app.batch(max_wait=0, max_attempts=1)
    def shout(words: list[str]) -> list[str | Exception]:
        return [words[0].upper(), ValueError(words[1])]

    with testing.cluster(app) as cluster:
        good, bad = submit_all(app, shout, ["hello", "secret"])
        assert shout.wait(good) == "HELLO"
        assert app.client.get(bad).error == "ValueError: secret"
        for each in good, bad:
            request = GetTaskRequest(id=each)
            stored = cluster.call("/raftsched.v1.TaskService/GetTask", request).SerializeToString()
            assert not any(word in stored for word in (b"hello", b"HELLO", b"secret"))


def test_results_of_items_are_typed_inputs_of_their_dependents(app):
    @app.batch(max_wait=1)
    def price(docs: list[Doc]) -> list[Decimal | Exception]:
        sizes.append(len(docs))
        return [doc.price for doc in docs]

    @app.task
    def total() -> Decimal:
        return sum(raftsched.context().inputs.values())

    sizes = []
    with testing.cluster(app):
        parts = [price.options(id=str(n)).submit(Doc(n, Decimal("0.1"))) for n in range(3)]
        last = total.options(depends_on=[each.id for each in parts]).submit()
        assert total.wait(last) == Decimal("0.3")
    assert sizes == [3]


def test_a_batch_handler_can_be_called_as_a_plain_function(app):
    @app.batch
    def ids(numbers: list[int]) -> list[str]:
        return [item.task_id for item in raftsched.context().items]

    with testing.context(items=2):
        assert ids([5, 6]) == ["test-0", "test-1"]


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": 0},
        {"max_size": 5001},
        {"max_size": "9"},
        {"max_wait": -1},
        {"max_wait": 3601},
        {"max_bytes": 0},
    ],
)
def test_bad_limits_are_refused_at_import(app, options):
    with pytest.raises(InvalidArgument, match=next(iter(options))):
        app.batch(**options)


def test_a_function_that_takes_no_list_is_refused_at_import(app):
    def none() -> None: ...
    def two(docs: list[Doc], more: int) -> None: ...
    def single(doc: Doc) -> None: ...
    def scalar(docs: list[Doc]) -> int: ...

    for function in none, two, single, scalar:
        with pytest.raises(TypeError, match=f"{function.__name__}: a batch handler takes"):
            app.batch(function)


def test_submit_takes_one_item_of_the_right_type(app):
    @app.batch
    def index(docs: "list[Doc]") -> None: ...

    with pytest.raises(InvalidArgument, match="got `array`"):
        index.submit([Doc(1), Doc(2)])
    with pytest.raises(TypeError, match="takes one item"):
        index.submit(Doc(1), Doc(2))
