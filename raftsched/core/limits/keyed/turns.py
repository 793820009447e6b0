"""Chooses the tasks that a grant takes from a line of keys, and counts them against their keys."""

from collections import deque
from collections.abc import Iterator

from raftsched.core.catalog.settings import Limits
from raftsched.core.limits.keyed.records import NO_KEY, read_queue, read_state
from raftsched.core.limits.token_bucket import TokenBucket
from raftsched.core.machine.segments import read_head
from raftsched.core.machine.transaction import Transaction
from raftsched.core.tasks.commands import KeyRound
from raftsched.core.tasks.records import TaskRecord
from raftsched.core.tasks.spec import Lane, Spec
from raftsched.limits import DELIVERY_OVERHEAD_BYTES
from raftsched.storage import keys
from raftsched.storage.interface import Store


def startable(store: Store, turns: list[bytes], now_us: int) -> list[int]:
    """For each of these turns of one line, the most tasks that its key could start now."""
    first = Lane.of(turns[0])
    limits, counts = read_queue(store, first.tenant, first.queue).limits, []
    for index in turns:
        lane = Lane.of(index)
        state = read_state(store, lane.tenant, lane.queue, lane.key)
        room = state.room(Limits() if lane.key == NO_KEY else limits, now_us)
        counts.append(min(read_head(store, index).count, room))
    return counts


def take_turns(txn: Transaction, asked: KeyRound) -> list[bytes]:
    """One task of each key in the line, then a second of each, and so on."""
    taken: list[bytes] = []
    room = asked.max_bytes
    again: deque[Iterator[tuple[bytes, int]]] = deque()
    first_turns = _first_turns(txn, asked)
    while len(taken) < asked.count and room > 0:
        tasks = next(first_turns, None) or (again.popleft() if again else None)
        if tasks is None:
            break
        if task := next(tasks, None):
            taken.append(task[0])
            room -= task[1] + DELIVERY_OVERHEAD_BYTES
            again.append(tasks)
    return taken


def count_started(txn: Transaction, tasks: list[tuple[bytes, TaskRecord]], spec: Spec) -> None:
    """Count started tasks against their keys. `end_hooks.left_state` releases them again."""
    rate = txn.keyed.queue(spec.tenant, spec.queue).limits.rate
    for key, record in tasks if spec.keyed else ():
        state = txn.keyed.state(spec.tenant, spec.queue, keys.root_of(key))
        state.running += 1
        record.counts_for_key = True
        if rate is not None:
            state.bucket = state.bucket or TokenBucket(0.0, txn.now_us)
            state.bucket.missing += 1


def _first_turns(txn: Transaction, asked: KeyRound) -> Iterator[Iterator[tuple[bytes, int]]]:
    for segment in asked.turns:
        turns = txn.segments.members(segment)
        while turns:
            lane = Lane.of(index := turns.pop(0))
            name = lane.tenant, lane.queue, lane.key
            state = txn.keyed.state(*name)
            state.turns[index] = b""
            room = state.room(txn.keyed.limits(*name), max(txn.now_us, asked.through_ms * 1000))
            yield _tasks_of(txn, index, asked.through_ms, room)


def _tasks_of(
    txn: Transaction, index: bytes, through_ms: int, room: int
) -> Iterator[tuple[bytes, int]]:
    """Takes a key's due tasks out of its lane one by one. Each comes with a bound on its size."""
    for key, segment in txn.segments.stored(index) if room > 0 else ():
        if keys.time_ms_of(key) > through_ms:
            return
        while segment.members:
            yield segment.members.pop(0), segment.member_bytes
            if not (room := room - 1):
                return
