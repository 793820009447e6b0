"""One request from a browser: its caller, its tenant, and the API calls that are made for it."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import urlencode

from aiohttp import web

from raftsched import limits
from raftsched.errors import (
    FailedPrecondition,
    InvalidArgument,
    PermissionDenied,
    RaftschedError,
    Unavailable,
)
from raftsched.v1.access_service_pb2 import ROLE_ADMIN, ROLE_PRODUCER, Token
from raftsched.v1.task_pb2 import Task

Serve = Callable[[str, dict[str, Any], str, str], Awaitable[Any]]

PAGE_SIZE = 50
# A filtered page from the API may be short or empty, so one request reads up to this many.
MOST_PAGES = 10

_OWN_PAGE = re.compile(r"/(?!sign-|do\b)[a-z-]*(\?[!-~]*)?")
_NUMBER = re.compile(r"[0-9]{1,18}")


class Visit:
    def __init__(self, request: web.Request, serve: Serve) -> None:
        self.request = request
        # Browsers share cookies between ports, and each port may be another cluster's.
        self.cookie_name = f"raftsched-token-{request.url.port}"
        self.token = request.cookies.get(self.cookie_name, "")
        self.caller = Token()
        self.form: dict[str, str] = {}  # what was posted
        self._serve = serve

    @property
    def tenant(self) -> str:
        return self.given("tenant") or next(iter(self.caller.tenants), limits.DEFAULT_TENANT)

    @property
    def linked_tenant(self) -> str:
        """The tenant for links to name, so that one sent to a colleague opens the same page."""
        return self.given("tenant") or ("" if self.tenant == limits.DEFAULT_TENANT else self.tenant)

    @property
    def is_admin(self) -> bool:
        return ROLE_ADMIN in self.caller.roles

    @property
    def may_write(self) -> bool:
        return self.is_admin or ROLE_PRODUCER in self.caller.roles

    @property
    def may_write_in_bulk(self) -> bool:
        return self.may_write and not self.caller.queues

    @property
    def sees_cluster(self) -> bool:
        return not (self.caller.tenants or self.caller.queues)

    def given(self, name: str) -> str:
        """The value of a query parameter, or ""."""
        return self.request.query.get(name, "").strip()

    def link(self, path: str, /, **query: object) -> str:
        chosen = {"tenant": self.linked_tenant, **query}
        return f"{path}?{urlencode({k: v for k, v in chosen.items() if v})}".removesuffix("?")

    def here(self, **changes: object) -> str:
        """A link to the present page, with some query parameters changed."""
        query = {**self.request.query, "done": "", "done_to": "", **changes}
        return self.own(self.link(self.request.path, **query))

    @property
    def back(self) -> str:
        """The page to return to after a form: the one that it names, or else the present one."""
        if self.request.method == "GET" and self.request.path != "/sign-in":
            return self.here()
        return self.own(self.form.get("back", self.given("back")))

    def own(self, address: str) -> str:
        """Accepts only a page of the dashboard, so that no link or redirect leaves the site."""
        return address if _OWN_PAGE.fullmatch(address) else self.link("/")

    async def read_form(self) -> None:
        try:
            self.form = {name: str(value) for name, value in (await self.request.post()).items()}
        except web.HTTPRequestEntityTooLarge:
            raise InvalidArgument("the form is too large; use raftctl for this") from None
        except (ValueError, LookupError):
            raise InvalidArgument("the form cannot be read") from None

    async def identify(self) -> None:
        self.caller = (await self.call_cluster("AccessService/GetCaller")).caller

    async def call_cluster(self, method: str, /, **fields: object) -> Any:
        return await self._serve(method, fields, self.token, self.request.remote or "")

    async def call(self, method: str, /, **fields: object) -> Any:
        return await self.call_cluster(method, tenant=self.tenant, **fields)

    async def listed(
        self,
        method: str,
        items: str,
        /,
        size: int = PAGE_SIZE,
        token: str | None = None,
        **fields: Any,
    ) -> tuple[list[Any], str]:
        """Reads a page of items, by default from the URL's token on, and the next token."""
        found: list[Any] = []
        token = self.given("page") if token is None else token
        for _ in range(MOST_PAGES):
            page_size = min(size - len(found), limits.MAX_PAGE_SIZE)
            page = await self.call(method, page_size=page_size, page_token=token, **fields)
            found += getattr(page, items)
            if not (token := page.next_page_token) or len(found) >= size:
                break
        return found, token

    async def tasks(self, task_ids: Sequence[str], **fields: object) -> list[Task]:
        """Reads tasks that a page can do without. It leaves out any that it cannot read."""
        if not task_ids:
            return []
        answer = await or_error(self.call("TaskService/GetTasks", ids=task_ids, **fields))
        return [] if has_failed(answer) else list(answer.tasks)

    async def all_of(self, method: str, items: str, /, **fields: Any) -> tuple[list[Any], bool]:
        """Reads a whole list. Also says whether there is more than one request may read."""
        size = MOST_PAGES * limits.MAX_PAGE_SIZE
        found, token = await self.listed(method, items, size, "", **fields)
        return found, bool(token)


def number_in(text: str, what: str) -> int:
    if not _NUMBER.fullmatch(text):
        raise InvalidArgument(f"{what} is missing or is not a number; reload the page")
    return int(text)


def redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})


async def or_error(part: Awaitable[Any]) -> Any:
    """Returns an error instead of raising it, for a panel that its page can do without."""
    try:
        return await part
    except (FailedPrecondition, PermissionDenied, Unavailable) as error:
        return error


def has_failed(part: object) -> bool:
    return isinstance(part, RaftschedError)
