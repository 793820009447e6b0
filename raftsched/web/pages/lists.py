"""The two pages that search for tasks: all of them, and the dead letters."""

import asyncio
from dataclasses import replace
from typing import Any

from raftsched.web import bulk
from raftsched.web.search import Search
from raftsched.web.visit import PAGE_SIZE, Visit, has_failed, or_error

FIRST_GROUPS = 8
MOST_GROUPS = 300
MOST_HOLDERS = 10
# With any other filter, the groups' counts would not be those of the list below them.
_GROUP_FILTERS = {"state", "queue", "type", "error_group"}


async def tasks(visit: Visit) -> dict[str, Any]:
    return await _found(visit, Search.of(visit))


async def dead_letters(visit: Visit) -> dict[str, Any]:
    search = Search.of(visit, state="failed")
    found, groups, held = await asyncio.gather(
        _found(visit, search), _groups(visit, search), _held_keys(visit, search)
    )
    return found | groups | held


async def _found(visit: Visit, search: Search) -> dict[str, Any]:
    found, more, sort = await search.tasks(visit)
    is_unknown_id = bool(search.get("id")) and not (found or more or visit.given("page"))
    if is_guess := is_unknown_id and not search.get("id_prefix"):
        # No task has that id, so it may be the beginning of one.
        search = search.changed(id="", id_prefix=search.get("id"))
        found, more, sort = await search.tasks(visit)
    return {
        "tasks": found,
        "more": more,
        # The next page must have this one's order, even if an index is finished meanwhile.
        "search": replace(search, sort=sort) if sort != "newest" else search,
        "is_guess": is_guess,
        "operations": bulk.offered(visit, search) if found or more else [],
        # A search that has to pass over many tasks is too costly to repeat by itself.
        "is_live": len(found) >= PAGE_SIZE or not more,
    }


async def _held_keys(visit: Visit, search: Search) -> dict[str, Any]:
    """Some of the dead letters that other tasks of an ordered queue are waiting behind."""
    if search.filters.keys() - {"state", "queue"}:
        return {}
    if has_failed(activity := await or_error(visit.call("MonitorService/GetActivity"))):
        return {}
    queues = [queue for queue in activity.queues if search.get("queue") in ("", queue.name)]
    holders = [task_id for queue in queues for task_id in queue.held_by]
    return {
        "held_keys": sum(queue.held_keys for queue in queues),
        "holders": await visit.tasks(holders[:MOST_HOLDERS]),
    }


async def _groups(visit: Visit, search: Search) -> dict[str, Any]:
    if search.filters.keys() - _GROUP_FILTERS:
        return {}
    method, asked = "DeadLetterService/ListDeadLetterGroups", search.get("error_group")
    answer = await or_error(
        visit.all_of(method, "groups", queue=search.get("queue"), type=search.get("type"))
    )
    if has_failed(answer):
        return {"groups": answer}
    groups = [group for group in answer[0] if asked in ("", group.id)]
    groups.sort(key=lambda group: -group.count)
    return {
        "groups": groups[: MOST_GROUPS if visit.given("groups") else FIRST_GROUPS],
        "group_count": len(groups),
        "total": sum(group.count for group in groups),
        "has_more_groups": answer[1],
    }
