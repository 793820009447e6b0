from datetime import UTC, datetime, timedelta

import pytest

import raftsched
from raftsched import limits
from raftsched.client.settings import Settings
from tests.client.scripted import InstantTransport

NAIVE = datetime.fromisoformat("2030-01-01T09:00")
AWARE = NAIVE.replace(tzinfo=UTC)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"at": NAIVE}, "at must have a time zone"),
        ({"expires": NAIVE}, "expires must have a time zone"),
        ({"at": "tomorrow"}, "at must be a datetime"),
        ({"at": AWARE.replace(year=9999)}, "at must be in the years"),
        ({"at": AWARE, "delay": 1}, "at and delay exclude each other"),
        ({"delay": timedelta(seconds=-1)}, "delay must be from 0"),
        ({"delay": float("nan")}, "delay must be from 0"),
        ({"timeout": "5m"}, "timeout must be a timedelta"),
        ({"payload": bytes(limits.MAX_PAYLOAD_BYTES + 1)}, "payload must be at most 262144"),
        ({"payload": {"a": object()}}, "payload must be bytes or fit JSON"),
        ({"id": ""}, "id must be 1 to 256"),
        ({"id": "a~b"}, "id must be 1 to 256"),
        ({"id": True}, "id must be a string"),
        ({"key": "a b"}, "key must be"),
        ({"key": "k" * 200, "id": "i" * 200}, "key~~id must be"),
        ({"type": ""}, "type must be"),
        ({"queue": ["q"]}, "queue must be a string"),
        ({"priority": "urgent"}, "priority must be one of critical, high, normal, low"),
        ({"backoff": "linear"}, "backoff must be one of none, fixed, exponential"),
        ({"max_attempts": 0}, "max_attempts must be a whole number from 1"),
        ({"retry_jitter": 2}, "retry_jitter must be a number from 0 to 1"),
        ({"exclusive": "no"}, "exclusive must be true or false"),
        ({"labels": {"user": 7}}, r"labels\[user\] must be a string"),
        ({"labels": {"user": "\udc80"}}, r"labels\[user\] must be at most"),
        ({"labels": dict.fromkeys("abcdefghi", "x")}, "labels must be a mapping of at most 8"),
        ({"max_atempts": 3}, "no option 'max_atempts'"),
    ],
)
def test_a_bad_submission_names_its_field_and_is_not_sent(arguments, message):
    transport = InstantTransport()
    with pytest.raises(raftsched.InvalidArgument, match=message):
        raftsched.Client(transport=transport).submit(**{"type": "t"} | arguments)
    assert not transport.requests


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.list(since=NAIVE), "since must have a time zone"),
        (lambda client: client.list(state="done"), "state must be one of"),
        (lambda client: client.list(label="a"), "no filter 'label'"),
        (lambda client: client.dead_letters(queue=""), "queue must not be empty"),
        (lambda client: client.reschedule("a"), "exactly one of at and delay"),
        (lambda client: client.reschedule("a", at=NAIVE), "at must have a time zone"),
        (lambda client: client.get("a b"), "id must be"),
        (lambda client: client.purge_dead_letters("abc"), "not one string"),
        (lambda client: client.states(["a", 7.0]), "each of ids must be a string"),
    ],
)
def test_other_bad_calls_are_not_sent(call, message):
    transport = InstantTransport()
    with pytest.raises(raftsched.InvalidArgument, match=message):
        call(raftsched.Client(transport=transport))
    assert not transport.requests


@pytest.mark.parametrize("endpoints", ["", "host", "host:0", "host:70000", "http://host:7400"])
def test_a_malformed_endpoint_is_refused(endpoints):
    with pytest.raises(raftsched.InvalidArgument, match="endpoints must be HOST:PORT"):
        Settings.resolve(endpoints)


def test_an_argument_beats_a_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("RAFTSCHED_ENDPOINTS", "a:1, [::1]:2")
    monkeypatch.setenv("RAFTSCHED_TOKEN", "s3cret\n")
    monkeypatch.delenv("RAFTSCHED_TENANT", raising=False)
    assert Settings.resolve() == Settings(("a:1", "[::1]:2"), "default", "s3cret")
    assert Settings.resolve(["b:3"], "acme", "other") == Settings(("b:3",), "acme", "other")
    assert "s3cret" not in repr(Settings.resolve())
