"""Iterates over the pages of a list call, by following its page tokens."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from raftsched.client.transport.failover import Nodes
from raftsched.client.transport.steps import Pages, Steps

T = TypeVar("T")


def pages(nodes: Nodes, method: str, request: Any, items: Callable[[Any], Iterable[T]]) -> Pages[T]:
    def fetch() -> Steps[Iterable[T]]:
        response = yield from nodes.read(method, request)
        request.page_token = response.next_page_token
        return items(response)

    yield fetch()
    while request.page_token:
        yield fetch()
