"""The part of the audit that checks the links between parents, children and dependencies."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from raftsched.core.tasks.records import State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows.links import Deletion, Ending, EndingCounts, Links
from raftsched.core.workflows.records import (
    decode_dependency,
    decode_dependent,
    decode_pending_work,
)
from raftsched.core.workflows.relatives import ending_of
from raftsched.storage import keys


def audit_links(
    items: Mapping[bytes, bytes], records: Mapping[bytes, TaskRecord], pending_work: list[bytes]
) -> Iterator[str]:
    linked = {key: record.links for key, record in records.items() if record.links is not None}
    owed = Counter(
        each for work in pending_work for each in _ancestry(decode_pending_work(work).key, linked)
    )
    endings: defaultdict[bytes, list[Ending]] = defaultdict(list)
    for key, links in linked.items():
        if links.depth:
            endings[keys.parent(key)].append(links.ending)
    if orphans := endings.keys() - linked.keys():
        yield f"these are gone, and their children are not: {sorted(orphans)}"
    stopping = Counter(
        _ancestry(key, linked)[-1] for key in linked if linked[key].depth and records[key].stopping
    )
    cancelled_with_unfinished = [
        key
        for key, links in linked.items()
        if links.depth and links.ending is Ending.CANCELLED and Ending.NONE in endings.get(key, ())
    ]
    # Format 1 does not count them, so a count may be too low but never too high.
    below = Counter([*cancelled_with_unfinished, *map(keys.parent, cancelled_with_unfinished)])
    unowned = {key for key in items if key.startswith(keys.BESIDE_TASKS)}
    for key, links in linked.items():
        name, record = keys.id_of(key), records[key]
        unowned -= set(_keys_beside(key, record, links, items))
        if links.pending_jobs != owed[key]:
            yield f"{name} counts {links.pending_jobs} items of pending work, and has {owed[key]}"
        if record.stopping_below != stopping[key]:
            yield f"{name} counts {record.stopping_below} stopping below it, not {stopping[key]}"
        is_busy = record.stopping or record.stopping_below or links.pending_jobs
        if record.is_winding_down and not (is_busy or record.has_unfinished_children):
            yield f"{name} is winding down, and nothing will tell its schedule"
        if links.ending is not ending_of(record):
            yield f"{name} is {record.state.name}, and has told of {links.ending.name}"
        if links.deletion is not Deletion.KEPT:
            if not links.pending_jobs:
                yield f"{name} is doomed, and nothing will delete it"
            continue
        if not 0 <= record.unfinished_below <= below[key]:
            yield f"{name} counts {record.unfinished_below} unfinished below it, not {below[key]}"
        if links.family and not _adds_up(links.family.endings, endings[key]):
            yield f"{name} is wrong about its children, which are {endings[key]}"
        if links.join:
            stored = (
                items.get(keys.dependency(key, place)) for place in range(links.join.endings.size)
            )
            if not _adds_up(links.join.endings, [decode_dependency(s).ending for s in stored if s]):
                yield f"{name} is wrong about its dependencies"
        tally = part.endings if (part := links.family or links.join) else None
        top = _ancestry(key, linked)[-1]
        is_idle = not owed[top] and record.state is State.WAITING and not record.is_suspended
        is_held = stopping[top] and (family := linked[top].family) and key in family.held
        if is_idle and not is_held and tally and not tally.unfinished:
            yield f"{name} waits for nothing"
    if unowned:
        yield f"these belong to no task: {sorted(unowned)}"


def _ancestry(key: bytes, linked: Mapping[bytes, Links]) -> list[bytes]:
    return (
        [key, *_ancestry(keys.parent(key), linked)]
        if key in linked and linked[key].depth
        else [key]
    )


def _adds_up(tally: EndingCounts, endings: list[Ending]) -> bool:
    """Whether the counts match. Tasks that do not exist yet count as unfinished."""
    return all(tally.count(each) == endings.count(each) for each in Ending if each)


def _keys_beside(
    key: bytes, record: TaskRecord, links: Links, items: Mapping[bytes, bytes]
) -> Iterator[bytes]:
    if decode_spec(record.spec).mode:
        yield keys.plan(key)
    for place in range(links.join.endings.size if links.join else 0):
        yield from (keys.dependency(key, place), keys.ask(key, place))
    for number in range(links.dependents):
        if stored := items.get(keys.dependent(key, number)):
            dependent = decode_dependent(stored)
            yield keys.dependent(key, number)
            yield keys.registration(key, dependent.key, dependent.place)
