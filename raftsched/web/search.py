"""A search for tasks, as a page's address gives it.

The same search fills a list, a bulk change and the `raftctl` command that is shown beside it, so
that none of them can drop a filter that the others have.
"""

import reprlib
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from raftsched import limits
from raftsched.durations import DURATION_PATTERN, duration_of
from raftsched.errors import FailedPrecondition, InvalidArgument, Unavailable
from raftsched.timing.zones import load_zone
from raftsched.v1.task_pb2 import State, Task
from raftsched.v1.task_service_pb2 import SORT_ID, SORT_NEWEST, SORT_OLDEST
from raftsched.web.visit import Visit

STATES = {name.removeprefix("STATE_").lower(): number for name, number in State.items() if number}
FINISHED = "succeeded", "failed", "cancelled", "expired", "skipped"
SORTS = {"newest": SORT_NEWEST, "oldest": SORT_OLDEST, "id": SORT_ID}
# Each filter's query parameter, and its name on the page.
FILTERS = {
    "id": "Id",
    "state": "State",
    "queue": "Queue",
    "type": "Type",
    "key": "Key",
    "label": "Label",
    "parent": "Parent or schedule",
    "id_prefix": "Id begins with",
    "error_group": "Error group",
    "finished_since": "Finished since",
    "finished_until": "Finished before",
    "created_since": "Made since",
    "created_until": "Made before",
}
_TIMES = "finished_since", "finished_until", "created_since", "created_until"
NO_INDEX_YET = "INDEX_BUILDING", "UPGRADE_PENDING"


@dataclass(frozen=True)
class Search:
    filters: dict[str, str]  # those that are set, as they were typed
    zone: str = ""  # the reader's, for a time that was typed without one
    sort: str = ""

    @classmethod
    def of(cls, visit: Visit, **fixed: str) -> Self:
        """Checks nothing, so that a form can show a search that is going to be refused."""
        given = {name: visit.given(name) for name in FILTERS}
        given |= {"state": given["state"].lower(), **fixed}
        return cls({k: v for k, v in given.items() if v}, visit.given("zone"), visit.given("sort"))

    def get(self, name: str) -> str:
        return self.filters.get(name, "")

    def changed(self, **changes: str) -> "Search":
        filters = self.filters | changes
        # Drop the filters that no task in the new state could match.
        if filters.get("state") and filters["state"] not in FINISHED:
            filters |= {"finished_since": "", "finished_until": ""}
        if filters.get("state") and filters["state"] != "failed":
            filters["error_group"] = ""
        return Search({k: v for k, v in filters.items() if v}, self.zone, self.sort)

    @property
    def query(self) -> dict[str, str]:
        """The query parameters that give this search."""
        return self.filters | {"zone": self.zone, "sort": self.sort}

    @property
    def is_by_finish(self) -> bool:
        """Whether the API orders this search by when tasks finished, and not by their creation."""
        if self.get("finished_since") or self.get("finished_until"):
            return True
        has_finished = self.get("state") in FINISHED or bool(self.get("error_group"))
        return has_finished and not (self.get("created_since") or self.get("created_until"))

    def fields(self) -> dict[str, Any]:
        """The fields of a ListTasksRequest or a TaskFilter."""
        fields: dict[str, Any] = dict(self.filters)
        if state := self.get("state"):
            if state not in STATES:
                raise InvalidArgument(f"state must be one of {', '.join(STATES)}")
            fields["state"] = STATES[state]
        if label := fields.pop("label", ""):
            name, equals, value = label.partition("=")
            if not equals:
                raise InvalidArgument("write the label as NAME=VALUE")
            fields["labels"] = {name.strip(): value}
        for name in filter(self.get, _TIMES):
            bound = self._bound(name)
            fields[name] = {"age" if isinstance(bound, timedelta) else "time": bound}
        return fields

    def flags(self) -> str:
        """The same filters for `raftctl`, quoted for a shell."""
        values = dict(self.filters)
        for name in filter(self.get, _TIMES):
            bound = self._bound(name)
            values[name] = (
                bound.isoformat() if isinstance(bound, datetime) else values[name].lower()
            )
        words = [word for k, v in values.items() for word in (f"--{k.replace('_', '-')}", v)]
        return shlex.join(words)

    async def tasks(self, visit: Visit) -> tuple[list[Task], str, str]:
        """Reads a page. Also returns the next page's token, and the order that was used."""
        if self.sort and self.sort not in SORTS:
            raise InvalidArgument(f"sort must be one of {', '.join(SORTS)}")
        try:
            return await self._page(visit, self.sort or "newest")
        except (FailedPrecondition, Unavailable) as error:
            # During an upgrade there is no index by time yet, and any order is better than none.
            if self.sort or error.reason not in NO_INDEX_YET:
                raise
        return await self._page(visit, "id")

    async def _page(self, visit: Visit, sort: str) -> tuple[list[Task], str, str]:
        method = "TaskService/ListTasks"
        found, more = await visit.listed(method, "tasks", sort=SORTS[sort], **self.fields())
        return found, more, sort

    def _bound(self, name: str) -> datetime | timedelta:
        """An age such as 1h, or a time, which is returned in UTC."""
        text, zone = self.get(name), self.zone or "UTC"
        try:
            if DURATION_PATTERN.fullmatch(spelled := text.lower().removesuffix(" ago")):
                age = duration_of(spelled)
                if age <= timedelta(microseconds=limits.MAX_DURATION_US):
                    return age
            else:
                time = datetime.fromisoformat(text.upper().replace(" UTC", "Z").replace("/", "-"))
                return time.replace(tzinfo=time.tzinfo or load_zone(zone)).astimezone(UTC)
        except InvalidArgument:
            raise InvalidArgument(
                f"the zone {reprlib.repr(zone)} is unknown; end the time with its offset"
            ) from None
        except (ValueError, OverflowError):
            pass
        raise InvalidArgument(
            f"{FILTERS[name].lower()} must be an age such as 15m, 1h or 7d, or a time such as"
            f" 2030-01-31 09:00; got {reprlib.repr(text)}"
        )
