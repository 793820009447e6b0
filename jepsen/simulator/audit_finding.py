"""Recomputes the indexes by time, by error and by own id, and compares them with those stored."""

from collections import Counter
from collections.abc import Iterator, Mapping

from msgspec import msgpack

from raftsched.core.finding import timelines
from raftsched.core.finding.building import IndexProgress
from raftsched.core.finding.error_groups import group_of
from raftsched.core.tasks.records import FINISHED, State, TaskRecord
from raftsched.core.tasks.spec import decode_spec
from raftsched.limits import SECOND_US
from raftsched.storage import keys

_Entry = tuple[bytes, int, str]  # an index, a time or zero, and a task's id
_ROWS = timelines.shared_row, timelines.exact_row
_ROW_SUFFIX = len(timelines.shared_row(b"", 0))


def audit_finding(
    items: Mapping[bytes, bytes], records: Mapping[bytes, TaskRecord]
) -> Iterator[str]:
    stored: Counter[_Entry] = Counter()
    sizes: Counter[bytes] = Counter()
    for key, value in items.items():
        if key.startswith(keys.OWN_IDS):
            index, _, task_id = key.rpartition(b"\0")
            stored[index + b"\0", 0, task_id.decode()] += 1
        elif key.startswith(keys.TIMELINES):
            timeline, second = key[:-_ROW_SUFFIX], int.from_bytes(key[-_ROW_SUFFIX:][:5])
            if not value.endswith(b"\n"):
                yield f"the timeline's row {key!r} is empty or cut short"
            for line in value.splitlines():
                time_us = second * SECOND_US + int(line[:6])
                stored[timeline, time_us, line[6:].decode()] += 1
                if key not in (f(timeline, time_us) for f in _ROWS):
                    yield f"{line!r} is in the row {key!r}, where nothing looks for it"
                if count_key := timelines.count_key(timeline):
                    sizes[count_key] += 1
    counts = {k: msgpack.decode(v)[0] for k, v in items.items() if k.startswith(keys.ERROR_GROUPS)}
    if counts != sizes:
        yield f"the error groups count {counts}, and their timelines hold {dict(sizes)}"

    allowed: Counter[_Entry] = Counter()
    required: Counter[_Entry] = Counter()
    if keys.INDEXING in items:
        next_key = msgpack.decode(items[keys.INDEXING], type=IndexProgress).next_key
        for key, record in records.items():
            allowed.update(entries := list(_entries_of(key, record)))
            if not next_key or key < next_key:
                required.update(entries)
    if missing := required - stored:
        yield f"the indexes for finding tasks lack {sorted(missing)}"
    if extra := stored - allowed:
        yield f"the indexes for finding tasks should not have {sorted(extra)}"


def _entries_of(key: bytes, record: TaskRecord) -> Iterator[_Entry]:
    spec, task_id = decode_spec(record.spec), keys.id_of(key)
    tenant, root = spec.tenant, keys.root_of(key)
    yield timelines.created(tenant), record.created_us, task_id
    if spec.keyed and not (record.links and record.links.depth):
        yield keys.own_id_index(tenant, task_id[len(root) + 2 :]), 0, task_id
    by_finish = [timelines.finished(tenant, record.state)] if record.state in FINISHED else []
    if record.state is State.FAILED:
        by_finish.append(timelines.of_group(tenant, group_of(spec.queue, spec.type, record.error)))
        by_finish += [timelines.of_label(tenant, *label) for label in spec.labels]
        by_finish += [timelines.of_key(tenant, root)] if spec.keyed else []
    for timeline in by_finish:
        yield timeline, record.finished_us, task_id
