"""One log entry's changes to the timelines, the error groups' counts and the index of own ids."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

from msgspec import msgpack

from raftsched.core.finding import timelines
from raftsched.core.finding.error_groups import group_of
from raftsched.core.machine.write_back import Rows, WriteBack
from raftsched.core.tasks.records import FINISHED, State, TaskRecord
from raftsched.core.tasks.spec import Spec
from raftsched.ids import SHARED_ROOT
from raftsched.storage import keys

_Tasks = Sequence[tuple[bytes, TaskRecord]]
_Place = tuple[bytes, int]  # a timeline and a time
_FAILED = State.FAILED  # Looking up an enum's member costs as much as a call.
_SEPARATOR = SHARED_ROOT.encode()

_decode_count = msgpack.Decoder(tuple[int]).decode


class IndexEdits:
    """`lifecycle` tells this of each task that is made, finishes, is reopened or is deleted."""

    __slots__ = ("_added", "_edited", "_rows", "_store", "is_on")

    def __init__(self, store: WriteBack, rows: Rows) -> None:
        self._store, self._rows = store, rows
        # The stored marker decides, and not the entry's format: a leader that is late to hear of
        # format 2 may still write format 1 entries after the indexes have been begun.
        self.is_on = store.decoded(keys.INDEXING, len) is not None
        # Tasks that are known not to be listed yet, so that they can simply be appended.
        self._added: dict[_Place, list[bytes]] = {}
        # Whether each task is to be listed, whatever is stored. These come after `_added`.
        self._edited: defaultdict[_Place, dict[bytes, bool]] = defaultdict(dict)

    def made(self, spec: Spec, tasks: _Tasks) -> None:
        """Enter new tasks, all made at the same time."""
        if self.is_on:
            self._add((timelines.created(spec.tenant), tasks[0][1].created_us), tasks)
            if spec.keyed:
                self._set_own_ids(tasks, b"")

    def deleted(self, spec: Spec, key: bytes, record: TaskRecord) -> None:
        if self.is_on:
            self._edited[timelines.created(spec.tenant), record.created_us][key] = False
            if spec.keyed:
                self._set_own_ids([(key, record)], None)

    def finished(self, spec: Spec, tasks: _Tasks) -> None:
        """Enter tasks that have finished together. Dead letters must come one at a time."""
        if self.is_on:
            key, record = tasks[0]
            for timeline in _timelines_of_finished(spec, key, record):
                self._add((timeline, record.finished_us), tasks)

    def left_finished(self, spec: Spec, key: bytes, record: TaskRecord) -> None:
        if self.is_on:
            for timeline in _timelines_of_finished(spec, key, record):
                self._edited[timeline, record.finished_us][key] = False

    def ensure(self, spec: Spec, key: bytes, record: TaskRecord) -> None:
        """Enter a stored task wherever it is not listed already."""
        self._edited[timelines.created(spec.tenant), record.created_us][key] = True
        if spec.keyed:
            self._set_own_ids([(key, record)], b"")
        for timeline in _timelines_of_finished(spec, key, record):
            self._edited[timeline, record.finished_us][key] = True

    def write(self) -> None:
        for (timeline, time_us), task_keys in self._added.items():
            self._append(timeline, time_us, timelines.lines(time_us, task_keys))
            self._count(timeline, len(task_keys))
        if self._edited:
            self._write_edited()

    def _add(self, place: _Place, tasks: _Tasks) -> None:
        if self._edited and place in self._edited:
            self._edited[place].update((key, True) for key, _ in tasks)
        else:
            self._added.setdefault(place, []).extend([key for key, _ in tasks])

    def _set_own_ids(self, tasks: _Tasks, value: bytes | None) -> None:
        """Writes the keys of `keys.own_id_index`, without decoding each id to do so."""
        for key, record in tasks:
            if record.links is None or not record.links.depth:  # A shard has no id of its own.
                tenant, _, task_id = key[1:].partition(b"\0")
                own_id = task_id.partition(_SEPARATOR)[2]
                self._rows[b"%b%b\0%b\0%b" % (keys.OWN_IDS, tenant, own_id, task_id)] = value

    def _append(self, timeline: bytes, time_us: int, lines: bytes) -> int:
        """Returns the size of the row that it wrote."""
        row = self._read(key := timelines.shared_row(timeline, time_us))
        if len(row) + len(lines) > timelines.SHARED_ROW_BYTES:
            row = self._read(key := timelines.exact_row(timeline, time_us))
        self._rows[key] = row + lines
        return len(row) + len(lines)

    def _write_edited(self) -> None:
        # A sweep removes many tasks from the same rows, so each row is taken apart only once.
        listed: dict[bytes, dict[bytes, None]] = {}
        missing: dict[_Place, bytes] = {}
        shrunk: dict[bytes, None] = {}
        for place, edits in self._edited.items():
            lines = timelines.lines(place[1], list(edits)).splitlines()
            wanted, unseen, removed = list(compress(lines, edits.values())), set(lines), 0
            for row in timelines.shared_row(*place), timelines.exact_row(*place):
                if (held := listed.get(row)) is None:
                    held = listed[row] = dict.fromkeys(self._read(row).splitlines())
                seen = held.keys() & unseen
                if unwanted := seen.difference(wanted):
                    for line in unwanted:
                        del held[line]
                    removed, shrunk[row] = removed + len(unwanted), None
                if not (unseen := unseen - seen):
                    break
            if added := [line + b"\n" for line in wanted if line in unseen]:
                missing[place] = b"".join(added)
            self._count(place[0], len(added) - removed)
        for row in shrunk:
            self._rows[row] = kept = timelines.row_of(listed[row])
            self._store.expect_bytes(len(kept or b""))
        for place, text in missing.items():
            self._store.expect_bytes(self._append(*place, text))

    def _count(self, timeline: bytes, growth: int) -> None:
        if growth and (key := timelines.count_key(timeline)):
            stored = self._read(key)
            count = growth + (_decode_count(stored)[0] if stored else 0)
            self._rows[key] = msgpack.encode([count]) if count else None

    def _read(self, key: bytes) -> bytes:
        return (self._rows[key] if key in self._rows else self._store.get(key)) or b""


def _timelines_of_finished(spec: Spec, key: bytes, record: TaskRecord) -> list[bytes]:
    tenant, state = spec.tenant, record.state
    if state is not _FAILED:
        return [timelines.finished(tenant, state)] if state in FINISHED else []
    return [
        timelines.finished(tenant, state),
        timelines.of_group(tenant, group_of(spec.queue, spec.type, record.error)),
        *([timelines.of_key(tenant, keys.root_of(key))] if spec.keyed else []),
        *(timelines.of_label(tenant, *label) for label in spec.labels),
    ]
