"""The dashboard's routes, security headers and error pages."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from raftsched import errors
from raftsched.web import actions, bulk, signing_in
from raftsched.web.pages import lists, overview, schedules, status, task, workflows
from raftsched.web.rendering import render
from raftsched.web.search import NO_INDEX_YET
from raftsched.web.visit import Serve, Visit

Page = Callable[[Visit], Awaitable[dict[str, Any]]]

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none';"
    " base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATUSES: dict[type[errors.RaftschedError], tuple[int, str]] = {
    errors.InvalidArgument: (400, "That is not valid"),
    errors.PermissionDenied: (403, "Not allowed"),
    errors.NotFound: (404, "Not found"),
    errors.VersionConflict: (409, "Nothing was done"),
    errors.OutcomeUnknown: (503, "It may or may not have happened"),
    errors.Unavailable: (503, "The cluster does not answer"),
    errors.ResourceExhausted: (503, "The cluster is busy"),
}
# These pages show an error below their own search form, which keeps what was typed.
_SEARCHES = "/tasks", "/dead-letters", "/schedules", "/workflows", "/logs", "/tenants"


def mount(app: web.Application, serve: Serve) -> None:
    def handler(answer: Callable[[Visit], Awaitable[web.Response]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            visit = Visit(request, serve)
            try:
                if request.method == "POST":
                    _require_own_origin(request)
                    await visit.read_form()
                return await answer(visit)
            except errors.RaftschedError as error:
                return await _refusal(visit, error)

        return handle

    shown: dict[str, Page] = {
        "overview": overview.Overview().show,
        "alerts": status.alerts,
        "queues": status.queues,
        "workers": status.workers,
        "cluster": status.cluster,
        "tenants": status.tenants,
        "tasks": lists.tasks,
        "dead-letters": lists.dead_letters,
        "task": task.task,
        "logs": task.logs,
        "schedules": schedules.schedules,
        "schedule": schedules.schedule,
        "workflows": workflows.workflows,
        "workflow": workflows.workflow,
    }
    for name, page in shown.items():
        app.router.add_get("/" if name == "overview" else f"/{name}", handler(_showing(name, page)))
    app.router.add_get("/sign-in", handler(signing_in.ask_for_token))
    app.router.add_post("/sign-in", handler(signing_in.sign_in))
    app.router.add_post("/sign-out", handler(signing_in.sign_out))
    app.router.add_post("/do", handler(actions.perform))
    app.router.add_get("/bulk", handler(bulk.work))
    app.router.add_post("/bulk", handler(bulk.work))
    app.router.add_static("/static", Path(__file__).with_name("static"))
    app.router.add_get("/{rest:.*}", handler(_no_such_page))
    app.on_response_prepare.append(_add_headers)


def _showing(name: str, page: Page) -> Callable[[Visit], Awaitable[web.Response]]:
    async def show(visit: Visit) -> web.Response:
        await visit.identify()
        return await render(name, visit, done=actions.confirmation(visit), **await page(visit))

    return show


async def _no_such_page(visit: Visit) -> web.Response:
    await visit.identify()
    raise errors.NotFound("there is no such page")


async def _refusal(visit: Visit, error: errors.RaftschedError) -> web.Response:
    if isinstance(error, errors.Unauthenticated):
        return await render("sign-in", visit, 401, error=error if visit.token else None)
    known = (each for kind, each in _STATUSES.items() if isinstance(error, kind))
    code, heading = next(known, (409, "Refused"))
    if error.reason in NO_INDEX_YET:
        heading = "Not ready yet"
    is_alone = visit.request.path not in _SEARCHES
    template = "error" if is_alone else visit.request.path[1:]
    return await render(template, visit, code, heading=heading, refusal=error, is_alone=is_alone)


def _require_own_origin(request: web.Request) -> None:
    """Stops cross-site request forgery.

    The cookie's SameSite is not enough, since a node without TLS takes calls that have no token.
    """
    with suppress(KeyError):
        if request.headers["Origin"].partition("://")[2] == request.host:
            return
    raise web.HTTPForbidden(text="Only the dashboard's own pages may send this.\n")


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)
    response.headers.setdefault("Cache-Control", "no-cache")
