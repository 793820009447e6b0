"""Calls over HTTP to real nodes, with http.client, curl and a Connect client."""

import base64
import gzip
import html
import http.client
import json
import os
import re
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import pytest
from connectrpc.client import ConnectClientSync
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from google.protobuf.message_factory import GetMessageClass
from google.rpc.error_details_pb2 import ErrorInfo
from playwright.sync_api import sync_playwright

import raftsched
from raftsched import limits
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Holder
from raftsched.ids import new_id
from raftsched.local_cluster import LocalNode, free_port
from tests.gateway.descriptors import METHODS, request_of
from tests.processes.rig import ROOT, raftctl
from tests.worker.builtin.test_http import serving as web_site

APP = "https://app.example.com"
SUBMIT, GET, LEASE = "TaskService/SubmitTask", "TaskService/GetTask", "WorkerService/LeaseTasks"
ODD_IDS = ["a/b", "a%2Fb", "a#b", "a?b", "a:b", "é", "a+b", "a&id=b"]


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def refusal(self):
        return self.status, self.json["code"]


class Site(NamedTuple):
    url: str
    tls: ssl.SSLContext | None = None

    def send(self, call, body, method="POST", **headers):
        """Returns the connection, whose answer is yet to be read."""
        host = urlsplit(self.url).netloc
        connection = (
            http.client.HTTPSConnection(host, context=self.tls)
            if self.tls
            else http.client.HTTPConnection(host)
        )
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(
            method,
            call if call.startswith("/") else f"/raftsched.v1.{call}",
            json.dumps(body).encode() if isinstance(body, dict) else body,
            {"Content-Type": "application/json"} | named,
        )
        return connection

    def call(self, *request, **headers):
        return answer_on(self.send(*request, **headers))


def answer_on(connection):
    with closing(connection), connection.getresponse() as answer:
        return Answer(answer.status, answer.headers, answer.read())


def submission(tenant, id="t", **more):
    return {"tenant": tenant, "task": {"id": id, "type": "job", **more}}


def poll(tenant, wait="60s"):
    return {"worker": {"tenant": tenant, "name": "w", "types": ["job"]}, "wait": wait}


@contextmanager
def serving(directory, *flags, **credentials):
    node = LocalNode(directory / "node", port := free_port(), [f"127.0.0.1:{port + 1}"])
    node.command += flags
    node.start()
    try:
        node.wait_until_serving()
        with raftsched.Client(node.address, **credentials) as client:
            client.init_cluster(partitions=2)
            yield node, client
    finally:
        node.stop()
    assert "Traceback" not in node.log_path.read_text()


@pytest.fixture(scope="module")
def own_site():
    with web_site() as server:
        yield server.url


@pytest.fixture(scope="module")
def node(tmp_path_factory, own_site):
    origins = f"HTTPS://App.example.com:443/,{own_site}"
    flags = "--http-origin", origins, "--http-host", "scheduler.test"
    with serving(tmp_path_factory.mktemp("plain"), *flags) as (node, _):
        yield node


@pytest.fixture
def site(node):
    return Site(node.dashboard_url)


@pytest.fixture
def tenant():
    return new_id()


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A node with TLS, and an operator's client."""
    directory, now, day = tmp_path_factory.mktemp("secured"), datetime.now(UTC), timedelta(days=1)
    authority = Authority.create(now, day)
    for holder in Holder.NODE, Holder.OPERATOR:
        authority.issue(holder, "one", ["127.0.0.1"], now, day).write(directory / holder.name)
    tls = ssl.create_default_context(cafile=directory / "NODE" / "ca.crt")
    flags = "--tls-dir", str(directory / "NODE")
    with serving(directory, *flags, operator_cert=directory / "OPERATOR") as (node, client):
        yield Site(node.dashboard_url.replace("http", "https"), tls), client


def bearer(client, role, tenants=None):
    return f"Bearer {client.create_token(new_id(), role, tenants=tenants).secret}"


@pytest.mark.parametrize("codec", [google_protobuf_binary_codec, google_protobuf_json_codec])
def test_a_connect_client_runs_a_task_and_reads_an_error(site, tenant, codec):
    def call(name, **fields):
        method = METHODS[name]
        described = MethodInfo(
            name=method.name,
            service_name=method.containing_service.full_name,
            input=GetMessageClass(method.input_type),
            output=GetMessageClass(method.output_type),
            idempotency_level=IdempotencyLevel.UNKNOWN,
            stream_type=StreamType.UNARY,
        )
        return client.execute_unary(request=request_of(method, **fields), method=described)

    payload = bytes(range(256)) * 1000
    with ConnectClientSync(site.url, codec=codec(), timeout_ms=30_000) as client:
        call(SUBMIT, **submission(tenant, payload=payload))
        [task] = call(LEASE, **poll(tenant, timedelta(seconds=20))).tasks
        assert task.payload == payload
        report = {"task_id": "t", "fencing_token": task.fencing_token, "result": b"7"}
        report["outcome"] = "OUTCOME_SUCCEEDED"
        call("WorkerService/CompleteTasks", tenant=tenant, reports=[report])
        assert call(GET, tenant=tenant, id="t").task.result == b"7"
        with pytest.raises(ConnectError) as refusal:
            call(GET, tenant=tenant, id="unknown")
    assert refusal.value.code == Code.NOT_FOUND
    [detail] = refusal.value.details
    assert detail.type_name == "google.rpc.ErrorInfo"
    assert ErrorInfo.FromString(detail.message_bytes).reason == "NOT_FOUND"


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_a_worker_of_curl_leases_and_completes(node, site):
    with raftsched.Client(node.address) as client:
        good = client.submit("greet", {"name": (name := 'Zoë "$(x)" \\n' * 10_000)}, id="it's/é")
        bad = client.submit("greet", {})
        variables = os.environ | {"RAFTSCHED_URL": site.url}
        subprocess.run([ROOT / "examples/curl_worker.sh", "2"], env=variables, check=True)
        assert client.get(good.id).result == f"hello, {name}"
        assert client.get(bad.id).state == "FAILED"
        assert "has no name" in client.get(bad.id).error


def test_every_unary_call_is_served_and_needs_a_token(secured):
    site, client = secured
    worker = bearer(client, "worker", tenants=["nobody"])
    for name, method in METHODS.items():
        if method.client_streaming or method.server_streaming:
            assert site.call(name, {}).refusal == (501, "unimplemented")
            continue
        assert site.call(name, {}).refusal == (401, "unauthenticated"), name
        expected = 200 if name in ("AccessService/GetCaller", "TaskService/GetLedSlots") else 403
        assert site.call(name, {}, Authorization=worker).status == expected, name


def test_a_token_keeps_to_its_tenant_until_it_is_revoked(secured):
    site, client = secured
    token = client.create_token("app", roles=["producer", "worker"], tenants=["acme"])
    sent = {"Authorization": f"Bearer {token.secret}"}
    assert site.call(SUBMIT, submission("acme", delay="600s"), **sent).status == 200
    assert site.call(SUBMIT, submission("other"), **sent).refusal == (403, "permission_denied")
    waiting = site.send(LEASE, poll("acme"), **sent)
    client.revoke_token("app")
    refused = answer_on(waiting)
    assert (refused.status, refused.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert site.call(GET, {}, Authorization="Bearer é").status == 401


def test_a_stranger_is_refused_before_its_body_is_sent(secured):
    assert secured[0].call(SUBMIT, None, Content_Length="1000000").status == 401


def test_a_change_is_audited(secured):
    site, client = secured
    admin = bearer(client, "admin")
    assert site.call("AlertService/TestWebhooks", {}, Authorization=admin).status == 200
    listed = site.call("AccessService/ListAuditEntries", {}, Authorization=admin)
    [entry] = [str(each) for each in listed.json["entries"] if "TestWebhooks" in str(each)]
    assert "token " in entry and "127.0.0.1" in entry


def test_the_dashboards_cookie_authorises_no_call(secured):
    site, client = secured
    form = urlencode({"token": bearer(client, "admin").split()[1]})
    kind = "application/x-www-form-urlencoded"
    signed_in = site.call("/sign-in", form, Content_Type=kind, Origin=site.url)
    cookie = signed_in.headers["Set-Cookie"].partition(";")[0]
    assert site.call("/queues", None, "GET", Cookie=cookie).status == 200
    assert site.call("AccessService/GetCaller", {}, Cookie=cookie, Origin=site.url).status == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": f"{APP}.other.example"}, 403),
        ({"Origin": "http://app.example.com"}, 403),
        ({"Origin": "http://127.0.0.1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 421),
        ({"Host": "rebound.example"}, 421),
        ({"Content_Type": "text/plain"}, 415),
        ({"Content_Type": "text/plain; application/json"}, 415),
        ({"Content_Type": "application/x-www-form-urlencoded"}, 415),
        ({"Content_Type": "application/connect+json"}, 415),
        ({"Content_Type": ""}, 415),
        ({"method": "GET"}, 405),
        ({"Connect_Protocol_Version": "2"}, 400),
        ({"Connect_Timeout_Ms": "1s"}, 400),
        ({"Connect_Timeout_Ms": "0"}, 400),
        ({"Connect_Timeout_Ms": "1" * 11}, 400),
        ({"Content_Encoding": "br"}, 501),
        ({"Content_Encoding": "gzip"}, 400),
        ({"Content_Type": "application/proto"}, 400),
    ],
    ids=str,
)
def test_a_request_with_the_wrong_headers_changes_nothing(site, tenant, headers, status):
    answer = site.call(SUBMIT, submission(tenant), **headers)
    assert answer.status == status
    assert "Access-Control-Allow-Origin" not in answer.headers
    assert site.call(GET, {"tenant": tenant, "id": "t"}).refusal == (404, "not_found")


def test_only_a_listed_site_passes_the_preflight_and_reads_answers(site, tenant):
    assert site.call(SUBMIT, None, "OPTIONS", Origin="https://other.example").status == 403
    preflight = site.call(SUBMIT, None, "OPTIONS", Origin=APP)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (204, APP)
    assert "Access-Control-Allow-Credentials" not in preflight.headers
    for body, status in (submission(tenant), 200), ({}, 400):
        answer = site.call(SUBMIT, body, Origin=APP)
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, APP)
    own = {"Host": "scheduler.test", "Origin": "http://scheduler.test"}
    assert site.call(SUBMIT, submission(tenant), **own).status == 200


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_browser_only_a_listed_site_can_call(site, own_site, tenant):
    def post(**options):
        script = "([url, options]) => fetch(url, options).then(r => r.status, () => 'blocked')"
        options |= {"method": "POST", "body": json.dumps(submission(tenant))}
        return page.evaluate(script, [f"{site.url}/raftsched.v1.{SUBMIT}", options])

    headers = {"Content-Type": "application/json", "Connect-Protocol-Version": "1"}
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright, web_site() as other:
        chromium = shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=chromium, args=[only_loopback]).new_page()
        page.goto(other.url)
        assert post(headers=headers) == "blocked"
        post(headers=headers, mode="no-cors")
        assert site.call(GET, {"tenant": tenant, "id": "t"}).status == 404
        page.goto(own_site)
        assert post(headers=headers | {"Authorization": "Bearer rst_unknown"}) == 401
        assert post(headers=headers) == 200


@pytest.mark.parametrize("origin", ["*", "null", "app.example.com", f"{APP}/x", "https://*.a.b"])
def test_what_is_no_origin_stops_the_node_from_starting(tmp_path, origin):
    flags = "--data-dir", tmp_path, "--listen", f":{free_port()}", "--http-origin", origin
    assert "--http-origin takes" in raftctl("serve", *flags, code=2)[1]


def test_each_odd_id_reaches_its_own_task_here_and_in_the_dashboard(site, tenant):
    def state(id):
        return site.call(GET, {"tenant": tenant, "id": id}).json["task"]["state"]

    for number, id in enumerate(ODD_IDS):
        task = submission(tenant, id, type=f"kind{number}", delay="600s")
        assert site.call(SUBMIT, json.dumps(task, ensure_ascii=False).encode()).status == 200
    listing = site.call(f"/tasks?tenant={tenant}", None, "GET").body.decode()
    links = {html.unescape(each) for each in re.findall(r'href="(/task\?[^"]*)"', listing)}
    pages = [site.call(link, None, "GET").body.decode() for link in links]
    for number, id in enumerate(ODD_IDS):
        [page] = [each for each in pages if f"kind{number}" in each]
        assert html.escape(id) in page
        assert state(id) == "STATE_SCHEDULED"
        assert site.call("TaskService/CancelTask", {"tenant": tenant, "id": id}).status == 200
        assert state(id) == "STATE_CANCELLED"


def test_a_misspelt_call_names_the_right_one(site):
    answer = site.call("TaskService/GetTsak", {})
    assert answer.refusal == (404, "unimplemented")
    assert f"did you mean /raftsched.v1.{GET}?" in answer.json["message"]


def test_an_empty_list_is_written_out(site, tenant):
    assert site.call("TaskService/ListTasks", {"tenant": tenant}).json["tasks"] == []


@pytest.mark.parametrize(
    ("accepted", "is_compressed"),
    [("gzip", True), ("br, GZIP;q=0.5", True), ("identity, gzip", False), ("gzip;q=0", False)],
)
def test_an_answer_is_compressed_if_the_caller_prefers(site, tenant, accepted, is_compressed):
    payload = base64.b64encode(b"x" * 100_000).decode()
    body = gzip.compress(json.dumps(submission(tenant, payload=payload)).encode())
    assert site.call(SUBMIT, body, Content_Encoding="gzip").status == 200
    answer = site.call(GET, {"tenant": tenant, "id": "t"}, Accept_Encoding=accepted)
    assert ("Content-Encoding" in answer.headers) == is_compressed
    text = gzip.decompress(answer.body) if is_compressed else answer.body
    assert json.loads(text)["task"]["payload"] == payload


def test_a_request_past_the_limit_is_refused_however_it_comes(site):
    spaces, too_long = b" " * limits.MIB, str(limits.MAX_CALL_BYTES + 1)
    for answer in (
        site.call(GET, None, Content_Type="application/proto", Content_Length=too_long),
        site.call(GET, iter([spaces] * 7)),
        site.call(GET, gzip.compress(spaces) * 7, Content_Encoding="gzip"),
        site.call(GET, gzip.compress(spaces) * 3000, Content_Encoding="gzip"),
        site.call(GET, {"id": "x" * limits.MAX_CALL_BYTES}),
    ):
        assert answer.refusal == (429, "resource_exhausted")
        assert answer.json["details"][0]["debug"]["reason"] == "REQUEST_TOO_LARGE"
        assert "Retry-After" not in answer.headers


def test_a_batch_that_grpc_takes_also_fits_as_json(site, tenant):
    task = {"type": "job", "payload": base64.b64encode(b"x" * 250_000).decode()}
    answer = site.call("TaskService/SubmitTasks", {"tenant": tenant, "tasks": [task] * 16})
    assert [each["created"] for each in answer.json["results"]] == [True] * 16


def test_a_timeout_ends_a_long_poll_and_a_stalled_upload(site, tenant):
    assert site.call(LEASE, poll(tenant), Connect_Timeout_Ms="1500").json["tasks"] == []
    stalled = site.call(GET, b"{", Content_Length="9", Connect_Timeout_Ms="50")
    assert stalled.refusal == (504, "deadline_exceeded")


def test_a_poll_whose_caller_has_gone_takes_no_task(site, tenant):
    gone = site.send(LEASE, poll(tenant))
    site.call(LEASE, poll(tenant, "0.1s"))  # By its end, the first poll is waiting.
    gone.close()
    site.call(SUBMIT, submission(tenant, delay="0.2s"))
    [task] = site.call(LEASE, poll(tenant, "5s")).json["tasks"]
    assert task["attempt"] == 1


def test_a_stopping_node_ends_a_long_poll_with_an_answer(tmp_path, tenant):
    with ThreadPoolExecutor() as pool:
        with serving(tmp_path) as (node, _):
            site = Site(node.dashboard_url)
            waiting = pool.submit(answer_on, site.send(LEASE, poll(tenant)))
            site.call(LEASE, poll(tenant, "0.1s"))
        assert waiting.result().refusal == (503, "unavailable")
