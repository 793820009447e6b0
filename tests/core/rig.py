"""A partition's state machine on a store, with the leader's part played by hand."""

from collections import Counter, defaultdict

from msgspec import msgpack

from jepsen.simulator.audit_finding import audit_finding
from raftsched.core.finding.building import IndexProgress
from raftsched.core.machine import partition
from raftsched.core.machine.entry import encode_batch
from raftsched.core.machine.segments import first_segments, read_heads, read_segments
from raftsched.core.machine.transaction import Transaction
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.tasks import lifecycle, queries
from raftsched.core.tasks.commands import (
    ChangeTasks,
    Complete,
    Expire,
    Fire,
    Grant,
    GrantOrder,
    Reclaim,
    Report,
    Submission,
    Submit,
    Sweep,
)
from raftsched.core.tasks.records import PARKED, PENDING, Outcome, State, decode_record
from raftsched.core.tasks.spec import Spec, decode_spec
from raftsched.limits import SECOND_US
from raftsched.storage import keys
from raftsched.storage.memory import MemoryDisk

TENANT = "default"
START_US = 1_800_000_000 * SECOND_US
SESSION = keys.session(TENANT, "session")


def found(raw_store):
    raw_store.write(partition.founding_state(START_US))
    return raw_store


def apply_entry(store, entry):
    applied = partition.apply(store, entry)
    store.write(applied.changes, applied.tasks)
    return applied.answers


def entry_of(now_us, commands):
    return encode_batch(now_us, [msgpack.encode(command) for command in commands])


def submission(request_id, id, payload=b"", due_us=0, expires_us=0, replace=False, **options):
    spec = Spec(TENANT, "job", **options).encode()
    task = Submission(id, 0, payload, due_us, expires_us, replace)
    return Submit(TENANT, "test", request_id, [spec], [task])


def plan_grant(store, now_ms, count, session=SESSION):
    picks = []
    for lane, _ in list(read_heads(store, keys.READY)):
        for key, segment in read_segments(store, lane, now_ms):
            if taken := min(count, len(segment.members)):
                picks.append((key, taken))
                count -= taken
    return Grant([GrantOrder(session, "worker", 10 * SECOND_US, picks)])


class Partition:
    """Checks the indexes after every entry."""

    def __init__(self):
        self.store = WriteBack(found(MemoryDisk().open_state(1, create=True)))
        self.now_us = START_US
        self._requests = 0
        self.store.write({keys.INDEXING: msgpack.encode(IndexProgress(b""))})

    def apply(self, *commands):
        answers = apply_entry(self.store, entry_of(self.now_us, commands))
        check_indexes(self.store)
        return answers

    def submit(self, id="t", request_id="", **fields):
        return self.apply(submission(request_id or self._new_request(), id, **fields))[0][0]

    def plant(self, state, id="t"):
        """A task in a state that only a schedule brings about."""
        self.submit(id)
        txn = Transaction(self.store, self.now_us)
        [(key, record)] = txn.listed_tasks([keys.task(TENANT, id)])
        lifecycle.take_out(txn, key, record, spec := decode_spec(record.spec))
        if state is State.WAITING:
            lifecycle.wait(txn, key, record, spec)
        else:
            lifecycle.finish(txn, key, record, spec, state)
        self.store.write(txn.changes(), txn.changed)

    def change(self, operation, id="t", request_id="", **fields):
        change = ChangeTasks(TENANT, request_id or self._new_request(), operation, [id], **fields)
        return self.apply(change)[0][0]

    def lease(self, count=1):
        """The new leases' tokens."""
        [[leased]] = self.apply(plan_grant(self.store, self.now_us // 1000, count))
        return [record.attempts[-1].token for _, record in leased]

    def report(self, token, outcome, id="t", **fields):
        """Whether the report was accepted."""
        return self.apply(Complete(TENANT, [Report(id, token, outcome, **fields)])) == [[]]

    def run(self, outcome, **fields):
        [token] = self.lease()
        assert self.report(token, outcome, **fields)

    def lose_leases(self):
        self.apply(Reclaim(first_segments(self.store, SESSION, None, 1000), Outcome.LEASE_LOST))

    def advance(self, duration_us):
        self.now_us += duration_us
        for duty, index in (Fire, keys.TIMERS), (Expire, keys.DEADLINES), (Sweep, keys.HISTORY):
            while due := first_segments(self.store, index, self.now_us // 1000, 500):
                self.apply(duty(due))

    def seen(self, id="t"):
        return queries.answer(self.store, queries.GetSnapshots(TENANT, [id]), self.now_us)[0]

    def state(self, id="t"):
        return (seen := self.seen(id)) and seen.state

    def record(self, id="t"):
        return self.seen(id).record

    def _new_request(self):
        self._requests += 1
        return f"request{self._requests}"


def check_indexes(store):
    """Every task is where its state says and nowhere else, with exact counts and sound floors."""
    rows = defaultdict(dict)
    for key, value in store.freeze():
        rows[key[:1]][key] = value
    heads = dict(read_heads(store, b""))
    places, sizes = defaultdict(list), Counter()
    for kind in keys.TIMERS, keys.READY, keys.SESSIONS, keys.DEADLINES, keys.HISTORY:
        for key, value in rows[kind].items():
            members, index = msgpack.decode(value)[0], keys.index_of(key)
            assert members and heads[index].floor <= key
            sizes[index] += len(members)
            for member in members:
                places[member].append(key)
    assert sizes == {index: head.count for index, head in heads.items()}

    records = {key: decode_record(value) for key, value in rows[keys.TASKS].items()}
    assert list(audit_finding(dict(store.freeze()), records)) == []

    parked, labelled, counts, apart = set(), set(), Counter(), {}
    for key, record in records.items():
        spec, listed = decode_spec(record.spec), places.pop(key, [])
        counts[keys.counts(spec.tenant, spec.queue), record.state] += 1
        labelled |= {keys.listed(keys.label_index(spec.tenant, *each), key) for each in spec.labels}
        if record.apart_bytes:
            apart[keys.payload(key, record.generation)] = record.apart_bytes
        is_waiting = record.state in PENDING or record.state is State.PAUSED
        if is_waiting and record.expires_us and not record.deadline_waived:
            listed.remove(record.deadline_segment)
        if record.stopping:
            listed.remove(record.stopping.segment)
        if record.state in PARKED:
            parked.add(keys.listed(keys.state_index(spec.tenant, record.state), key))
            assert listed == []
        elif record.state in PENDING and record.stopping:
            assert listed == []
        elif record.state in PENDING:
            fired = keys.moved(record.segment, spec.lane_after(record.lost_leases))
            assert listed in ([record.segment], [fired])
            assert 0 <= keys.time_ms_of(listed[0]) * 1000 - record.due_us < 1000
        else:
            index = keys.SESSIONS if record.state is State.RUNNING else keys.HISTORY
            assert listed == [record.segment] and record.segment.startswith(index)
    assert apart == {key: len(value) for key, value in rows[b"i"].items() if key[-10:-8] == b"\0b"}
    assert (parked, labelled) == (set(rows[b"x"]), set(rows[b"l"]))
    assert {key: len(listed) for key, listed in places.items()} == dict.fromkeys(rows[b"q"], 1)
    assert counts == {
        (key, state): count
        for key, value in rows[b"c"].items()
        for state, count in enumerate(msgpack.decode(value))
        if count
    }
