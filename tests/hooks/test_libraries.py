"""The FastAPI example and the docs' Sentry hooks, against the real libraries."""

import sentry_sdk
from fastapi.testclient import TestClient
from sentry_sdk.integrations.dedupe import DedupeIntegration
from sentry_sdk.integrations.logging import LoggingIntegration
from sentry_sdk.transport import Transport

import raftsched
from examples import fastapi_service
from tests.docs.runbook import blocks_of
from tests.processes.rig import ROOT


def test_the_fastapi_example(real_app, monkeypatch):
    app = fastapi_service.app
    monkeypatch.setattr(app, "settings", real_app.settings)
    with app.using(real_app.client), TestClient(fastapi_service.api) as browser:
        assert browser.get("/orders/7/receipt").status_code == 404
        for request_id in "first", "repeat":
            answer = browser.post("/orders/7/receipt", headers={"x-request-id": request_id})
            assert (answer.status_code, answer.json()) == (202, {"task_id": "receipt-7"})
        assert browser.get("/orders/7/receipt").json() == {"order_id": 7, "request_id": "first"}
        assert app.state.sent.qsize() == 1


def test_sentry_gets_each_failure_once_in_the_submitters_trace(real_app):
    events = []

    class Local(Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    [hooks] = [block for *_, block in blocks_of(ROOT / "docs/hooks.md") if "sentry_sdk" in block]
    exec(hooks, {"app": real_app, "raftsched": raftsched})

    @real_app.task(max_attempts=1)
    def plain():
        raise KeyError("plain")

    @real_app.task(max_attempts=1)
    async def coroutine():
        raise KeyError("coroutine")

    client = sentry_sdk.Client(
        "http://key@127.0.0.1/1",
        transport=Local,
        default_integrations=False,
        integrations=[LoggingIntegration(), DedupeIntegration()],
    )
    sentry_sdk.get_global_scope().set_client(client)
    try:
        with sentry_sdk.isolation_scope(), raftsched.Worker(real_app):
            trace_id = sentry_sdk.get_traceparent().split("-")[0]
            tasks = [real_app.client.wait(each.submit().id, 30) for each in (plain, coroutine)]
    finally:
        sentry_sdk.get_global_scope().set_client(None)
        client.close()
    found = [(e.get("tags", {}).get("task_id"), e["contexts"]["trace"]["trace_id"]) for e in events]
    assert found == [(task.id, trace_id) for task in tasks]
