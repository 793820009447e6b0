"""What makes a second submission of one id a repeat, and what makes it other content."""

import asyncio
from uuid import UUID

import pytest

import raftsched
from raftsched.errors import AlreadyExists, InvalidArgument
from raftsched.testing import virtual_cluster
from tests.gateway.rig import on_cluster
from tests.node.cluster.rig import settled


@pytest.fixture
def client():
    with raftsched.testing.cluster() as cluster:
        yield cluster.client


@pytest.fixture
def deploy(client):
    """Returns the task function of a new release of the program."""

    def deploy(name="pay", **decorator_options):
        app = raftsched.App()
        function = app.task(name=name, **decorator_options)(lambda a=0, b=0: None)

        def submit(arguments=None, **options):
            with app.using(client):
                return function.options(**{"id": "t"} | options).submit(**arguments or {})

        return submit

    return deploy


def test_the_order_of_keyword_arguments_does_not_count(client, deploy):
    pay = deploy()
    assert pay({"a": 1, "b": {"x": 1, "y": 2}}).created
    key = client.get("t").idempotency_key
    assert not pay({"b": {"y": 2, "x": 1}, "a": 1}).created
    assert client.get("t").idempotency_key == key


@pytest.mark.parametrize(
    ("first", "second", "content_type"),
    [
        (b'{"a":1}', b'{"a":true}', "application/json"),
        (b'{"a":1}', b'{"a":1.0}', "application/json"),
        (b'{"a":0.1}', b'{"a":0.10000000000000000001}', "application/json"),
        (b'{"a":[1,2]}', b'{"a":[2,1]}', "application/json"),
        (b"[" * 100_000, b"[" * 100_001, "application/json"),
        (b'{"a":1,"b":2}', b'{"b":2,"a":1}', "text/plain"),
    ],
    ids=["bool", "float", "digits", "list", "deep", "text"],
)
def test_payloads_that_only_look_alike_are_other_content(client, first, second, content_type):
    client.submit("pay", first, id="t", content_type=content_type)
    with pytest.raises(AlreadyExists):
        client.submit("pay", second, id="t", content_type=content_type)


def test_a_deploy_may_add_change_and_remove_the_decorators_options(client, deploy):
    call = {"priority": "high", "labels": {"user": "7"}}
    deploy(queue="old", max_attempts=2, labels={"team": "a"})(**call)
    assert not deploy(queue="new", timeout=5, shards=2, labels={"team": "b"})(**call).created
    assert not deploy()(**call).created
    assert (client.get("t").queue, client.get("t").options["max_attempts"]) == ("old", 2)


CHOICES = {
    "queue": "q",
    "priority": "high",
    "max_attempts": 9,
    "backoff": "fixed",
    "shards": 2,
    "retry_delay": 9,
    "max_retry_delay": 9,
    "retry_jitter": 0.5,
    "timeout": 9,
    "retention": 9,
    "cancel_grace": 9,
    "max_lost_leases": 9,
    "at_most_once": True,
    "exclusive": True,
    "broadcast": True,
    "labels": {"user": "7"},
    "content_type": "a/b+json",
}


def test_any_option_that_only_one_of_the_calls_gives_is_other_content(deploy):
    # Headers are no part of the content, as tests/hooks checks.
    assert CHOICES.keys() == raftsched.RunOptions.__optional_keys__ - {"headers"}
    pay = deploy()
    for number, (name, value) in enumerate([*CHOICES.items(), ("backoff", "none"), ("delay", 9)]):
        pay(id=f"given-{number}", **{name: value})
        pay(id=f"left-out-{number}")
        assert not pay(id=f"given-{number}", **{name: value}).created
        with pytest.raises(AlreadyExists):
            pay(id=f"given-{number}")
        with pytest.raises(AlreadyExists):
            pay(id=f"left-out-{number}", **{name: value})


def test_another_type_or_a_run_of_that_name_is_other_content(client, deploy):
    deploy()()
    client.run_workflow("pay", steps=[raftsched.Step("a")], id="run")
    with pytest.raises(AlreadyExists):
        deploy("refund")()
    with pytest.raises(AlreadyExists):
        deploy()(id="run")


def test_a_plain_client_is_held_to_all_the_options(client, deploy):
    deploy(queue="q")()
    assert not client.submit("pay", id="t", queue="q").created
    with pytest.raises(AlreadyExists):
        client.submit("pay", id="t")


def test_ids_and_keys_may_be_numbers_or_uuids(client, deploy):
    customer = UUID(int=1)
    assert deploy()(id=0).id == client.get(0).id == "0"
    assert not deploy()(id="0").created
    task = client.submit("pay", id=7, key=customer, depends_on=[0])
    assert (task.id, task.key, task.depends_on) == (f"{customer}~~7", str(customer), ["0"])
    assert [each.id for each in client.list(key=customer)] == [task.id]
    assert list(client.states([0, 1])) == ["0"]
    assert client.cancel(0).state is raftsched.State.CANCELLED


@on_cluster()
async def test_compared_options_are_checked(rig):
    for bad in {"names": ["colour"]}, {"label_names": ["absent"]}:
        with pytest.raises(InvalidArgument, match="compared_options"):
            await rig.submit("t", compared_options=bad)


@pytest.fixture
def format_1(monkeypatch):
    monkeypatch.setattr(virtual_cluster, "KNOWN_FORMATS", range(1, 2))


@pytest.mark.usefixtures("format_1")
@on_cluster(nodes=1, partitions=1)
async def test_a_task_that_was_stored_in_format_1_is_repeated_once_the_format_has_risen(rig):
    first = {"payload": b'{"a":1,"b":2}', "options": {"queue": "old"}, "compared_options": {}}
    reordered = first | {"payload": b'{"b":2,"a":1}'}
    redeployed = first | {"options": {"queue": "new"}}
    await rig.submit("t", **first)
    for repeat in reordered, redeployed:
        with pytest.raises(AlreadyExists):
            await rig.submit("t", **repeat)

    [machine] = rig.machines
    machine.kill()
    machine.formats = range(1, 3)
    machine.start()
    await asyncio.sleep(10)
    assert (await settled(rig)).format_version == 2
    for repeat in reordered, redeployed:
        assert (await rig.submit("t", **repeat)).id == "t"
    with pytest.raises(AlreadyExists):
        await rig.submit("t", **redeployed | {"compared_options": {"names": ["queue"]}})
