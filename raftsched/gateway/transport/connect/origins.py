"""Decides which web pages may make calls, and tells their browsers so by CORS.

A node without TLS needs no token, so any page that an operator opens could otherwise act as an
admin. Browsers name the page's origin in every POST. Other clients name none.
"""

import reprlib
from collections.abc import Collection

from aiohttp import web

from raftsched.errors import PermissionDenied

_PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    # The wildcard does not stand for Authorization.
    "Access-Control-Allow-Headers": "Authorization, *",
    "Access-Control-Max-Age": "600",
}


class Origins:
    def __init__(self, allowed: Collection[str]) -> None:
        self._allowed = frozenset(allowed)

    def check(self, request: web.Request) -> None:
        origin = request.headers.get("Origin")
        if origin is None or origin in self._allowed:
            return
        # The server has already checked that the request's host is one of this node's names.
        if origin.partition("://")[2] != request.host:
            raise PermissionDenied(
                f"a page of {reprlib.repr(origin)} may not call this node; see --http-origin",
                "FOREIGN_ORIGIN",
            )

    def headers_for(self, request: web.Request) -> dict[str, str]:
        """They never allow credentials, so a browser sends no cookie to another origin's node."""
        if (origin := request.headers.get("Origin", "")) not in self._allowed:
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Expose-Headers": "Retry-After",
            **(_PREFLIGHT if request.method == "OPTIONS" else {}),
        }
