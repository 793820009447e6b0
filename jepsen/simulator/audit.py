"""Recomputes a partition's indexes and counts from its records, and compares with those stored."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from msgspec import msgpack, structs

from jepsen.simulator.audit_counters import audit_counters
from jepsen.simulator.audit_finding import audit_finding
from jepsen.simulator.audit_journals import audit_journals, rows_of_journals
from jepsen.simulator.audit_limits import audit_limits
from jepsen.simulator.audit_links import audit_links
from jepsen.simulator.audit_order import audit_order
from raftsched.core.limits.keyed.records import NO_KEY
from raftsched.core.machine.segments import Head, Segment
from raftsched.core.schedules.records import ScheduleRecord, decode_schedule
from raftsched.core.tasks.counters import Holdings, no_counts
from raftsched.core.tasks.records import FINISHED, PARKED, PENDING, State, TaskRecord, decode_record
from raftsched.core.tasks.spec import decode_spec
from raftsched.core.workflows.records import decode_workflow
from raftsched.limits import TASK_OVERHEAD_BYTES
from raftsched.storage import keys

_BY_TIME = keys.TIMERS, keys.TICKS, keys.DEADLINES, keys.HISTORY
_OF_MESSAGES = keys.PENDING_WORK, keys.OUTBOX
_OF_DUE_TASKS = keys.OPENINGS, keys.READY, keys.KEY_LANES, keys.BEHIND
_INDEXES = *_BY_TIME, *_OF_MESSAGES, *_OF_DUE_TASKS, keys.SESSIONS
_LISTS, _COUNTS, _SWEPT, _SCHEDULES = (b"l", b"x"), b"c", (b"q", b"k"), b"s"
_HOLDINGS = b"w", b"z"


def audit(items: Mapping[bytes, bytes]) -> Iterator[str]:
    """Yield a message for each way in which a partition's stored state contradicts itself."""

    def under(prefixes: bytes | tuple[bytes, ...]) -> dict[bytes, bytes]:
        return {key: value for key, value in items.items() if key.startswith(prefixes)}

    segments = {k: msgpack.decode(v, type=Segment) for k, v in under(_INDEXES).items()}
    heads = {k[1:]: msgpack.decode(v, type=Head) for k, v in under(keys.HEADS).items()}
    yield from _audit_heads(segments, heads)

    places: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for key, segment in segments.items():
        for member in () if key.startswith(_OF_MESSAGES) else segment.members:
            places[member].append(key)
    listed: set[bytes] = set()
    # The unfinished runs of each schedule, by the schedule's incarnation.
    runs: defaultdict[int, dict[bytes, State]] = defaultdict(dict)
    counts: defaultdict[bytes, list[int]] = defaultdict(no_counts)
    records = {key: decode_record(stored) for key, stored in under(keys.TASKS).items()}
    pending_work = [
        c
        for key, each in segments.items()
        if key.startswith(keys.PENDING_WORK)
        for c in each.members
    ]
    yield from audit_counters(items, segments)
    yield from audit_finding(items, records)
    yield from audit_order(items, records, segments)
    apart = {
        keys.payload(k, r.generation): r.apart_bytes for k, r in records.items() if r.apart_bytes
    }
    if wrong_sizes := [key for key, size in apart.items() if len(items.get(key, b"")) != size]:
        yield f"these payloads are missing or have another size: {wrong_sizes}"
    journals = rows_of_journals(items, records)
    yield from audit_journals(items, journals, records, pending_work)
    # Any other row beside a task must belong to its links.
    owned = set(apart).union(*journals.values())
    yield from audit_links(
        {k: v for k, v in items.items() if k not in owned}, records, pending_work
    )
    for key, record in records.items():
        spec = decode_spec(record.spec)
        if record.incarnation and (record.state not in FINISHED or record.is_winding_down):
            runs[record.incarnation][key] = (
                State.RUNNING if record.is_suspended else record.state_at(0)
            )
        counts[keys.counts(spec.tenant, spec.queue)][record.state] += 1
        indexes = [keys.label_index(spec.tenant, *label) for label in spec.labels]
        if record.state in PARKED and not (
            record.links and record.links.deletion and not record.links.depth
        ):
            indexes.append(keys.state_index(spec.tenant, record.state))
        listed.update(keys.listed(index, key) for index in indexes)
        if not _is_filed_well(key, record, found := places.pop(key, [])):
            yield f"{record.state.name} task {keys.id_of(key)} is in the segments {found}"
    for key in under(_SWEPT):
        if [place[:1] for place in places.pop(key, [])] != [keys.HISTORY]:
            yield f"the remembered request or skip {key!r} is not in the history just once"
    for key, stored in under(_SCHEDULES).items():
        yield from _audit_schedule(key, decode_schedule(stored), places.pop(key, []), runs)
    yield from audit_limits(items, heads, places)
    if places:
        yield f"segments list what is not stored: {sorted(places)}"
    if wrong := listed.symmetric_difference(under(_LISTS)):
        yield f"the label and state indexes are wrong about {sorted(wrong)}"
    if (stored_counts := {k: msgpack.decode(v) for k, v in under(_COUNTS).items()}) != counts:
        yield f"the counts are {stored_counts}, and the records add up to {dict(counts)}"
    yield from _audit_holdings(
        under(keys.TASKS), under(_SCHEDULES), under(keys.WORKFLOWS), under(_HOLDINGS)
    )


def _audit_holdings(
    tasks: dict[bytes, bytes],
    schedules: dict[bytes, bytes],
    workflows: dict[bytes, bytes],
    stored: dict[bytes, bytes],
) -> Iterator[str]:
    lanes: Counter[bytes] = Counter()
    tenants: defaultdict[str, Holdings] = defaultdict(Holdings)
    for record in map(decode_record, tasks.values()):
        spec = decode_spec(record.spec)
        held = tenants[spec.tenant]
        held.stored_bytes += record.payload_bytes + len(record.result) + TASK_OVERHEAD_BYTES
        held.stored_bytes += sum(attempt.log_bytes for attempt in record.attempts)
        held.stored_bytes += record.durable.stored_bytes if record.durable else 0
        if record.state not in FINISHED:
            held.pending += 1
            lanes[spec.counts_key] += 1
    for key in schedules:
        tenants[keys.tenant_of(key)].schedules += 1
    for key, workflow in workflows.items():
        tenants[keys.tenant_of(key)].stored_bytes += decode_workflow(workflow).size
    expected = {keys.holdings(name): list(structs.astuple(held)) for name, held in tenants.items()}
    expected |= {lane: [count] for lane, count in lanes.items()}
    if (found := {key: msgpack.decode(value) for key, value in stored.items()}) != expected:
        yield f"the holdings are {found}, and the records add up to {expected}"


def _audit_heads(segments: dict[bytes, Segment], heads: dict[bytes, Head]) -> Iterator[str]:
    sizes: Counter[bytes] = Counter()
    for key, segment in segments.items():
        sizes[index := keys.index_of(key)] += len(segment.members)
        if not segment.members or key < heads.get(index, Head()).floor:
            yield f"segment {key!r} is empty, or hidden below its index's floor"
    if (claimed := {index: head.count for index, head in heads.items()}) != dict(sizes):
        yield f"the heads count {claimed}, and the segments hold {dict(sizes)}"


def _audit_schedule(
    key: bytes, schedule: ScheduleRecord, found: list[bytes], runs: Mapping[int, dict[bytes, State]]
) -> Iterator[str]:
    name, own = keys.id_of(key), runs.get(schedule.incarnation, {})
    is_ticking = schedule.cursor.tick_us and not schedule.paused_because
    if found != ([schedule.segment] if is_ticking or schedule.is_ready_to_backfill else []):
        yield f"schedule {name} is in the segments {found}"
    waiting = {run for run, state in own.items() if state is State.WAITING}
    started = {keys.run(key, run) for run in schedule.started}
    if (
        waiting != {keys.run(key, run) for run in schedule.waiting}
        or not started <= own.keys() - waiting
        or len(own) != len(waiting) + len(started) + schedule.more_started
    ):
        yield f"schedule {name} is wrong about its unfinished runs, which are {own}"
    if waiting and len(waiting) == len(own):
        yield f"the runs of schedule {name} wait for nothing"


def _is_filed_well(task_key: bytes, record: TaskRecord, found: list[bytes]) -> bool:
    deadlines = [key for key in found if key.startswith(keys.DEADLINES)]
    homes = [key for key in found if key not in deadlines]
    if record.stopping is not None:
        if record.stopping.segment not in homes or record.state is State.RUNNING:
            return False
        homes.remove(record.stopping.segment)
    is_unstarted = record.state in (State.WAITING, State.PAUSED) and not record.has_children
    may_expire = (is_unstarted or record.state in PENDING) and not record.deadline_waived
    if deadlines != ([record.deadline_segment] if may_expire and record.expires_us else []):
        return False
    is_kept_by_links = record.links is not None and (record.links.depth or record.links.deletion)
    if record.state in PARKED or (record.state in FINISHED and is_kept_by_links):
        return not homes
    if record.state in PENDING and record.stopping is not None:
        return not homes
    if record.state in PENDING:
        shared = (spec := decode_spec(record.spec)).lane_after(record.lost_leases)
        own = keys.key_lane(shared, keys.root_of(task_key) if spec.keyed else NO_KEY)
        indexes = keys.TIMERS, shared, own, keys.behind(spec.tenant, spec.queue)
        return homes in ([keys.moved(record.segment, each)] for each in indexes)
    index = keys.SESSIONS if record.state is State.RUNNING else keys.HISTORY
    return homes == [record.segment] and record.segment.startswith(index)
