"""Merges the partitions' pages into one page of a list that is sorted by name."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import TypeVar

from google.protobuf.message import Message

from raftsched.gateway import fields
from raftsched.limits import ANSWER_BUDGET_BYTES

Record = TypeVar("Record")
View = TypeVar("View", bound=Message)


def merged_page(
    pages: Sequence[tuple[Iterable[tuple[str, Record]], str | None]],
    limit: int,
    view_of: Callable[[str, Record], View],
) -> tuple[list[View], str]:
    """Returns the page's messages, and the next page's token.

    Each of `pages` has a partition's records and the last name that it examined, or None if it
    reached its end.
    """
    # Stop at the lowest of those names, since beyond it some partition has not looked yet.
    through = min((examined for _, examined in pages if examined), default=None)
    views: list[View] = []
    room = ANSWER_BUDGET_BYTES
    for name, record in heapq.merge(*(found for found, _ in pages), key=itemgetter(0)):
        if through is not None and name > through:
            break
        views.append(view := view_of(name, record))
        room -= view.ByteSize()
        if room <= 0 or len(views) == limit:
            through = name
            break
    return views, fields.page_token(through)
