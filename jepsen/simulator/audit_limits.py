"""The part of the audit that checks counts of running tasks, and the state of per-key limits."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from msgspec import msgpack

from raftsched.core.limits.keyed.records import NO_KEY, KeyedQueue, decode_queue, decode_state
from raftsched.core.machine.segments import Head
from raftsched.core.tasks.records import State, decode_record
from raftsched.core.tasks.spec import Lane, decode_spec
from raftsched.storage import keys


def audit_limits(
    items: Mapping[bytes, bytes], heads: Mapping[bytes, Head], places: dict[bytes, list[bytes]]
) -> Iterator[str]:
    """`places` maps each member to the segments that list it. This removes those it checks."""

    def under(prefix: bytes) -> dict[bytes, bytes]:
        return {key: value for key, value in items.items() if key.startswith(prefix)}

    running: Counter[bytes] = Counter()
    running_by_key: Counter[bytes] = Counter()
    for key, stored in under(keys.TASKS).items():
        spec = decode_spec((record := decode_record(stored)).spec)
        running[keys.running(spec.tenant, spec.queue, spec.type)] += record.state is State.RUNNING
        if record.counts_for_key:
            running_by_key[keys.key_state(spec.tenant, spec.queue, keys.root_of(key))] += 1
        if stopping := record.stopping:
            spec = decode_spec(stopping.spec)
            running[keys.running(spec.tenant, spec.queue, spec.type)] += 1
            if stopping.counts_for_key:
                running_by_key[keys.key_state(spec.tenant, spec.queue, keys.root_of(key))] += 1
    if (counted := {k: msgpack.decode(v)[0] for k, v in under(keys.RUNNING).items()}) != +running:
        yield f"the running counts are {counted}, and the records add up to {dict(+running)}"

    ready: Counter[bytes] = Counter()
    lanes: defaultdict[bytes, set[bytes]] = defaultdict(set)
    for index, head in heads.items():
        if index.startswith(keys.KEY_LANES):
            lane = Lane.of(index)
            ready[keys.keyed_queue(lane.tenant, lane.queue)] += head.count
            lanes[keys.key_state(lane.tenant, lane.queue, lane.key)].add(index)
    queues = {key: decode_queue(stored) for key, stored in under(keys.KEYED_QUEUES).items()}
    if (counted := {key: each.ready for key, each in queues.items() if each.ready}) != ready:
        yield f"the queues count {counted} tasks in keys' lanes, which hold {dict(ready)}"

    for row, stored in under(keys.KEY_STATES).items():
        state, (tenant, name, key_name) = decode_state(stored), row[1:].decode().split("\0")
        queue = queues.get(keys.keyed_queue(tenant, name), KeyedQueue())
        if (state.running, set(state.turns)) != (running_by_key.pop(row, 0), lanes.pop(row, set())):
            yield f"key {key_name} is wrong about its running tasks or its lanes"
        if places.pop(row, []) != ([] if state.turns or state.running else [state.segment]):
            yield f"key {key_name} would be swept while in use, or never"
        is_full = key_name != NO_KEY and 0 < queue.limits.max_running <= state.running
        for index, turn in state.turns.items():
            if places.pop(index, []) != ([turn] if turn else []):
                yield f"key {key_name} is wrong about where its turn is"
            if bool(turn) == is_full and not queue.unreviewed:
                yield f"key {key_name} runs {state.running}, and has the turn {turn!r}"
    if stateless := sorted([*running_by_key, *lanes]):
        yield f"keys have tasks and no state: {stateless}"
