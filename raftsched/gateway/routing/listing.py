"""One page of a list by name, from the pages of all partitions."""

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
    """The views and the next page's token. Each page comes with the last name that it examined."""
    # Past the least of those, some partition has yet to be heard.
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
