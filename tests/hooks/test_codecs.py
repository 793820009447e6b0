import os
from contextlib import contextmanager
from decimal import Decimal

import pytest

import raftsched
from raftsched import (
    AlreadyExists,
    Encryption,
    FailedPrecondition,
    InvalidArgument,
    NewTask,
    limits,
)
from raftsched.client.values import codecs
from raftsched.testing import cluster
from raftsched.worker.declarations import _digest_of_declarations, put_declared

OLD, NEW = Encryption.generate_key(), Encryption.generate_key()


class WithNonce:
    def encode(self, data):
        return os.urandom(8) + data

    def decode(self, data):
        return data[8:]


@contextmanager
def codec_of(client, codec):
    before, client._nodes.codec = client._nodes.codec, codec
    try:
        yield client
    finally:
        client._nodes.codec = before


def test_the_cluster_holds_only_ciphertext():
    app = raftsched.App(codec=Encryption(OLD))

    @app.task
    def price(word: str) -> Decimal:
        print(word)
        if raftsched.context().attempt == 1:
            raise ValueError(word * 2000)
        return Decimal("1.5")

    @app.task
    def total(word: str, own: str) -> list:
        ctx = raftsched.context()
        return [word, own, repr(ctx.inputs["price"]), ctx.headers["h"], ctx.run.params]

    @app.task(content_type="image/png")
    def raw(data: bytes) -> str:
        return data.decode()

    steps = [price.step(shards=2), total.step(payload={"own": "secret-b"}, depends_on="price")]
    app.workflow("flow", steps)
    app.schedule("tick", {"word": "secret-s"}, every=3600)(price)
    with cluster(app) as running:
        client = app.client
        run = client.run_workflow("flow", {"word": "secret-a"}, headers={"h": "secret-h"})
        inputs = repr([Decimal("1.5")] * 2)
        assert client.wait(run.id, 60).result == {
            "total": ["secret-a", "secret-b", inputs, "secret-h", {"word": "secret-a"}]
        }
        assert raw.wait(submitted := raw.submit(b"secret-r")) == "secret-r"
        assert submitted.payload == b"secret-r"
        assert client.get_schedule("tick").payload == {"word": "secret-s"}
        task = client.wait(price.submit("secret-p").id, 60)
        assert task.attempts[0].error.startswith("ValueError: secret-p")
        assert all("secret-p" in each.text for each in client.logs(task.id))
        store = running._machine.node.replicas.running(1).store
        stored = b"".join(key + value for key, value in store.scan(b"", b"\xff"))
        assert codecs.MARK.encode() in stored
        assert b"secret" not in stored
        with codec_of(client, None), pytest.raises(FailedPrecondition, match="result is encoded"):
            client.get(run.id).result  # noqa: B018


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Encryption(OLD), Encryption(OLD)),
        (Encryption(OLD), Encryption([NEW, OLD])),
        (None, Encryption(OLD)),
        (WithNonce(), WithNonce()),
    ],
    ids=["same", "rotated", "added", "nonce"],
)
def test_a_repeat_is_recognised_however_it_is_encoded(first, second):
    with cluster() as running:
        running.client.put_workflow("flow", [raftsched.Step("job")])
        with codec_of(running.client, first) as client:
            client.submit("job", {"a": 1, "b": 2}, id="t", key="k")
            client.run_workflow("flow", {"a": 1}, id="r")
        with codec_of(running.client, second) as client:
            assert not client.submit("job", {"b": 2, "a": 1}, id="t", key="k").created
            assert not client.run_workflow("flow", {"a": 1}, id="r").created
            with pytest.raises(AlreadyExists):
                client.submit("job", {"a": 1, "b": 2}, id="t", key="k", queue="other")
            payloads = object(), {"a": True, "b": 2}, {"a": 1, "b": 2}
            bad, other, same = client.submit_each(
                NewTask("job", p, id="t", key="k") for p in payloads
            )
            assert (type(bad.error), type(other.error)) == (InvalidArgument, AlreadyExists)
            assert (same.id, same.created) == ("k~~t", False)


def test_declarations_do_not_look_changed_at_each_start():
    app = raftsched.App(codec=Encryption(OLD))
    job = app.task(name="job")(lambda word: None)
    app.schedule("tick", {"word": "a"}, every=60, headers={"h": "v"})(job)
    app.workflow("flow", [job.step(payload={"word": "a"})])
    with cluster(app):
        before = app.client.get_schedule("tick").version, app.client.get_workflow("flow").version
        put_declared(app.client, app)
        after = app.client.get_schedule("tick").version, app.client.get_workflow("flow").version
    assert before == after


@pytest.mark.parametrize(
    ("codec", "cause"), [(None, "has no codec"), (Encryption(NEW), "it needs the key")]
)
def test_a_worker_without_the_key_retries_and_never_calls_the_handler(codec, cause):
    app, calls = raftsched.App(codec=codec), []
    app.task(name="job", retry_on=())(lambda **arguments: calls.append(arguments))
    with cluster(app) as running:
        for task_id, producers in ("encrypted", Encryption(OLD)), ("plain", None):
            with codec_of(app.client, producers):
                app.client.submit("job", {"id": task_id}, id=task_id)
        running.advance()
        task = app.client.get("encrypted")
    assert calls == [{"id": "plain"}]
    assert cause in task.error
    assert not task.state.finished


def test_encryption_refuses_bad_keys_and_altered_data():
    for keys in "", "short", [OLD, OLD[:-8]], [None]:
        with pytest.raises(InvalidArgument, match="key") as refusal:
            Encryption(keys)
        assert OLD[:8] not in str(refusal.value)
    sealed = Encryption(f" {OLD},{NEW}\n").encode(b"")
    assert Encryption([NEW, OLD]).decode(sealed) == b""
    with pytest.raises(ValueError, match="altered"):
        Encryption(OLD).decode(sealed[:-1] + bytes([sealed[-1] ^ 1]))


@pytest.mark.parametrize("most", [limits.MAX_PROGRESS_MESSAGE_BYTES, limits.MAX_ERROR_BYTES])
def test_encoded_text_fits_and_keeps_both_ends(most):
    codec = Encryption(OLD)
    for size in range(0, 2 * most, 37):
        encoded = codecs.encode_text(codec, f"<{'é' * size}>", most).encode()
        assert len(encoded) <= most
        text = codecs.decode(codec, encoded, "it").decode()
        assert text[0] + text[-1] == "<>"


def test_a_release_changes_with_its_key_and_not_with_a_nonce():
    def release(codec):
        app = raftsched.App(codec=codec)
        app.schedule("tick", {"pin": 7}, every=60)(app.task(name="job")(lambda pin: None))
        return _digest_of_declarations(app)

    assert release(Encryption(OLD)) == release(Encryption([OLD, NEW]))
    assert release(WithNonce()) == release(WithNonce())
    assert len({release(None), release(Encryption(OLD)), release(Encryption([NEW, OLD]))}) == 3
