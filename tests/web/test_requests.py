"""The HTTP port, without a browser."""

import html
import http.client
import re
import ssl
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import pytest

import raftsched
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Holder
from raftsched.local_cluster import LocalNode, free_port

PAGES = [
    "/",
    "/queues",
    "/tasks",
    "/dead-letters",
    "/schedules",
    "/workflows",
    "/workers",
    "/cluster",
]


class Answer(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage


def fetch(site, path, form=None, tls=None, **headers):
    host = urlsplit(site).netloc
    connection = (
        http.client.HTTPSConnection(host, context=tls) if tls else http.client.HTTPConnection(host)
    )
    if form is not None:
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Origin": site} | headers
    sent = {name: value for name, value in headers.items() if value}
    connection.request("GET" if form is None else "POST", path, form and urlencode(form), sent)
    with connection.getresponse() as answer:
        got = Answer(answer.status, answer.read().decode(), answer.headers)
    connection.close()
    return got


def form_in(page, action):
    """The fields of the page's first button for this action."""
    form = re.search(rf'<form [^>]*data-key="{action} .*?</form>', page.text, re.DOTALL)[0]
    return {n: html.unescape(v) for n, v in re.findall(r'name="(\w+)" value="(.*?)"', form)}


def cancel(site, client, id, **more):
    tenant = client.settings.tenant
    form = form_in(fetch(site, f"/task?id={id}&tenant={tenant}"), "cancel")
    return fetch(site, f"/do?tenant={tenant}", form | {"back": more.pop("back", "/")}, **more)


def test_probes_and_metrics_answer(site):
    assert [fetch(site, path).text for path in ("/healthz", "/readyz")] == ["ok\n", "ready\n"]
    assert "raftsched_ready 1.0" in fetch(site, "/metrics").text


@pytest.mark.parametrize("origin", [None, "null", "http://evil.test", "http://127.0.0.1:1"])
def test_a_form_from_anywhere_else_changes_nothing(site, client, origin):
    client.submit("job", id="t")
    assert cancel(site, client, "t", Origin=origin).status == 403
    assert fetch(site, f"/do?tenant={client.settings.tenant}&action=cancel&target=t").status == 404
    assert client.get("t").state is raftsched.State.QUEUED
    assert cancel(site, client, "t").status == 303
    assert client.get("t").state is raftsched.State.CANCELLED


@pytest.mark.parametrize("path", ["/", "/metrics", "/static/style.css"])
def test_a_name_that_another_site_points_here_is_refused(site, path):
    assert fetch(site, path, Host="rebound.test").status == 421
    assert fetch(site, path, Host="localhost:9").status == 200


@pytest.mark.parametrize("back", ["//evil.test", "https://evil.test/", "/\\evil.test", "/\r\nA: b"])
def test_a_button_leads_back_only_to_the_dashboard(site, client, back):
    client.submit("job", id="t")
    assert cancel(site, client, "t", back=back).headers["Location"] == "/?done=cancel&done_to=t"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/task?id=unknown", 404),
        ("/task", 400),
        ("/schedule?name=unknown", 404),
        ("/workflow?name=unknown", 404),
        ("/nowhere", 404),
        ("/tasks?state=sleepy", 400),
        ("/tasks?page=%FF", 400),
        ("/tasks?label=%00", 400),
        ("/queues?tenant=a%20b", 400),
    ],
)
def test_a_bad_address_gets_a_page_that_says_so(site, path, status):
    answer = fetch(site, path)
    assert answer.status == status and "<h1>" in answer.text
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """A node with TLS. Yields an operator's client, and `fetch` for its dashboard."""
    directory, now, day = tmp_path_factory.mktemp("secured"), datetime.now(UTC), timedelta(days=1)
    authority = Authority.create(now, day)
    for holder in Holder.NODE, Holder.OPERATOR:
        authority.issue(holder, "one", ["127.0.0.1"], now, day).write(directory / holder.name)
    node = LocalNode(directory / "node", port := free_port(), [f"127.0.0.1:{port + 1}"])
    node.command += ["--tls-dir", str(directory / "NODE")]
    tls = ssl.create_default_context(cafile=directory / "NODE" / "ca.crt")
    site = node.dashboard_url.replace("http", "https")
    node.start()
    try:
        node.wait_until_serving()
        assert fetch(site, "/readyz", tls=tls).status == 503
        with raftsched.Client(node.address, operator_cert=directory / "OPERATOR") as client:
            client.init_cluster()
            yield client, lambda path, form=None, **more: fetch(site, path, form, tls, **more)
    finally:
        node.stop()


def sign_in(visit, token):
    cookie = visit("/sign-in", {"token": token.secret}).headers["Set-Cookie"]
    assert all(flag in cookie for flag in ("HttpOnly", "SameSite=Strict", "Secure"))
    return cookie.partition(";")[0]


def test_without_a_token_only_the_probes_answer(secured):
    _, visit = secured
    assert {visit(path).status for path in [*PAGES, "/metrics"]} == {401}
    assert visit("/sign-in", {"token": "guess"}).status == 401
    assert visit("/do", {"action": "pause-queue", "target": "default"}).status == 401
    assert visit("/healthz").status == 200


def test_a_viewer_sees_its_own_tenant_and_changes_nothing_until_it_is_revoked(secured):
    client, visit = secured
    client.submit("job", id="mine")
    cookie = sign_in(visit, client.create_token("viewer", "viewer", tenants="default"))
    page = visit("/task?id=mine", Cookie=cookie)
    assert page.status == 200 and "Cancel" not in page.text
    producer = sign_in(visit, client.create_token("producer", "producer", tenants="default"))
    form = form_in(visit("/task?id=mine", Cookie=producer), "cancel")
    assert visit("/do", form, Cookie=cookie).status == 403
    assert visit("/tasks?tenant=other", Cookie=cookie).status == 403
    assert visit("/", Cookie=cookie).status == 200
    client.revoke_token("viewer")
    assert visit("/tasks", Cookie=cookie).status == 401


def test_what_an_admin_does_here_is_audited(secured):
    client, visit = secured
    cookie = sign_in(visit, client.create_token("boss", "admin", tenants=None))
    form = {"action": "pause-queue", "target": "q", "version": 0}
    assert visit("/do", form, Cookie=cookie).status == 303
    [entry] = client.audit_entries(last=1)
    assert "boss" in entry.actor and entry.call.endswith("UpdateQueueSettings")


def test_metrics_are_for_a_token_that_covers_all_tenants(secured):
    client, visit = secured
    for name, tenants, status in ("all", None, 200), ("one", "default", 403):
        token = client.create_token(name, "viewer", tenants=tenants)
        assert visit("/metrics", Authorization=f"Bearer {token.secret}").status == status
