"""A task function keeps its types and its options on every route to the cluster."""

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest

import raftsched
from raftsched import NewSchedule, NewTask, Step


class Booking(pydantic.BaseModel):
    id: UUID
    start: datetime
    length: timedelta


@dataclass
class Share:
    amount: Decimal


BOOKING = Booking(
    id=UUID(int=1),
    start=datetime(2030, 7, 1, 9, tzinfo=ZoneInfo("Europe/Paris")),
    length=timedelta(minutes=90),
)


@pytest.fixture
def app():
    return raftsched.App()


@pytest.fixture
def triple(app):
    @app.task(queue="money", max_attempts=2, labels={"team": "pay"})
    def triple(amount: Decimal):
        return amount * 3

    return triple


@pytest.fixture
def cluster(app):
    with raftsched.testing.cluster(app) as cluster:
        yield cluster


def outcome(app, task_id):
    task = app.client.wait(task_id, timeout=120)
    return task.result, task.queue, task.options["max_attempts"], task.labels["team"]


TEN, TRIPLED = {"amount": Decimal(10)}, ("30", "money", 2, "pay")


def test_every_way_to_submit(app, triple, cluster):
    tasks = [
        triple.submit(Decimal(10)),
        asyncio.run(triple.submit_async(amount=Decimal(10))),
        app.client.submit(triple, TEN),
        app.client.submit("triple", {"amount": "10"}),
        *app.client.submit_many(
            [triple.new_task(Decimal(10)), NewTask(triple, TEN), NewTask("triple", TEN)]
        ),
    ]
    assert [outcome(app, task.id) for task in tasks] == [TRIPLED] * 7


def test_the_calls_options_win_over_the_decorators(app, triple, cluster):
    chosen = triple.options(id=7, queue="first", priority="low")
    task = app.client.submit(chosen, TEN, queue="second", labels={"user": "7"})
    assert (task.id, task.queue, task.priority) == ("7", "second", raftsched.Priority.LOW)
    assert task.labels == {"team": "pay", "user": "7"}
    assert app.client.submit("triple", TEN, queue="third").queue == "third"


def test_a_borrowed_client_knows_the_app_only_while_it_is_borrowed(app, triple):
    with raftsched.testing.cluster() as cluster:
        with app.using(cluster.client):
            assert app.client.submit("triple").queue == "money"
        assert cluster.client.submit("triple").queue == "default"


def test_every_way_to_schedule(app, triple):
    app.schedule("declared", TEN, every=60)(triple)
    with raftsched.testing.cluster(app) as cluster:
        app.client.put_schedule("function", triple, TEN, every=60)
        app.client.put_schedule("name", "triple", TEN, every=60)
        app.client.put_schedules(
            [NewSchedule("a", triple, TEN, every=60), NewSchedule("b", "triple", TEN, every=60)]
        )
        cluster.advance(120)
        for name in "declared", "function", "name", "a", "b":
            assert outcome(app, next(app.client.schedule_runs(name)).task.id) == TRIPLED


def test_every_way_to_make_a_step(app):
    app.workflow("declared", [Step("triple")])  # before its handler is
    triple = app.task(name="triple", queue="money", max_attempts=2, labels={"team": "pay"})(_triple)
    steps = [triple.step("a"), Step("b", triple), Step("c", "triple"), Step(triple)]
    with raftsched.testing.cluster(app):
        app.client.put_workflow("put", steps)
        runs = [
            app.client.run_workflow("declared", TEN),
            app.client.run_workflow("put", {"amount": "10", "unused": 1}),
            app.client.run_workflow("ad-hoc", TEN, steps=steps),
        ]
        for run, count in zip(runs, (1, 4, 4), strict=True):
            app.client.wait(run.id, timeout=60)
            made = app.client.get_workflow_run(run.id).steps.values()
            assert [outcome(app, step.id) for step in made] == [TRIPLED] * count


def _triple(amount: Decimal):
    return amount * 3


def test_a_schedule_or_a_step_with_a_bad_argument_is_refused_where_it_is_declared(app, triple):
    untyped = app.task(name="untyped")(lambda amount: None)
    for function, payload in (untyped, TEN), (triple, {"amount": "ten"}):
        with pytest.raises(raftsched.InvalidArgument, match="argument 'amount'"):
            app.schedule(payload=payload, every=60)(function)
        with pytest.raises(raftsched.InvalidArgument, match="argument 'amount'"):
            app.workflow("w", [function.step(payload=payload)])
    with pytest.raises(raftsched.InvalidArgument, match="only for one submission"):
        app.workflow("w", [Step("a", triple.options(id="once"))])


def test_a_result_can_be_passed_to_a_handler_that_declares_its_type(app, cluster):
    seen = []

    @app.task
    def book() -> Booking:
        return BOOKING

    @app.task
    def confirm(booking: Booking) -> None:
        seen.append(booking)

    result = app.client.wait(book.submit().id, timeout=60).result
    confirm.submit(result)
    confirm.submit(BOOKING)
    cluster.advance()
    assert seen == [BOOKING, BOOKING]


def test_inputs_have_the_types_that_their_handlers_return(app, triple, cluster):
    seen = []
    app.task(name="report")(lambda: seen.append(raftsched.context().inputs))

    @app.task
    async def book() -> Booking:
        return BOOKING

    @app.task
    def split() -> Share:
        return Share(Decimal(raftsched.context().shard_index))

    # The names mislead, because it is the task behind an input that gives its type.
    steps = [book.step("split"), split.step("book", shards=2), triple.step()]
    run = app.client.run_workflow("w", TEN, steps=[*steps, Step("report", depends_on=steps)])
    cluster.advance()
    app.client.submit("report", depends_on=[book.options(id="b").submit().id, run.id])
    cluster.advance(5)
    assert seen == [
        {"split": BOOKING, "book": [Share(Decimal(0)), Share(Decimal(1))], "triple": "30"},
        {"b": BOOKING, run.id: {"report": None}},
    ]


def test_inputs_that_are_gathered_in_several_slices_all_keep_their_types(app, cluster, monkeypatch):
    monkeypatch.setattr("raftsched.core.workflows.work_budget.ENTRY_BUDGET", 5)

    @app.task
    def one() -> Decimal:
        return Decimal(1)

    total = app.task(name="total")(lambda: sum(raftsched.context().inputs.values()))
    parts = app.client.submit_many(one.new_task() for _ in range(12))
    task = total.options(depends_on=[part.id for part in parts]).submit()
    assert app.client.wait(task.id, timeout=60).result == "12"


def test_an_input_that_belies_its_annotation_fails_the_attempt_by_name(app, cluster):
    @app.task
    def book() -> Booking:
        return {}

    read = app.task(name="read", max_attempts=1)(lambda: raftsched.context().inputs)
    task = read.options(depends_on=book.options(id="b").submit().id).submit()
    error = app.client.wait(task.id, timeout=60).error
    assert error.startswith("input 'b': it does not fit what book returns")
