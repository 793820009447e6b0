import ast
import asyncio
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import raftsched
from tests.client.scripted import InstantTransport


@pytest.fixture
def app():
    app = raftsched.App()
    with app.using(raftsched.Client(transport=InstantTransport())):
        yield app


@pytest.fixture
def remind(app):
    @app.task(name="remind", queue="email", max_attempts=5, labels={"team": "ops"}, isolate=True)
    def send_reminder(user_id: int, tone: str = "kind") -> str:
        """Nudge a user."""
        return f"{tone} {user_id}"

    return send_reminder


def test_a_handler_is_registered_and_stays_a_plain_function(app, remind):
    handler = app.handlers["remind"]
    assert (handler.queue, handler.isolate, handler.function(1)) == ("email", True, "kind 1")
    assert (remind(7), remind.__name__, remind.__doc__) == (
        "kind 7",
        "send_reminder",
        "Nudge a user.",
    )


def test_the_bare_decorator_takes_the_functions_name(app):
    @app.task
    async def ping(self, options):
        pass

    assert app.handlers["ping"].queue == "default"
    assert ping.submit(self=1, options=2).payload == {"self": 1, "options": 2}


def test_an_option_comes_from_the_call_else_the_decorator(remind):
    chosen = remind.options(max_attempts=2, queue=None, labels={"user": "7"})
    task = chosen.options(id="r-7", timeout=timedelta(minutes=1)).submit(7, tone="firm")
    assert (task.id, task.type, task.payload) == ("r-7", "remind", {"user_id": 7, "tone": "firm"})
    assert (task.queue, task.labels) == ("email", {"team": "ops", "user": "7"})
    assert (task.options["max_attempts"], task.options["timeout"].seconds) == (2, 60)
    assert remind.submit(7).options["max_attempts"] == 5


def test_async_and_bulk_submissions_follow_the_borrowed_client(app, remind):
    transport, previous = InstantTransport(), app.client
    with app.using(raftsched.Client(transport=transport)):
        asyncio.run(remind.submit_async(user_id=1))
        app.client.submit_many([remind.new_task(2)])
    assert app.client is previous
    payloads = [request.tasks[0].payload for request in transport.requests]
    assert payloads == [b'{"user_id":1}', b'{"user_id":2}']


def test_arguments_that_the_handler_cannot_take_are_refused(remind):
    with pytest.raises(TypeError, match=r"remind: .*user_id"):
        remind.submit(user=7)


def test_a_faulty_handler_is_refused_when_it_is_declared(app, remind):
    with pytest.raises(raftsched.InvalidArgument, match="already has a handler"):
        app.task(name="remind")(lambda: None)
    with pytest.raises(raftsched.InvalidArgument, match="priority must be"):
        app.task(name="a", priority="urgent")(lambda: None)
    with pytest.raises(TypeError, match="cannot be positional"):
        app.task(name="b")(lambda *values: None)
    assert list(app.handlers) == ["remind"]


def test_every_export_resolves_and_is_known_to_type_checkers():
    tree = ast.parse(Path(raftsched.__file__).read_text())
    typed = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)} - {None}
    assert typed == {*raftsched.__all__, "outbox", "testing"}
    assert all(getattr(raftsched, name) for name in typed)


def test_the_clients_are_twins():
    def public(kind):
        return {name for name in vars(kind) if not name.startswith("_")}

    assert public(raftsched.Client) == public(raftsched.AsyncClient)


def test_the_import_and_the_help_load_nothing_heavy():
    program = (
        "import sys, raftsched.cli\n"
        "for line in ['--help', 'task submit --help', 'dlq --help', 'cluster --help']:\n"
        "    raftsched.cli.main(line.split(), standalone_mode=False)\n"
        "assert not {'grpc', 'google.protobuf', 'rich', 'asyncio'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)
