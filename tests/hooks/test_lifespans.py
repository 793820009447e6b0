import asyncio
import os
import signal

import pytest

import raftsched
from tests.hooks import hooked
from tests.worker.processes import worker_process
from tests.worker.scripted import until


@pytest.fixture
def journal(tmp_path, monkeypatch):
    (path := tmp_path / "journal").touch()
    monkeypatch.setenv("HOOKED_JOURNAL", str(path))
    return lambda: path.read_text().split()


def with_two_lifespans(app, events):
    @app.lifespan
    def first():
        events.append("first")
        yield
        events.append("/first")

    @app.lifespan
    async def second():
        app.state.loop, task = asyncio.get_running_loop(), asyncio.current_task()
        events.append("second")
        yield
        assert asyncio.current_task() is task
        events.append("/second")

    @app.task
    async def on_that_loop() -> bool:
        events.append("handler")
        return asyncio.get_running_loop() is app.state.loop

    return on_that_loop


IN_ORDER = ["first", "second", "handler", "/second", "/first"]


@pytest.mark.parametrize("runner", [raftsched.Worker, raftsched.testing.cluster])
def test_lifespans_surround_the_handlers_and_share_their_loop(real_app, runner):
    handler = with_two_lifespans(real_app, events := [])
    with runner(real_app):
        assert handler.wait(handler.submit(), 30) is True
    assert events == IN_ORDER


@pytest.mark.parametrize("runner", [raftsched.Worker, raftsched.testing.cluster])
def test_a_lifespan_that_fails_stops_the_start_and_exits_the_earlier(real_app, runner):
    with_two_lifespans(real_app, events := [])

    @real_app.lifespan
    async def broken():
        raise ConnectionError("no database")
        yield

    with pytest.raises(ConnectionError, match="no database"), runner(real_app):
        pass
    assert events == ["first", "second", "/second", "/first"]


def test_in_a_test_cluster_an_async_handler_can_wait_for_another_on_the_shared_loop():
    inner = with_two_lifespans(app := raftsched.App(), [])

    @app.task
    async def outer() -> bool:
        return await inner.wait_async(await inner.submit_async())

    with raftsched.testing.cluster(app):
        assert outer.wait(outer.submit(), 30) is True


def test_async_with_runs_on_the_callers_loop(real_app):
    handler = with_two_lifespans(real_app, events := [])

    async def main():
        async with raftsched.Worker(real_app):
            assert real_app.state.loop is asyncio.get_running_loop()
            assert await handler.wait_async(await handler.submit_async(), 30) is True
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
    assert events == IN_ORDER


@pytest.mark.parametrize("cancels", [1, 2])
def test_cancelling_serve_drains_and_cancelling_it_again_stops_it(real_app, cancels):
    with_two_lifespans(real_app, events := [])
    started, gate = asyncio.Event(), asyncio.Event()

    @real_app.task
    async def slow():
        started.set()
        try:
            await gate.wait()
            events.append("finished")
        finally:
            events.append("ended")

    async def main():
        serving = asyncio.create_task(raftsched.Worker(real_app).serve())
        await slow.submit_async()
        await started.wait()
        serving.cancel()
        await asyncio.to_thread(until, lambda: [w.slots for w in real_app.client.workers()] == [0])
        serving.cancel() if cancels == 2 else gate.set()
        with pytest.raises(asyncio.CancelledError):
            await serving

    asyncio.run(main())
    assert events[2:] == ["finished", "ended", "/second", "/first"][cancels - 1 :]


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_a_signal_exits_once_after_the_last_handler(real_app, journal, tmp_path, signum, busy):
    with worker_process(real_app.settings, app=["tests.hooks.hooked:app"]) as process:
        if busy:
            real_app.client.submit("gated", {"gate": str(tmp_path / "gate")})
        until(lambda: ("start" if busy else "enter") in journal())
        process.send_signal(signum)
        if busy:
            until(lambda: [worker.slots for worker in real_app.client.workers()] == [0])
            (tmp_path / "gate").touch()
        assert process.wait(30) == 0
    assert journal() == (["enter", "start", "end", "exit"] if busy else ["enter", "exit"])


def test_an_isolated_process_runs_every_hook_itself(real_app, journal, monkeypatch):
    monkeypatch.setattr(hooked.app, "settings", real_app.settings)
    with hooked.app.using(real_app.client), raftsched.Worker(hooked.app):
        task = hooked.isolated.options(headers={"h": "v"}).submit("secret")
        word, header, pid, is_same_loop = hooked.isolated.wait(task, 60)
        assert [each.text for each in real_app.client.logs(task.id)] == ["secret\n"]
    assert (word, header, is_same_loop) == ("secret", "v", True)
    assert pid != os.getpid()
    assert journal() == ["enter", "enter", "exit", "exit"]
    assert "secret" not in str(list(real_app.client.logs(task.id)))


def test_an_isolated_handler_does_not_run_without_a_hook_that_it_cannot_import(
    real_app, journal, monkeypatch
):
    monkeypatch.setattr(hooked.app, "settings", real_app.settings)
    monkeypatch.setattr(hooked.app.hooks, "middleware", [])

    @hooked.app.middleware
    def local(ctx):
        yield

    with hooked.app.using(real_app.client), raftsched.Worker(hooked.app):
        task = hooked.isolated.options(max_attempts=1).submit("word")
        with pytest.raises(raftsched.TaskFailed, match=r"does not register .*\.local"):
            hooked.isolated.wait(task, 60)


def test_state_that_no_lifespan_has_set_says_so():
    with pytest.raises(AttributeError, match=r"app\.state has no 'pool'.*lifespan"):
        raftsched.App().state.pool  # noqa: B018
