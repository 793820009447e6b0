"""The dashboard in Chromium."""

import logging
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import raftsched
from raftsched import State, Step
from tests.web.test_requests import PAGES

CHROMIUM = shutil.which("chromium")
HOSTILE = "<img/src=x/onerror=alert(1)>\"'&amp;"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    # No name resolves, so that the browser's own services reach nothing either.
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[only_loopback])


@pytest.fixture
def page(browser, site, client):
    """It fails its test on a script error, a dialog other than a confirmation, or another host."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []

        def answer(dialog):
            if dialog.type != "confirm":
                faults.append(dialog.message)
            dialog.accept()

        def visit(path):
            page.goto(f"{site}{path}{'&' if '?' in path else '?'}tenant={client.settings.tenant}")

        page.on("dialog", answer)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(site) or faults.append(sent.url))
        page.visit = visit
        page.press_button = lambda name: page.get_by_role("button", name=name, exact=True).click()
        yield page
    assert faults == []


@pytest.fixture
def worker(client, endpoints):
    app = raftsched.App(endpoints, tenant=client.settings.tenant)

    @app.task
    def job(text="", fails=False):
        logging.getLogger("job").warning(text)
        if fails:
            raise raftsched.PermanentError(text)
        return text

    with raftsched.Worker(app, name=HOSTILE):
        yield


def test_every_page_of_a_new_tenant_says_that_it_is_empty(page):
    for path in PAGES[:-1]:
        page.visit(path)
        expect(page.locator(".empty, .notice").first).to_be_visible()
    page.visit("/cluster")
    expect(page.get_by_role("row", name="Catalog")).to_contain_text("leader")


def test_users_text_stays_text(page, client, worker):
    payload = {"text": HOSTILE, "fails": True}
    client.wait(client.submit("job", payload, id=HOSTILE, labels={"a": HOSTILE}).id, timeout=60)
    page.visit("/dead-letters")
    page.get_by_role("link", name=HOSTILE).click()
    expect(page.locator("h1 .id")).to_have_text(HOSTILE)
    expect(page.locator("#logs pre").first).to_have_text(f"WARNING job: {HOSTILE}")
    expect(page.locator("main img")).to_have_count(0)
    page.get_by_role("link", name=f"a={HOSTILE}").click()
    expect(page.get_by_label("Label")).to_have_value(f"a={HOSTILE}")
    page.visit("/workers")
    expect(page.locator("tbody")).to_contain_text(HOSTILE)


def test_a_task_is_paused_resumed_cancelled_and_retried(page, client):
    client.submit("job", id="t")
    page.visit("/task?id=t")
    expect(page.locator("#standing")).to_contain_text("no worker serves type job")
    for button, state in [
        ("Pause", State.PAUSED),
        ("Resume", State.QUEUED),
        ("Cancel", State.CANCELLED),
        ("Retry", State.QUEUED),
    ]:
        page.press_button(f"{button} t")
        expect(page.locator("h1 .badge")).to_have_text(state.lower())
        assert client.get("t").state is state


def test_a_dead_letter_is_replayed_and_a_queue_is_paused(page, client, worker):
    client.wait(client.submit("job", {"fails": True}, id="t").id, timeout=60)
    page.visit("/queues")
    page.press_button("Pause default")
    expect(page.get_by_role("status")).to_have_text("Queue default is paused.")
    page.visit("/dead-letters")
    page.press_button("Replay t")
    expect(page.locator(".empty")).to_be_visible()
    assert client.get("t").state is State.QUEUED


def dead_letters(client, *ids):
    """Their queue is paused afterwards, so that one that is replayed stays queued."""
    for id in ids:
        client.wait(client.submit("job", {"fails": True}, id=id).id, timeout=60)
    client.set_queue("default", paused=True)


def middle_of(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_double_click_replays_one_task_and_the_banner_names_it_and_moves_nothing(
    page, client, worker
):
    dead_letters(client, "a", "b", "c")
    page.visit("/dead-letters")
    place = middle_of(page.get_by_role("button", name="Replay a"))
    page.mouse.click(*place)
    expect(page.get_by_role("status")).to_have_text("Dead letter a will run again.")
    expect(moved_up := page.get_by_role("button", name="Replay b")).to_be_enabled()
    assert middle_of(moved_up)[1] == place[1]
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.press_button("Replay c")
    expect(page.get_by_role("status")).to_have_text("Dead letter c will run again.")
    assert client.get("b").state is State.FAILED


def test_a_list_updates_around_the_row_that_the_pointer_is_on(page, client, worker):
    dead_letters(client, "a", "b", "c", "d")
    page.clock.install()
    page.visit("/dead-letters")
    page.get_by_role("button", name="Replay d").focus()
    place = middle_of(aimed_at := page.get_by_role("button", name="Replay b"))
    page.mouse.move(*place)
    client.retry("a")
    client.retry("b")
    page.clock.fast_forward(3000)
    expect(page.locator("tbody a")).to_have_text(["c", "b", "d"])
    expect(aimed_at).to_be_disabled()
    assert middle_of(aimed_at)[1] == place[1]
    expect(page.get_by_role("button", name="Replay d")).to_be_focused()
    page.mouse.move(0, 0)
    page.clock.fast_forward(3000)
    expect(page.locator("tbody a")).to_have_text(["c", "d"])


def test_a_task_updates_under_the_pointer_the_focus_and_a_selection(page, client):
    client.submit("job", id="t")
    page.clock.install()
    page.visit("/task?id=t")
    page.locator("h1 .id").select_text()
    page.get_by_role("button", name="Cancel t").hover()
    client.pause("t")
    page.clock.fast_forward(3000)
    expect(page.locator("h1 .badge")).to_have_text("paused")
    assert page.evaluate("getSelection().toString()") == "t"
    page.press_button("Resume t")
    expect(page.locator("h1 .badge")).to_have_text("queued")


def test_a_schedule_shows_its_past_skipped_and_next_runs(page, client):
    client.put_schedule("often", "job", every=1)
    client.put_schedule("yearly", "job", cron="0 0 1 1 *")
    page.visit("/schedule?name=often")
    expect(page.locator("main")).to_contain_text("overlap")
    expect(page.locator("main .badge.skipped").first).to_be_visible()
    page.press_button("Pause often")
    expect(page.get_by_role("button", name="Resume often")).to_be_visible()
    page.visit("/schedules")
    page.press_button("Trigger yearly")
    expect(page.get_by_role("status")).to_be_visible()
    assert [run.cause for run in client.schedule_runs("yearly")] == [raftsched.RunCause.TRIGGER]
    client.delete_schedule("often")


def test_a_run_is_a_graph_whose_steps_lead_to_their_tasks(page, client, worker):
    steps = [
        Step("extract", "job"),
        Step("charge", "job", {"fails": True}, depends_on="extract"),
        Step("report", "job", depends_on="charge"),
    ]
    client.wait(client.run_workflow("billing", steps=steps, id="run").id, timeout=60)
    page.visit("/task?id=run")
    expect(page.locator(".graph .edge")).to_have_count(2)
    expect(page.locator(".step.skipped .name")).to_have_text("report")
    page.locator(".step.failed").click()
    expect(page.locator("h1 .id")).to_have_text("run~charge")


def test_the_overview_keeps_itself_up_to_date_and_says_when_it_cannot(page, client):
    page.visit("/")
    client.submit_many(raftsched.NewTask("job", queue="billing", delay=600) for _ in range(70))
    expect(page.get_by_role("link", name="Due later")).to_contain_text("70")
    expect(page.locator("#forecast tbody")).to_contain_text("billing")
    page.context.set_offline(True)
    expect(page.locator("#live")).to_have_text("Out of date")


def test_a_task_is_found_by_keyboard_alone(page, client):
    client.submit_many(raftsched.NewTask("job", id=id) for id in ("apple", "pear"))
    page.visit("/tasks")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the content")).to_be_focused()
    page.keyboard.press("/")
    page.keyboard.type("pe\n")
    expect(page.locator("tbody a")).to_have_text(["pear"])


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    page.visit("/")
    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.press_button("Switch between light and dark")
    page.visit("/queues")
    assert background() == light
