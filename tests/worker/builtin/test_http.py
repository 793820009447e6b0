"""Every URL here names a loopback server that the test has started."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from raftsched import State, limits
from raftsched.v1.task_pb2 import OUTCOME_FAILED, OUTCOME_FAILED_PERMANENTLY, OUTCOME_SUCCEEDED
from raftsched.worker import Context
from raftsched.worker.builtin import builtin_handlers
from raftsched.worker.execution.invoke import run_sync
from tests.worker.processes import worker_process
from tests.worker.scripted import leased, until

SILENCE = None


class Responder(BaseHTTPRequestHandler):
    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(self)
        answer = self.server.answers.pop(0) if self.server.answers else (200, {}, b"fine")
        with contextlib.suppress(ConnectionError):
            if answer is SILENCE:
                self.rfile.read()
                return
            if isinstance(answer, bytes):
                self.wfile.write(answer)
                return
            status, headers, body = answer
            self.send_response_only(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = respond


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Responder) as server:
        server.requests, server.answers = [], []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture
def other():
    with serving() as server:
        yield server


def run(*servers, **payload):
    [handler] = builtin_handlers(http_hosts=[server.host for server in servers])
    task = leased("http", "t-é", 77, json.dumps({"url": servers[0].url, **payload}).encode())
    task.idempotency_key = "key-1"
    return run_sync(handler, task)


def test_a_request_carries_the_payload_the_key_and_the_token(server, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.delenv("no_proxy", raising=False)
    report = run(server, url=f"{server.url}/a b?é=%20", headers={"x-team": "ops"}, json={"n": 1})
    assert json.loads(report.result)["body"] == "fine"
    [request] = server.requests
    assert request.requestline == "POST /a%20b?%C3%A9=%20 HTTP/1.1"
    assert request.body == b'{"n":1}'
    assert dict(request.headers).items() >= {
        ("Content-Type", "application/json"),
        ("X-Team", "ops"),
        ("Idempotency-Key", "key-1"),
        ("Raftsched-Fencing-Token", "77"),
    }
    assert not other.requests


@pytest.mark.parametrize(
    ("status", "outcome"),
    [
        (204, OUTCOME_SUCCEEDED),
        (302, OUTCOME_FAILED_PERMANENTLY),
        (404, OUTCOME_FAILED_PERMANENTLY),
        (408, OUTCOME_FAILED),
        (409, OUTCOME_FAILED),
        (425, OUTCOME_FAILED),
        (429, OUTCOME_FAILED),
        (503, OUTCOME_FAILED),
    ],
)
def test_the_status_decides_the_outcome(server, status, outcome):
    server.answers.append((status, {}, b""))
    assert run(server).outcome == outcome


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirected_post_is_delivered_with_its_body(server, status):
    server.answers.append((status, {"Location": "/moved"}, b""))
    assert run(server, json={"n": 1}).outcome == OUTCOME_SUCCEEDED
    last = server.requests[-1]
    assert (last.command, last.path, last.body) == ("POST", "/moved", b'{"n":1}')
    assert last.headers["Content-Type"] == "application/json"


@pytest.mark.parametrize("sent", [0, 5, 3 * limits.MAX_CAPTURED_BYTES])
@pytest.mark.parametrize("framing", ["length", "chunks"])
def test_an_answer_that_is_cut_short_is_tried_again(server, framing, sent):
    if framing == "length":
        server.answers.append((200, {"Content-Length": sent + 1}, b"x" * sent))
    else:
        chunk = b"%x\r\n%s\r\n" % (sent, b"x" * sent) if sent else b""
        server.answers.append((200, {"Transfer-Encoding": "chunked"}, chunk))
    assert run(server).outcome == OUTCOME_FAILED


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_whole_answer_with_a_length_succeeds(server, method):
    body = b"x" * 3 * limits.MIB
    server.answers.append((200, {"Content-Length": len(body)}, body if method == "GET" else b""))
    assert run(server, method=method).outcome == OUTCOME_SUCCEEDED


@pytest.mark.parametrize(("named", "used"), [("ISO-8859-1", "latin-1"), ("no-such", "utf-8")])
def test_a_body_is_read_in_its_charset(server, named, used):
    server.answers.append((200, {"Content-Type": f"text/plain; charset={named}"}, "é".encode(used)))
    assert json.loads(run(server).result)["body"] == "é"


def test_interim_answers_are_skipped(server):
    interim = b"HTTP/1.1 102 Processing\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n"
    server.answers += [interim + b"HTTP/1.1 201 Made\r\nContent-Length: 2\r\n\r\nok", interim]
    result = json.loads(run(server, body="text").result)
    assert (result["status"], result["body"]) == (201, "ok")
    assert run(server, body="text").outcome == OUTCOME_FAILED


def test_retry_after_is_seconds_or_a_date_and_at_most_a_day(server):
    def wait_s(header):
        server.answers.append((429, {"Retry-After": header}, b""))
        return run(server).retry_after.seconds

    assert [wait_s(each) for each in ("120", "9" * 400, "-5", "soon")] == [120, 86_400, 0, 0]
    assert 3000 < wait_s(format_datetime(datetime.now(UTC) + timedelta(hours=1), True)) <= 3600


def test_the_cluster_waits_as_long_as_the_server_asked(app, server):
    server.answers.append((503, {"Retry-After": "7200"}, b""))
    with worker_process(app.settings, "--allow-http", "127.0.0.1", app=()):
        task = app.client.submit("http", {"url": server.url})
        until(lambda: app.client.get(task.id).state is State.RETRYING)
    task = app.client.get(task.id)
    assert task.scheduled_time - task.attempts[0].end_time == timedelta(hours=2)


def test_a_long_response_is_cut(server):
    server.answers.append((200, {}, b"x" * limits.MIB))
    result = json.loads(run(server).result)
    assert result["truncated"] and len(result["body"]) == limits.MAX_CAPTURED_BYTES


@pytest.mark.parametrize(
    "url",
    [
        "http://{other}/",
        "http://{allowed}@{other}/",
        "http://{other}#@{allowed}/",
        "http://{other}\\@{allowed}/",
        "http://{other}?{allowed}",
        "ftp://{allowed}/",
        "//{other}/",
    ],
)
def test_no_url_or_redirect_leaves_the_allowed_hosts(server, other, url):
    url = url.format(allowed=server.host, other=other.host)
    assert run(server, url=url).outcome == OUTCOME_FAILED_PERMANENTLY
    assert not server.requests
    server.answers.append((307, {"Location": url}, b""))
    report = run(server)
    assert report.outcome == OUTCOME_FAILED_PERMANENTLY and "redirect" in report.error
    assert not other.requests


def test_redirects_keep_credentials_from_other_hosts(server, other):
    server.answers += [(307, {"Location": "/moved"}, b""), (303, {"Location": other.url}, b"")]
    report = run(server, other, method="put", body="text", headers={"Authorization": "secret"})
    assert report.outcome == OUTCOME_SUCCEEDED
    assert [
        (each.command, each.path, each.body, each.headers["Authorization"])
        for each in server.requests + other.requests
    ] == [
        ("PUT", "/", b"text", "secret"),
        ("PUT", "/moved", b"text", "secret"),
        ("GET", "/", b"", None),
    ]


def test_a_loop_of_redirects_ends(server):
    server.answers += [(302, {"Location": "/"}, b"")] * 10
    assert "more than 5 redirects" in run(server).error


@pytest.mark.parametrize(
    "fields",
    [
        {"headers": {"A": "1\r\nB: 2"}},
        {"headers": {"host": "elsewhere"}},
        {"method": "GET / HTTP/1.1"},
        {"body": "", "json": None},
    ],
)
def test_a_malformed_request_is_not_sent(server, fields):
    assert run(server, **fields).outcome == OUTCOME_FAILED_PERMANENTLY
    assert not server.requests


def test_a_cancel_ends_the_wait_for_a_silent_server(server):
    server.answers.append(SILENCE)
    [handler] = builtin_handlers(http_hosts=[server.host])
    context = Context(leased("http", payload=json.dumps({"url": server.url}).encode()))
    with ThreadPoolExecutor() as pool:
        report = pool.submit(run_sync, handler, context.leased, context)
        until(lambda: server.requests)
        context.cancel()
        assert report.result(30).outcome == OUTCOME_FAILED
