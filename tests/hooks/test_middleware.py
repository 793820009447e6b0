import asyncio
import threading
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal

import pytest

import raftsched
from raftsched import InvalidArgument, Outcome, State
from raftsched.testing import cluster

bound = ContextVar("bound")
kinds = pytest.mark.parametrize("async_handler", [False, True])
hook_kinds = pytest.mark.parametrize("async_hook", [False, True])


def add_middleware(app, is_async, manager):
    def plain(ctx):
        with contextmanager(manager)(ctx):
            yield

    async def coroutine(ctx):
        await asyncio.sleep(0)
        with contextmanager(manager)(ctx):
            yield
        await asyncio.sleep(0)

    app.middleware(coroutine if is_async else plain)


def add_handler(app, is_async, body, **options):
    async def coroutine():
        return body()

    return app.task(name="job", **options)(coroutine if is_async else body)


@kinds
@hook_kinds
def test_middleware_nests_on_the_handlers_thread(real_app, async_handler, async_hook):
    events = []
    job = add_handler(
        real_app, async_handler, lambda: events.append((bound.get(), threading.get_ident()))
    )
    for name, is_async in ("outer", async_hook), ("inner", not async_hook):

        def manager(ctx, name=name):
            token = bound.set(f"{name} {ctx.type}")
            events.append((name, threading.get_ident()))
            yield
            bound.reset(token)
            events.append((f"/{name}", threading.get_ident()))

        add_middleware(real_app, is_async, manager)
    with raftsched.Worker(real_app):
        job.wait(job.submit(), 30)
    names, threads = zip(*events, strict=True)
    assert names == ("outer", "inner", "inner job", "/inner", "/outer")
    assert len(set(threads)) == 1


@kinds
@hook_kinds
def test_each_way_for_middleware_to_end_an_attempt(async_handler, async_hook):
    app, calls, caught = raftsched.App(), [], []

    def body():
        calls.append(raftsched.context().attempt)
        raise raftsched.Snooze(1) if len(calls) == 1 else KeyError("handler")

    def manager(ctx):
        if ctx.attempt == 1:
            raise ConnectionError("before")
        try:
            yield
        except Exception as error:
            caught.append(type(error))
            if ctx.attempt == 2:
                raise

    job = add_handler(app, async_handler, body)
    add_middleware(app, async_hook, manager)
    with cluster(app):
        task = app.client.wait(job.submit().id, 60)
    assert (task.result, calls) == (None, [2, 2, 3])
    assert caught == [raftsched.Snooze, KeyError, KeyError]
    assert [a.error.split("\n")[0] for a in task.attempts if a.outcome is Outcome.FAILED] == [
        "ConnectionError: before",
        "KeyError: 'handler'",
    ]


def test_a_hook_of_the_wrong_shape_is_refused_at_import():
    app = raftsched.App()

    def no_context():
        yield

    async def coroutine(task): ...

    with pytest.raises(TypeError, match="yields once"):
        app.lifespan(lambda: None)
    with pytest.raises(TypeError, match=r"must take \(ctx\)"):
        app.middleware(no_context)
    with pytest.raises(TypeError, match="plain `def`"):
        app.on_submit(coroutine)


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (ConnectionResetError(), 4),
        (ExceptionGroup("", [KeyError(), ConnectionError()]), 4),
        (KeyError(), 1),
        (raftsched.PermanentError(), 1),
    ],
)
def test_retry_on_retries_only_what_it_names(error, attempts):
    def body():
        raise error

    job = add_handler(app := raftsched.App(), False, body, retry_on=ConnectionError)
    with cluster(app):
        task = app.client.wait(job.submit().id, 600)
    assert (task.state, len(task.attempts)) == (State.FAILED, attempts)


def test_retry_on_leaves_a_payload_that_does_not_fit_to_a_newer_worker():
    add_handler(app := raftsched.App(), False, lambda: None, retry_on=())
    with cluster(app) as running:
        task = app.client.submit("job", {"added_later": 1})
        running.advance()
        assert not app.client.get(task.id).state.finished
    with pytest.raises(InvalidArgument, match="retry_on must be exception classes"):
        add_handler(raftsched.App(), False, lambda: None, retry_on="KeyError")


@dataclass
class Receipt:
    amount: Decimal


def test_wait_returns_the_declared_type_and_refuses_another_task():
    app = raftsched.App()

    @app.task
    def charge(amount: Decimal) -> Receipt:
        return Receipt(amount)

    @app.task
    def liar() -> Receipt:
        return 7

    with cluster(app):
        task = charge.submit(Decimal("9.90"))
        assert charge.wait(task) == charge.wait(task.id) == Receipt(Decimal("9.90"))
        with pytest.raises(InvalidArgument, match="of type charge, not liar"):
            liar.wait(task)
        with pytest.raises(raftsched.FailedPrecondition, match="does not fit what liar returns"):
            liar.wait(liar.submit())
        with pytest.raises(TimeoutError):
            charge.wait(charge.options(delay=60).submit(Decimal(1)), timeout=1)


def test_a_taken_name_names_both_modules():
    app = raftsched.App()
    app.task(name="job")(add_handler)
    with pytest.raises(InvalidArgument, match=r"test_middleware\.add_handler.*threading\.current"):
        app.task(name="job")(threading.current_thread)


def test_the_apps_timeout_is_its_clients():
    assert raftsched.App(timeout=3).client._nodes.timeout_s == 3
    with pytest.raises(InvalidArgument, match="timeout"):
        raftsched.App(timeout=0)
