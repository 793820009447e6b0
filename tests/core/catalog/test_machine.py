"""The catalog's state machine, by itself."""

import pytest
from msgspec import msgpack

from raftsched import limits
from raftsched.core.catalog import changes, machine
from raftsched.core.catalog.cluster_map import Member, found_cluster
from raftsched.core.catalog.machine import CatalogWrite
from raftsched.core.catalog.records import Edit, Reader, RecordKind
from raftsched.core.catalog.settings import QUEUES, Defaults, Limits, QueueSettings
from raftsched.core.catalog.settings_commands import SetQueue
from raftsched.core.machine.entry import encode_batch
from raftsched.storage.memory import MemoryDisk

PAUSED = QueueSettings(paused=True)
EMAIL = "acme", "email"


class Catalog:
    def __init__(self):
        self.now_us = 1000
        self.store = MemoryDisk().open_state(0, create=True)
        self.store.write(machine.founding_state(found_cluster("c", 7, [Member(1, "", "")], 1, 1)))
        self.reader = Reader(self.store, 0)

    def apply(self, *commands):
        entry = encode_batch(self.now_us, [msgpack.encode(command) for command in commands])
        applied = machine.apply(self.store, entry)
        self.store.write(applied.changes)
        return applied.answers


@pytest.fixture
def catalog():
    return Catalog()


def test_commands_in_one_entry_see_each_other_and_change_only_their_fields(catalog):
    limited = QueueSettings(Limits(max_running=3), weight=9)
    catalog.apply(SetQueue(EMAIL, PAUSED), SetQueue(EMAIL, limited, ["limits.max_running"]))
    assert catalog.reader.get(QUEUES, EMAIL) == QueueSettings(Limits(3), paused=True)
    assert catalog.reader.version == (7, 2)


def test_an_equal_record_makes_no_version_and_one_with_nothing_set_is_deleted(catalog):
    assert catalog.apply(SetQueue(EMAIL, PAUSED), SetQueue(EMAIL, PAUSED)) == [(PAUSED, 1)] * 2
    assert (catalog.reader.count(QUEUES), catalog.reader.count(QUEUES, "acme")) == (1, 1)
    assert catalog.apply(SetQueue(EMAIL, QueueSettings())) == [(QueueSettings(), 0)]
    assert (catalog.reader.count(QUEUES), list(catalog.reader.scan(QUEUES))) == (0, [])


def test_a_refused_command_leaves_nothing_and_spares_its_neighbours(catalog):
    crossed = QueueSettings(defaults=Defaults(retry_delay_us=2, max_retry_delay_us=1))
    _, refusal = catalog.apply(SetQueue(EMAIL, PAUSED), SetQueue(("acme", "sms"), crossed))
    assert "max_retry_delay" in refusal.message
    assert list(catalog.reader.scan(QUEUES)) == [(EMAIL, PAUSED)]
    assert (catalog.reader.count(QUEUES), catalog.reader.version) == (1, (7, 1))


def test_a_late_copy_of_a_write_does_not_undo_the_next_one(catalog):
    pause = CatalogWrite("1", "", SetQueue(EMAIL, PAUSED))
    first, _ = catalog.apply(pause, CatalogWrite("2", "", SetQueue(EMAIL, QueueSettings())))
    assert catalog.apply(pause) == [first]
    assert catalog.reader.get(QUEUES, EMAIL) is None
    catalog.now_us += limits.REQUEST_MEMORY_US + limits.SECOND_US
    catalog.apply(pause)
    assert catalog.reader.get(QUEUES, EMAIL) == PAUSED


def test_endless_writes_leave_a_bounded_state(catalog, monkeypatch):
    monkeypatch.setattr(changes, "JOURNAL_VERSIONS", 10)
    sizes = []
    for number in range(200):
        catalog.now_us += limits.MINUTE_US
        settings = QueueSettings(weight=2 + number)
        catalog.apply(CatalogWrite(str(number), "", SetQueue(EMAIL, settings)))
        sizes.append(len(catalog.store.items))
    assert max(sizes) == sizes[20]


def test_one_tenant_cannot_fill_every_nodes_memory(catalog, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TENANT_SETTINGS", 2)
    names = [("acme", "a"), ("acme", "b"), ("acme", "c"), ("other", "c")]
    catalog.apply(*(SetQueue(name, PAUSED) for name in names))
    assert [name for name, _ in catalog.reader.scan(QUEUES)] == [*names[:2], names[3]]


def test_a_scan_keeps_to_whole_parts_of_names_and_sees_the_edit(catalog):
    notes, edit = RecordKind("note", int, cached=False), Edit(catalog.store, 0, {})
    for number, name in enumerate([("a", "x"), ("a", "y"), ("a", "z"), ("ab", "x")]):
        edit.put(notes, name, number)
    edit.delete(notes, ("a", "y"))
    assert list(edit.scan(notes, ("a",))) == [(("a", "x"), 0), (("a", "z"), 2)]
    assert list(edit.scan(notes, after=("a", "z"))) == [(("ab", "x"), 3)]
    catalog.store.write(edit.changes)
    assert changes.ReadRecords().answer(catalog.reader).records == {}
