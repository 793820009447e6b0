"""The dashboard in Chromium."""

import re
from datetime import UTC, datetime

from playwright.sync_api import expect

import raftsched
from raftsched import State, Step
from raftsched.errors import Unavailable
from raftsched.web import bulk
from raftsched.web.pages import overview
from tests.web.rig import HOSTILE, PAGES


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
    page.get_by_role("link", name=HOSTILE, exact=True).click()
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
    expect(page.locator("#standing")).to_contain_text("No worker serves type job")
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
    """The first is the newest. Their queue is paused, so that one that is replayed stays queued."""
    for id in reversed(ids):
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
    expect(page.locator("#dead-letters tbody a")).to_have_text(["c", "b", "d"])
    expect(aimed_at).to_be_disabled()
    assert middle_of(aimed_at)[1] == place[1]
    expect(page.get_by_role("button", name="Replay d")).to_be_focused()
    page.mouse.move(0, 0)
    page.clock.fast_forward(15_000)
    expect(page.locator("#dead-letters tbody a")).to_have_text(["c", "d"])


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
    expect(page.locator("main .badge.skipped").first).to_be_visible()
    [blocking, *_] = client.schedule_runs("often")
    expect(page.get_by_role("link", name="See that run")).to_have_attribute(
        "href", re.compile(blocking.task.id)
    )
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


def test_the_overview_keeps_itself_up_to_date_and_says_when_it_cannot(
    open_page, relay, client, monkeypatch
):
    monkeypatch.setattr(overview, "FORECAST_LIFE_S", 0)
    page = open_page(relay.site, client.settings.tenant)
    page.clock.install()
    page.visit("/")
    client.submit_many(raftsched.NewTask("job", queue="billing", delay=600) for _ in range(70))
    page.clock.fast_forward(3000)
    expect(page.get_by_role("link", name="Due later")).to_contain_text("70")
    expect(page.locator("#forecast tbody")).to_contain_text("billing")
    page.context.set_offline(True)
    page.clock.fast_forward(15_000)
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


def test_times_are_in_the_readers_zone_until_utc_is_chosen(open_page, site, client):
    client.submit("job", id="t", at=datetime(2040, 1, 31, 20, tzinfo=UTC))
    page = open_page(site, client.settings.tenant, timezone_id="Asia/Kolkata", locale="en-GB")
    page.clock.install()
    page.visit("/task?id=t")
    due = page.locator("dt:text-is('Due') + dd")
    expect(due).to_have_text(re.compile(r"1 Feb 2040, 01:30:00 in [0-9,]+ d"))
    expect(page.locator("#standing")).to_contain_text("not due until 1 Feb 2040, 01:30:00 (in ")
    client.pause("t")
    page.clock.fast_forward(3000)
    expect(page.locator("h1 .badge")).to_have_text("paused")
    expect(due).to_contain_text("01:30:00")
    page.locator("#zone").click()
    expect(due).to_contain_text("31 Jan 2040, 20:00:00")
    page.reload()
    expect(due).to_contain_text("31 Jan 2040, 20:00:00")


def test_a_schedule_shows_its_own_zone_and_a_typed_time_is_in_the_readers(open_page, site, client):
    client.put_schedule("s", "job", cron="0 9 1 1 *", tz="Asia/Tokyo")
    page = open_page(site, client.settings.tenant, timezone_id="America/Lima", locale="en-GB")
    page.visit("/schedule?name=s")
    expect(page.locator(".timeline li").nth(1)).to_have_text(
        re.compile("31 Dec .*19:00:00.*Jan 1, 09:00 in Asia/Tokyo", re.DOTALL)
    )
    page.visit("/tasks")
    page.get_by_label("Finished since").fill("2020-01-31 09:00")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"\?tenant=\w+&zone=America%2FLima&finished_since=[^&]+$"))


def test_a_large_graph_opens_at_what_failed_and_zooms_and_pans(page, client, worker):
    steps = [Step("first", "job")]
    steps += [Step(f"part{n}", "job", {"fails": n == 150}, depends_on="first") for n in range(160)]
    client.wait(client.run_workflow("wide", steps=steps, id="run").id, timeout=60)
    page.clock.install()
    page.visit("/task?id=run")
    failed, far = page.locator(".step.failed"), page.locator("[data-key=part0] .step")
    expect(failed).to_be_in_viewport(ratio=1)
    expect(far).not_to_be_in_viewport()

    x, y = middle_of(failed)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x, y - 100, steps=3)
    page.mouse.up()
    assert middle_of(failed) == (x, y - 100) and "part150" not in page.url
    page.press_button("Fit")
    expect(far).to_be_in_viewport()
    expect(failed).to_be_in_viewport()
    page.press_button("Go to part150")
    width = failed.bounding_box()["width"]
    page.locator("#graph").press("+")
    assert (zoomed := failed.bounding_box())["width"] > width * 1.3

    page.locator("#children").evaluate("part => part.dataset.stale = true")
    page.clock.fast_forward(15_000)
    expect(page.locator("[data-stale]")).to_have_count(0)
    assert failed.bounding_box() == zoomed
    page.get_by_role("link", name="Step part150 failed").click()
    expect(page.locator("h1 .id")).to_have_text("run~part150")


def test_a_bulk_change_goes_on_by_itself_and_waits_out_a_failure(
    open_page, relay, client, monkeypatch
):
    def fail_once_midway(request, send):
        changes.append(not request.dry_run)
        if sum(changes) == 3:
            send()
            raise Unavailable("partition 3 has no leader")
        return send()

    changes, relay.hooks["ChangeTasks"] = [], fail_once_midway
    monkeypatch.setattr(bulk, "STEPS_S", 0)  # One step a request, as with a great many tasks.
    client.submit_many(raftsched.NewTask(type, id=f"{type}{n}") for type in "ab" for n in range(60))
    page = open_page(relay.site, client.settings.tenant)
    page.visit("/tasks?type=a")
    page.get_by_role("link", name="Cancel all…").click()
    page.press_button("Cancel 60 tasks")
    expect(page.locator("#bulk")).to_contain_text("Waiting for the cluster: partition 3")
    assert 0 < page.get_by_role("progressbar").evaluate("bar => bar.position") < 1
    expect(page.locator("h1")).to_have_text("Cancelled 60 tasks")
    page.get_by_role("link", name="Back to the list").click()
    expect(page.get_by_label("Type")).to_have_value("a")
    assert [task.type for task in client.list(state=State.CANCELLED)] == ["a"] * 60


def test_a_signal_is_typed_while_the_page_updates(page, client, app):
    @app.task
    def order():
        return raftsched.context().receive("approval")

    with raftsched.Worker(app):
        client.submit("order", id="t")
        page.clock.install()
        page.visit("/task?id=t")
        while not page.locator("h1 .suspended").count():
            page.reload()
        page.get_by_label("Payload").fill('{"by": ')
        client.signal("t", "other")
        page.clock.fast_forward(3000)
        expect(page.locator("#journal")).to_contain_text("Signals not yet received")
        page.keyboard.type('"finance"}\n')
        assert client.wait("t", timeout=60).result == {"by": "finance"}


def test_on_a_phone_ids_are_readable_and_no_page_is_too_wide(open_page, site, client, app):
    id, queues = "invoice-" + "0123456789" * 4, [f"a.long.name.of.a.queue.{n}" for n in range(12)]
    page = open_page(site, client.settings.tenant, viewport={"width": 360, "height": 700})
    with raftsched.Worker(app, queues=queues):
        client.submit("job", {"fails": True, "text": "x" * 300}, id=id, queue=queues[0])
        client.wait(id, timeout=60)
        for path in "/", "/queues", "/cluster", f"/task?id={id}", "/workers", "/dead-letters":
            page.visit(path)
            overflows = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
            assert page.locator("html, .scroll").evaluate_all(overflows) == 0, path
        assert page.get_by_role("link", name=id).bounding_box()["width"] > 250
        page.visit("/workers")
        expect(page.locator(".tags a")).to_have_text(sorted(queues))


def test_text_has_enough_contrast_in_both_themes(page, client, worker):
    dead_letters(client, "t")
    client.submit("job", id="queued")
    for path in "/tasks", "/task?id=t":
        page.visit(path)
        for theme in "light", "dark":
            page.emulate_media(color_scheme=theme)
            assert page.evaluate(TOO_FAINT) == [], (path, theme)


# The texts below WCAG's ratio of 4.5. A canvas blends the backgrounds that lie behind each.
TOO_FAINT = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const pixel = [...canvas.getImageData(0, 0, 1, 1).data];
    const [r, g, b] = pixel.map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (each) => {
    if (each.parentElement) behind(each.parentElement);
    return paint(getComputedStyle(each).backgroundColor);
  };
  return [...document.body.querySelectorAll("*")].filter((each) => {
    const hasText = [...each.childNodes].some((node) => node.data?.trim());
    if (!hasText || !each.checkVisibility()) return false;
    const ratio = behind(each) / paint(getComputedStyle(each).color);
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((each) => each.textContent);
}"""
