"""One request from a browser: its caller, its tenant, and the API calls that are made for it."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlencode

from aiohttp import web

from raftsched import limits
from raftsched.errors import FailedPrecondition, PermissionDenied, RaftschedError, Unavailable
from raftsched.v1.access_service_pb2 import ROLE_ADMIN, ROLE_PRODUCER, Token

Serve = Callable[[str, dict[str, Any], str, str], Awaitable[Any]]

PAGE_SIZE = 50
# A filtered page from the API may be short or empty, so one request reads up to this many.
MOST_PAGES = 10
# The query parameters that filter a list.
FILTERS = "id_prefix", "state", "queue", "type", "label", "key", "parent", "prefix", "search"


class Visit:
    def __init__(self, request: web.Request, serve: Serve) -> None:
        self.request = request
        # Browsers share cookies between ports, and each port may be another cluster's.
        self.cookie_name = f"raftsched-token-{request.url.port}"
        self.token = request.cookies.get(self.cookie_name, "")
        self.caller = Token()
        self.back = ""  # the page that a form came from
        self._serve = serve

    @property
    def tenant(self) -> str:
        return self.given("tenant") or next(iter(self.caller.tenants), limits.DEFAULT_TENANT)

    @property
    def is_admin(self) -> bool:
        return ROLE_ADMIN in self.caller.roles

    @property
    def may_write(self) -> bool:
        return self.is_admin or ROLE_PRODUCER in self.caller.roles

    def given(self, name: str) -> str:
        """The value of a query parameter, or ""."""
        return self.request.query.get(name, "").strip()

    def link(self, path: str, /, **query: object) -> str:
        chosen = {"tenant": self.given("tenant"), **query}
        return f"{path}?{urlencode({k: v for k, v in chosen.items() if v})}".removesuffix("?")

    def here(self, **changes: object) -> str:
        """A link to the present page, with some query parameters changed."""
        query = {**self.request.query, "done": "", "done_to": "", **changes}
        return self.link(self.request.path, **query)

    @property
    def is_filtered(self) -> bool:
        return any(map(self.given, FILTERS))

    async def identify(self) -> None:
        self.caller = (await self.call_cluster("AccessService/GetCaller")).caller

    async def call_cluster(self, method: str, /, **fields: object) -> Any:
        return await self._serve(method, fields, self.token, self.request.remote or "")

    async def call(self, method: str, /, **fields: object) -> Any:
        return await self.call_cluster(method, tenant=self.tenant, **fields)

    async def listed(self, method: str, items: str, /, **fields: Any) -> tuple[list[Any], str]:
        """Reads a page of items from the URL's page token on. Also returns the next token."""
        found: list[Any] = []
        token = self.given("page")
        for _ in range(MOST_PAGES):
            page = await self.call(
                method, page_size=PAGE_SIZE - len(found), page_token=token, **fields
            )
            found += getattr(page, items)
            if not (token := page.next_page_token) or len(found) >= PAGE_SIZE:
                break
        return found, token


async def or_error(part: Awaitable[Any]) -> Any:
    """Returns an error instead of raising it, for a panel that its page can do without."""
    try:
        return await part
    except (FailedPrecondition, PermissionDenied, Unavailable) as error:
        return error


def has_failed(part: object) -> bool:
    return isinstance(part, RaftschedError)
