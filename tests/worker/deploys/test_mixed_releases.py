import functools

import pytest

import raftsched
from raftsched import Outcome, State
from raftsched.worker.execution.invoke import run_sync
from raftsched.worker.handler import Handler
from tests.worker.scripted import leased, until


def passing_through(function):
    return functools.wraps(function)(lambda **arguments: function(**arguments))


def injecting(function):
    return functools.wraps(function)(lambda **arguments: function(amount=1, **arguments))


def charge(amount: int):
    return amount


async def charge_async(amount: int):
    return amount


class Charger:
    def __call__(self, amount: int):
        return amount


def calls_itself_wrongly(amount: int):
    return calls_itself_wrongly()


def calls_another_wrongly(amount: int):
    return charge()


def report_on(function, payload):
    return run_sync(Handler("job", function), leased("job", payload=payload))


@pytest.mark.parametrize("function", [charge, charge_async, passing_through(charge), Charger()])
@pytest.mark.parametrize(
    ("payload", "named"),
    [(b"{}", "amount"), (b'{"amount": "x"}', "amount"), (b'{"amount": 1, "vat": 2}', "vat")],
)
def test_a_payload_that_does_not_fit_is_reported_as_a_mismatch(function, payload, named):
    report = report_on(function, payload)
    assert report.payload_mismatch and repr(named) in report.error


@pytest.mark.parametrize("function", [calls_itself_wrongly, calls_another_wrongly])
def test_a_type_error_in_the_handler_is_an_ordinary_failure(function):
    report = report_on(function, b'{"amount": 1}')
    assert "TypeError" in report.error and not report.payload_mismatch


def test_a_decorator_may_supply_an_argument():
    assert report_on(injecting(charge), b"{}").result == b"1"


def test_a_task_waits_for_the_release_that_can_run_it(app, endpoints):
    app.task(charge)
    new = raftsched.App(endpoints, tenant=app.settings.tenant)
    new.task(name="charge")(lambda amount, vat: amount + vat)
    task = app.client.submit("charge", {"amount": 1, "vat": 2}, at_most_once=True)
    with raftsched.Worker(app):
        until(lambda: "'vat'" in (app.client.explain(task.id).message or ""))
    with raftsched.Worker(new):
        task = app.client.wait(task.id, timeout=30)
    assert task.result == 3 and task.attempts[0].outcome is Outcome.RELEASED


def test_without_a_wait_a_mismatch_fails_and_names_the_argument(app):
    app.task(charge)
    task = app.client.submit("charge", {}, max_attempts=1)
    with raftsched.Worker(app, mismatch_wait=0):
        task = app.client.wait(task.id, timeout=30)
    assert task.state is State.FAILED and "'amount'" in task.error


def test_a_handler_runs_the_tasks_of_its_aliases(app):
    renamed = app.task(name="bill", aliases=["charge"], queue="money")(charge)
    tasks = app.client.submit("charge", {"amount": "7"}), renamed.submit(8)
    assert [task.type for task in tasks] == ["charge", "bill"]
    with raftsched.Worker(app):
        assert [app.client.wait(task.id, timeout=30).result for task in tasks] == [7, 8]


@pytest.mark.parametrize("aliases", [["charge"], ["bill"], ["old", "old"], ["no spaces"], [7]])
def test_an_alias_that_is_taken_or_no_name_is_refused(aliases):
    app = raftsched.App()
    app.task(charge)
    with pytest.raises(raftsched.InvalidArgument):
        app.task(name="bill", aliases=aliases)(charge)
    assert list(app.handlers) == ["charge"]
