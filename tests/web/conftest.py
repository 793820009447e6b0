import logging
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

import raftsched
from raftsched.ids import new_id
from tests.web.rig import CHROMIUM, HOSTILE, fetch, relay_to

expect.set_options(timeout=30_000)


@pytest.fixture
def client(endpoints):
    with raftsched.Client(endpoints, tenant=new_id()) as client:
        yield client


@pytest.fixture
def site(endpoints):
    host, port = endpoints.split(":")
    return f"http://{host}:{int(port) + 2}"


@pytest.fixture
def visit(site, client):
    """Makes a plain request for the test's tenant."""

    def visit(path, form=None):
        tenant = f"{'&' if '?' in path else '?'}tenant={client.settings.tenant}"
        return fetch(site, path if "tenant=" in path else path + tenant, form)

    return visit


@pytest.fixture
def relay(endpoints):
    with relay_to(endpoints) as relay:
        yield relay


@pytest.fixture
def app(client, endpoints):
    app = raftsched.App(endpoints, tenant=client.settings.tenant)

    @app.task
    def job(text="", fails=False):
        logging.getLogger("job").warning(text)
        if fails:
            raise raftsched.PermanentError(text)
        return text

    return app


@pytest.fixture
def worker(app):
    with raftsched.Worker(app, name=HOSTILE):
        yield


# Playwright keeps an event loop running in this thread, so it must not outlive a module.
@pytest.fixture(scope="module")
def launch():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    # No name resolves, so that the browser's own services reach nothing either.
    args = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield lambda **more: playwright.chromium.launch(executable_path=CHROMIUM, args=args, **more)


@pytest.fixture(scope="module")
def browser(launch):
    with launch() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """It fails its test on a script error, a dialog other than a confirmation, or another host."""
    faults = []

    def answer(dialog):
        if dialog.type != "confirm":
            faults.append(dialog.message)
        dialog.accept()

    def open_page(site, tenant, **options):
        page = contexts.enter_context(browser.new_context(**options)).new_page()
        page.on("dialog", answer)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(site) or faults.append(sent.url))
        page.visit = lambda path: page.goto(
            f"{site}{path}{'&' if '?' in path else '?'}tenant={tenant}"
        )
        page.press_button = lambda name: page.get_by_role("button", name=name, exact=True).click()
        return page

    with ExitStack() as contexts:
        yield open_page
    assert faults == []


@pytest.fixture
def page(open_page, site, client):
    return open_page(site, client.settings.tenant)
