import asyncio
import itertools
import json
import sqlite3
from contextlib import closing

import pytest

import raftsched
from raftsched import InvalidArgument, NewTask, limits
from raftsched.testing import cluster
from tests.worker.processes import raftctl


@pytest.fixture
def app():
    app, numbers = raftsched.App(), itertools.count(1)

    @app.task(headers={"from": "decorator"})
    def echo() -> dict[str, str]:
        return raftsched.context().headers

    @app.on_submit
    def stamp(task):
        task.headers["n"] = str(next(numbers))
        task.headers["absent"] = None

    return app


def headers(n, **others):
    return {"from": "decorator", "n": str(n), **others}


def test_the_hook_runs_once_for_each_way_to_submit(app):
    echo, shared = app.task_types["echo"], NewTask("echo", headers={"own": "x"})
    with cluster(app) as running, closing(sqlite3.connect(":memory:")) as database:
        raftsched.outbox.create_table(database)
        tasks = [echo.submit(), asyncio.run(echo.submit_async()), app.client.submit("echo")]
        tasks += [asyncio.run(running.async_client.submit("echo")), echo.submit_in(database)]
        running.relay(database)
        assert [echo.wait(each) for each in tasks] == [headers(n) for n in range(1, 6)]
        many = app.client.submit_many([shared, shared])
        assert [echo.wait(each) for each in many] == [headers(6, own="x"), headers(7, own="x")]
    assert (shared.headers, echo.defaults["headers"]) == ({"own": "x"}, {"from": "decorator"})


def test_a_hook_may_submit_or_refuse(app):
    @app.on_submit
    def guard(task):
        if task.id == "refused":
            raise PermissionError
        if task.id == "first":
            app.client.submit("echo", id="second")

    with cluster(app):
        asyncio.run(app.task_types["echo"].options(id="first").submit_async())
        with pytest.raises(PermissionError):
            app.client.submit("echo", id="refused")
        assert [task.id for task in app.client.list()] == ["first", "second"]


@pytest.mark.parametrize("task_type", ["echo", "unknown"])
def test_headers_are_not_content(app, task_type):
    with cluster(app):
        app.client.submit(task_type, id="t")
        assert not app.client.submit(task_type, id="t", headers={"more": "x"}).created
        assert app.client.get("t").headers["n"] == "1"
        app.client.submit(task_type, id="t", replace=True)
        assert app.client.get("t").headers["n"] == "3"


def test_schedules_runs_steps_shards_and_followers_pass_them_on(app):
    echo = app.task_types["echo"]
    app.workflow("next", [echo.step()])
    app.workflow("flow", [echo.step(shards=2, headers={"n": "step", "s": "x"})], on_success="next")
    with cluster(app) as running:
        run = app.client.wait(app.client.run_workflow("flow").id)
        assert run.result == {"echo": [headers(1, s="x")] * 2}
        assert app.client.wait(run.run.followers[0]).result == {"echo": headers(1)}
        app.client.put_schedule("tick", echo, every=60, headers={"n": "schedule"})
        running.advance(180)
        first, *_ = app.client.schedule_runs("tick")
        assert echo.wait(first.task) == headers("schedule")


@pytest.mark.parametrize(
    "bad", [{"a b": "x"}, {"a": 1}, {"a": "\ud800"}, ["a"], {"a": "x" * limits.MAX_HEADERS_BYTES}]
)
def test_bad_headers_are_refused(real_app, bad):
    with pytest.raises(InvalidArgument, match="header"):
        real_app.client.submit("echo", headers=bad)


def test_raftctl_takes_them_from_flags_and_files(real_app, tmp_path):
    def run(*arguments):
        settings = real_app.settings
        done = raftctl(
            *arguments, "--endpoints", settings.endpoints[0], "--tenant", settings.tenant
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    (tmp_path / "t.csv").write_text("id,type,headers\nt,echo,b=2\n")
    (tmp_path / "s.yaml").write_text(
        "schedules:\n- name: s\n  every: 1h\n  task: {type: echo, headers: {c: 3}}\n"
    )
    run("task", "submit", "-f", str(tmp_path / "t.csv"), "--header", "a=1")
    run("apply", "-f", str(tmp_path / "s.yaml"))
    assert json.loads(run("task", "get", "t", "-o", "json"))["headers"] == {"a": "1", "b": "2"}
    assert real_app.client.get_schedule("s").definition.options["headers"] == {"c": "3"}


def test_they_are_refused_until_the_cluster_can_store_them(monkeypatch):
    with cluster() as running, monkeypatch.context() as patch:
        client, given = running.client, {"headers": {"a": "b"}}
        formats = running._machine.node.peers.formats
        patch.setattr(
            type(formats), "in_use", property(lambda _: 1, lambda *_: None), raising=False
        )
        refused, accepted = client.submit_each([NewTask("t", **given), NewTask("t")])
        assert (refused.error.reason, accepted.created) == ("UPGRADE_PENDING", True)
        steps = [raftsched.Step("t", **given)]
        for call in (
            lambda: client.put_schedule("s", "t", every=60, **given),
            lambda: client.put_workflow("w", steps),
            lambda: client.run_workflow("w", steps=steps),
        ):
            with pytest.raises(raftsched.FailedPrecondition, match="headers need format 2"):
                call()
