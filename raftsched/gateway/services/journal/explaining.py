"""Says in words what a suspended task waits for."""

from collections.abc import Callable

from raftsched.core.api import (
    AwaitedEntry,
    EntryKind,
    ReadAwaitedChildren,
    TaskSnapshot,
    decode_spec,
)
from raftsched.gateway.call import Call
from raftsched.node.node import Node

_MOST_WAITS_SHOWN = 5


async def describe_waits(
    node: Node, snapshot: TaskSnapshot, call: Call, format_time: Callable[[int], str]
) -> tuple[str, list[str]]:
    """Returns a sentence, and the ids of some of the children that the task waits for."""
    durable, tenant = snapshot.record.durable, decode_spec(snapshot.record.spec).tenant
    assert durable is not None
    waits = [wait for wait in durable.waits if wait.kind is not EntryKind.JOIN]
    parts = [_describe(wait, format_time) for wait in waits[:_MOST_WAITS_SHOWN]]
    if (more := len(waits) - _MOST_WAITS_SHOWN) > 0:
        parts.append(f"has {more} more such waits")
    child_ids: list[str] = []
    if len(waits) < len(durable.waits):
        partition = node.router.partition_of(tenant, snapshot.id)
        query = ReadAwaitedChildren(tenant, snapshot.id)
        count, child_ids = await node.router.ask(partition, query, call.deadline())
        rest = f" and {count - len(child_ids)} more" if count > len(child_ids) else ""
        parts.append(f"waits for {count} of its children: {', '.join(child_ids)}{rest}")
    subject = "it is compensating for its cancel, and" if durable.is_cancelling else "it"
    return f"{subject} {', and '.join(parts)}", child_ids


def _describe(wait: AwaitedEntry, format_time: Callable[[int], str]) -> str:
    until = f" until {format_time(wait.wake_us)}" if wait.wake_us else ""
    if wait.kind is EntryKind.RECEIVE:
        return f"waits for the signal {wait.name!r}{until}"
    if wait.kind is EntryKind.STEP:
        return f"waits{until} to try step {wait.name!r} again"
    return f"sleeps{until}"
