"""The dashboard's routes, security headers and error pages."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from raftsched import errors
from raftsched.web import actions, overview, pages
from raftsched.web.rendering import render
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
    errors.InvalidArgument: (400, "That will not do"),
    errors.PermissionDenied: (403, "Not allowed"),
    errors.NotFound: (404, "Not found"),
    errors.VersionConflict: (409, "Nothing was done"),
    errors.OutcomeUnknown: (503, "It may or may not have happened"),
    errors.Unavailable: (503, "The cluster does not answer"),
    errors.ResourceExhausted: (503, "The cluster is busy"),
}


def mount(app: web.Application, serve: Serve) -> None:
    def handler(answer: Callable[[Visit], Awaitable[web.Response]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            if request.method == "POST":
                _require_own_origin(request)
            visit = Visit(request, serve)
            try:
                return await answer(visit)
            except errors.RaftschedError as error:
                return await _refusal(visit, error)

        return handle

    shown: dict[str, Page] = {
        "overview": overview.Overview().show,
        "queues": pages.queues,
        "tasks": pages.tasks,
        "task": pages.task,
        "logs": pages.logs,
        "dead-letters": pages.dead_letters,
        "schedules": pages.schedules,
        "schedule": pages.schedule,
        "workflows": pages.workflows,
        "workflow": pages.workflow,
        "workers": pages.workers,
        "cluster": pages.cluster,
    }
    for name, page in shown.items():
        app.router.add_get("/" if name == "overview" else f"/{name}", handler(_showing(name, page)))
    app.router.add_get("/sign-in", handler(_ask_for_token))
    app.router.add_post("/sign-in", handler(actions.sign_in))
    app.router.add_post("/sign-out", handler(actions.sign_out))
    app.router.add_post("/do", handler(actions.perform))
    app.router.add_static("/static", Path(__file__).with_name("static"))
    app.router.add_get("/{rest:.*}", handler(_no_such_page))
    app.on_response_prepare.append(_add_headers)


def _showing(name: str, page: Page) -> Callable[[Visit], Awaitable[web.Response]]:
    async def show(visit: Visit) -> web.Response:
        await visit.identify()
        return await render(name, visit, done=actions.confirmation(visit), **await page(visit))

    return show


async def _ask_for_token(visit: Visit) -> web.Response:
    return await render("sign-in", visit)


async def _no_such_page(visit: Visit) -> web.Response:
    await visit.identify()
    raise errors.NotFound("there is no such page")


async def _refusal(visit: Visit, error: errors.RaftschedError) -> web.Response:
    if isinstance(error, errors.Unauthenticated):
        return await render("sign-in", visit, 401, error=error if visit.token else None)
    known = (each for kind, each in _STATUSES.items() if isinstance(error, kind))
    status, heading = next(known, (409, "Refused"))
    return await render("error", visit, status, heading=heading, error=error)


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
