"""One log entry's changes to the timelines, the error groups' counts and the index of own ids."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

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
        self._edited: dict[_Place, dict[bytes, bool]] = {}

    def made(self, spec: Spec, tasks: _Tasks) -> None:
        """Enter new tasks, all made at the same time."""
        if self.is_on:
            self._add((timelines.created(spec.tenant), tasks[0][1].created_us), tasks)
            if spec.keyed:
                self._set_own_ids(spec, tasks, b"")

    def deleted(self, spec: Spec, key: bytes, record: TaskRecord) -> None:
        if self.is_on:
            self._edit((timelines.created(spec.tenant), record.created_us), key, False)
            if spec.keyed:
                self._set_own_ids(spec, [(key, record)], None)

    def finished(self, spec: Spec, tasks: _Tasks) -> None:
        """Enter tasks that have finished together. Dead letters must come one at a time."""
        if self.is_on:
            key, record = tasks[0]
            for timeline in _timelines_of_finished(spec, key, record):
                self._add((timeline, record.finished_us), tasks)

    def left_finished(self, spec: Spec, key: bytes, record: TaskRecord) -> None:
        if self.is_on:
            for timeline in _timelines_of_finished(spec, key, record):
                self._edit((timeline, record.finished_us), key, False)

    def ensure(self, spec: Spec, key: bytes, record: TaskRecord) -> None:
        """Enter a stored task wherever it is not listed already."""
        self._edit((timelines.created(spec.tenant), record.created_us), key, True)
        if spec.keyed:
            self._set_own_ids(spec, [(key, record)], b"")
        for timeline in _timelines_of_finished(spec, key, record):
            self._edit((timeline, record.finished_us), key, True)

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

    def _edit(self, place: _Place, key: bytes, is_listed: bool) -> None:
        if (edits := self._edited.get(place)) is None:
            edits = self._edited[place] = {}
        edits[key] = is_listed

    def _set_own_ids(self, spec: Spec, tasks: _Tasks, value: bytes | None) -> None:
        """Writes the keys of `keys.own_id_index`, without decoding each id to do so."""
        rows, start = self._rows, len(keys.tasks_of(spec.tenant))
        prefix, separator = keys.of_tenant(keys.OWN_IDS, spec.tenant), SHARED_ROOT.encode()
        for key, record in tasks:
            if record.links is None or not record.links.depth:  # A shard has no id of its own.
                rows[b"%b%b\0%b" % (prefix, key.partition(separator)[2], key[start:])] = value

    def _append(self, timeline: bytes, time_us: int, lines: bytes) -> None:
        row = self._read(key := timelines.shared_row(timeline, time_us))
        if len(row) + len(lines) > timelines.SHARED_ROW_BYTES:
            row = self._read(key := timelines.exact_row(timeline, time_us))
        self._rows[key] = row + lines

    def _write_edited(self) -> None:
        # A sweep removes many tasks from the same rows, so each row is taken apart only once.
        listed: dict[bytes, dict[bytes, None]] = {}
        missing: defaultdict[_Place, list[bytes]] = defaultdict(list)
        shrunk: dict[bytes, None] = {}

        def row_with(line: bytes, rows: tuple[bytes, bytes]) -> bytes | None:
            for row in rows:
                if row not in listed:
                    listed[row] = dict.fromkeys(self._read(row).splitlines())
                if line in listed[row]:
                    return row
            return None

        for place, edits in self._edited.items():
            rows, growth = (timelines.shared_row(*place), timelines.exact_row(*place)), 0
            lines = timelines.lines(place[1], list(edits)).splitlines()
            for line, is_listed in zip(lines, edits.values(), strict=True):
                row = row_with(line, rows)
                if row is None and is_listed:
                    missing[place].append(line + b"\n")
                    growth += 1
                elif row is not None and not is_listed:
                    del listed[row][line]
                    shrunk[row] = None
                    growth -= 1
            self._count(place[0], growth)
        for row in shrunk:
            self._rows[row] = kept = timelines.row_of(listed[row])
            self._store.expect_bytes(len(kept or b""))
        for place, lines in missing.items():
            self._append(*place, b"".join(lines))

    def _count(self, timeline: bytes, growth: int) -> None:
        if growth and (key := timelines.count_key(timeline)):
            stored = self._read(key)
            count = growth + (_decode_count(stored)[0] if stored else 0)
            self._rows[key] = msgpack.encode([count]) if count else None

    def _read(self, key: bytes) -> bytes:
        return (self._rows[key] if key in self._rows else self._store.get(key)) or b""


def _timelines_of_finished(spec: Spec, key: bytes, record: TaskRecord) -> Iterator[bytes]:
    if record.state in FINISHED:
        yield timelines.finished(spec.tenant, record.state)
    if record.state is _FAILED:
        yield timelines.of_group(spec.tenant, group_of(spec.queue, spec.type, record.error))
        if spec.keyed:
            yield timelines.of_key(spec.tenant, keys.root_of(key))
        for label in spec.labels:
            yield timelines.of_label(spec.tenant, *label)
