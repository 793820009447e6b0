"""The dashboard of a node that has TLS, and so asks for a token."""

import os
import shutil
import ssl
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import Error, expect

import raftsched
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Holder
from raftsched.local_cluster import LocalNode, free_port
from tests.web.rig import PAGES, fetch, fields_of, form_in, links_in, text_of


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

            def visit(path, form=None, **more):
                return fetch(site, path, form, tls, **more)

            visit.site, visit.authority = site, directory / "NODE" / "ca.crt"
            yield client, visit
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


def test_signing_in_returns_to_the_page_even_after_a_wrong_token(secured):
    client, visit = secured
    asked = "/tasks?state=failed&key=a%26b"
    refused = visit("/sign-in", fields_of(visit(asked).text) | {"token": "guess"})
    token = client.create_token("returning", "viewer", tenants="default").secret
    assert (
        visit("/sign-in", fields_of(refused.text) | {"token": token}).headers["Location"] == asked
    )
    # A button that was pressed after the session had ended leads back to its page.
    assert fields_of(visit("/do", {"action": "cancel", "back": asked}).text)["back"] == asked
    for back in "//other.test", "https://other.test/", "/\\other.test", "/sign-out":
        assert visit("/sign-in", {"token": token, "back": back}).headers["Location"] == "/"
    assert fields_of(visit("/.//other.test").text)["back"] == "/"


def test_a_token_sees_only_its_tenants_and_the_buttons_that_it_may_use(secured):
    client, visit = secured
    client.submit("job", id="of-default")
    cookie = sign_in(visit, client.create_token("shop", "producer", tenants=["shop", "blog"]))
    page = visit("/tenants", Cookie=cookie)
    assert "blog" in text_of(page) and "default" not in text_of(page)
    assert all("tenant=" in link and "/cluster" not in link for link in links_in(page))
    assert visit("/bulk?operation=purge&state=failed", Cookie=cookie).status == 403
    assert visit("/do", {"action": "split", "target": 1, "version": 0}, Cookie=cookie).status == 403
    narrow = sign_in(
        visit, client.create_token("narrow", "producer", tenants="default", queues="default")
    )
    for path in "/", "/queues", "/tasks?queue=default", "/dead-letters", "/alerts", "/tenants":
        page = visit(path, Cookie=narrow)
        assert page.status == 200 and "/bulk" not in page.text


@pytest.mark.skipif(not shutil.which("certutil"), reason="NSS's certutil is not installed")
def test_a_browser_that_trusts_the_authority_signs_in_and_acts(secured, launch, tmp_path):
    client, visit = secured
    client.submit("job", id="over-tls")
    address, home = f"{visit.site}/task?id=over-tls", {**os.environ, "HOME": str(tmp_path)}
    with launch(env=home) as browser, pytest.raises(Error, match="ERR_CERT_AUTHORITY_INVALID"):
        browser.new_page().goto(address)

    (store := tmp_path / "trusting/.pki/nssdb").mkdir(parents=True)
    for words in ["-N", "--empty-password"], ["-A", "-n", "ca", "-t", "C,,", "-i", visit.authority]:
        subprocess.run(["certutil", "-d", f"sql:{store}", *words], check=True)
    with launch(env=home | {"HOME": str(tmp_path / "trusting")}) as browser:
        page = browser.new_page()
        page.goto(address)
        page.get_by_label("Token").fill(
            client.create_token("tls", "producer", tenants="default").secret
        )
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Pause over-tls").click()
        expect(page.locator("h1 .badge")).to_have_text("paused")

        page.goto(f'data:text/html,<a href="{address}">A link in a chat</a>')
        page.get_by_role("link").click()
        expect(page.locator("h1 .id")).to_have_text("over-tls")
