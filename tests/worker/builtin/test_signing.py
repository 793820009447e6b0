"""Signed `http` tasks, checked with the Standard Webhooks library at a server on loopback."""

import base64
import json
import subprocess

import psutil
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

import raftsched
from raftsched.errors import InvalidArgument
from raftsched.ids import new_id
from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_FAILED_PERMANENTLY, OUTCOME_SUCCEEDED
from raftsched.worker.builtin import builtin_handlers
from raftsched.worker.execution.invoke import run_sync
from tests.worker.builtin.test_http import serving
from tests.worker.processes import raftctl, worker_process
from tests.worker.scripted import leased

OLD, NEW = (f"whsec_{base64.b64encode(each * 32).decode()}" for each in (b"o", b"n"))


@pytest.fixture
def secrets(tmp_path):
    (path := tmp_path / "secrets").write_text(f"{OLD}\n")
    return path


@pytest.fixture
def server():
    with serving() as server:
        yield server


def sender(secrets, *servers):
    [handler] = builtin_handlers(http_hosts=[s.host for s in servers], http_secret_file=secrets)

    def send(**payload):
        task = leased("http", payload=json.dumps({"url": servers[0].url, **payload}).encode())
        task.idempotency_key = "key"
        return run_sync(handler, task)

    return send


def verifies(secret, request):
    try:
        Webhook(secret).verify(request.body, dict(request.headers), json_parse=False)
    except WebhookVerificationError:
        return False
    return True


def test_a_worker_signs_each_retry_with_the_same_id_and_shows_no_secret(endpoints, server, secrets):
    server.answers.append((503, {"Retry-After": "0"}, b""))
    flags = "--allow-http", server.host, "--http-secret-file", secrets
    with (
        raftsched.Client(endpoints, tenant=new_id()) as client,
        worker_process(client.settings, *flags, app=(), stderr=subprocess.PIPE) as worker,
    ):
        for payload in {"json": {"name": "Zoë"}}, {}:
            task = client.submit("http", {"url": server.url, **payload})
            assert client.wait(task.id, timeout=60).state == "SUCCEEDED"
        process = psutil.Process(worker.pid)
        shown = f"{process.cmdline()}{process.environ()}"
        worker.terminate()
        shown += worker.communicate()[1].decode()
    first, retry, other = (each.headers["webhook-id"] for each in server.requests)
    assert first == retry != other
    assert all(verifies(OLD, each) and not verifies(NEW, each) for each in server.requests)
    assert OLD[6:30] not in shown


def test_secrets_are_rotated_without_a_restart(server, secrets):
    send = sender(secrets, server)
    for content in OLD, f"\ufeff{NEW} \r\n\r\n{OLD}\r\n", NEW.rstrip("="):
        secrets.write_text(content)
        send(body="text")
    known = [(verifies(OLD, each), verifies(NEW, each)) for each in server.requests]
    assert known == [(True, False), (True, True), (False, True)]


@pytest.mark.parametrize("content", ["", "sesame", "whsec_sesame", OLD[6:], f"{OLD} {NEW}", "é"])
def test_with_a_bad_file_nothing_is_sent_and_nothing_is_quoted(server, secrets, content):
    send = sender(secrets, server)
    secrets.write_text(content)
    report = send()
    assert (report.outcome, server.requests) == (OUTCOME_FAILED, [])
    assert "cannot be signed" in report.error
    assert "sesame" not in report.error and OLD[6:30] not in report.error
    with pytest.raises(InvalidArgument, match="--http-secret-file"):
        sender(secrets, server)


def test_a_signature_follows_redirects_only_until_one_leaves_the_origin(server, secrets):
    with serving() as other:
        server.answers += [(303, {"Location": "/a"}, b""), (307, {"Location": other.url}, b"")]
        other.answers += [(307, {"Location": "/b"}, b""), (307, {"Location": server.url}, b"")]
        assert sender(secrets, server, other)(body="text").outcome == OUTCOME_SUCCEEDED
    assert [verifies(OLD, each) for each in server.requests] == [True, True, False]
    assert [each.headers["webhook-signature"] for each in other.requests] == [None, None]


def test_a_payload_may_bring_its_own_signature_only_if_the_worker_makes_none(server, secrets):
    headers = {"webhook-id": "mine"}
    assert sender(secrets, server)(headers=headers).outcome == OUTCOME_FAILED_PERMANENTLY
    sender(None, server)(headers=headers)
    [request] = server.requests
    assert (request.headers["webhook-id"], request.headers["webhook-signature"]) == ("mine", None)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--allow-shell", "A shell task could read"), ("--queue=q", "cannot be read")],
)
def test_a_worker_does_not_start_beside_shell_tasks_or_with_a_secret_as_an_argument(
    endpoints, server, flag, cause
):
    flags = "--endpoints", endpoints, "--allow-http", server.host, "--http-secret-file", OLD
    ended = raftctl("worker", "run", *flags, flag)
    assert ended.returncode == 2 and cause in ended.stderr and OLD not in ended.stderr
