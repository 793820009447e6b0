"""The HTTP port, without a browser."""

import pytest

import raftsched
from raftsched.errors import OutcomeUnknown
from tests.web.rig import PAGES, fetch, fields_of, form_in, links_in, text_of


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
    home = f"/?tenant={client.settings.tenant}&done=cancel&done_to=t"
    assert cancel(site, client, "t", back=back).headers["Location"] == home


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
        ("/tasks?sort=best", 400),
        ("/tasks?finished_since=99999999999999d", 400),
        ("/tasks?finished_since=0001-01-01&zone=Asia/Tokyo", 400),
        ("/tasks?finished_since=1960-01-01", 400),
        ("/tasks?finished_since=2030-01-01&zone=Mars", 400),
        ("/dead-letters?error_group=x", 400),
        ("/bulk?operation=burn&queue=q", 400),
        ("/bulk?operation=cancel", 400),
        ("/queues?tenant=a%20b", 400),
    ],
)
def test_a_bad_address_gets_a_page_that_says_so(site, path, status):
    answer = fetch(site, path)
    assert answer.status == status and "<h1>" in answer.text
    assert "default-src 'none'" in answer.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("path", "name"),
    [("/tasks", "created_since"), ("/dead-letters", "label"), ("/logs?id=a~", "search")],
)
def test_a_refused_search_keeps_what_was_typed(visit, path, name):
    page = visit(f"{path}{'&' if '?' in path else '?'}{name}=%22yesterday%22")
    assert page.status == 400 and 'role="alert"' in page.text
    assert fields_of(page.text)[name] == '"yesterday"'


def test_every_link_and_form_keeps_the_tenant(visit, client, worker):
    steps = [raftsched.Step("one", "job", {"fails": True}, labels={"a": "b"})]
    client.put_workflow("flow", steps)
    client.wait(client.run_workflow("flow", id="run").id, timeout=60)
    client.put_schedule("s", "job", cron="@yearly")
    client.trigger_schedule("s")
    tenant = client.settings.tenant
    details = (
        "/task?id=run",
        "/task?id=run~one",
        "/task?id=gone",
        "/logs?id=run",
        "/schedule?name=s",
    )
    for path in *PAGES, *details, "/workflow?name=flow", "/bulk?operation=replay&state=failed":
        page = visit(path)
        assert [link for link in links_in(page) if f"tenant={tenant}" not in link] == [], path
        assert all(tenant in form.partition("</form>")[0] for form in page.text.split("<form")[1:])


def test_the_tenants_are_listed_with_what_they_hold(site, visit, client):
    client.submit("job", delay=600)
    page, home = visit("/tenants"), f"/?tenant={client.settings.tenant}"
    while "shown now" not in page.text:
        page = fetch(
            site, next(link for link in links_in(page) if "page=" in link and "/tenants" in link)
        )
    assert f"{client.settings.tenant} shown now 1 0" in text_of(page) and home in links_in(page)


def test_an_action_whose_answer_was_lost_is_offered_again_and_made_once(relay, client):
    def lose_the_answer(request, send):
        del relay.hooks["RetryTask"]
        send()
        raise OutcomeUnknown("the leader stopped answering")

    client.cancel(client.submit("job", id="t").id)
    relay.hooks["RetryTask"], query = lose_the_answer, f"?tenant={client.settings.tenant}"
    page = fetch(
        relay.site, f"/do{query}", form_in(fetch(relay.site, f"/task{query}&id=t"), "retry")
    )
    assert page.status == 503 and "It may or may not have happened" in page.text
    client.cancel("t")
    assert (
        fetch(relay.site, f"/do{query}", fields_of(page.text.partition("<main")[2])).status == 303
    )
    assert client.get("t").state is raftsched.State.CANCELLED
