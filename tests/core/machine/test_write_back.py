import asyncio

import pytest
from msgspec import msgpack

from raftsched.core.machine.write_back import MAX_HELD_BYTES, WriteBack
from raftsched.core.tasks.records import State, TaskRecord, encode_record
from raftsched.storage import keys
from raftsched.storage.memory import MemoryDisk


@pytest.fixture
def beneath():
    return MemoryDisk().open_state(1, create=True)


@pytest.fixture
def store(beneath):
    return WriteBack(beneath)


def record(payload):
    return TaskRecord(b"spec", payload, "me", 0, 1, 1, 1, 1)


def key(number):
    return keys.task("default", f"{number:04}")


def test_a_scan_sees_held_changes_over_stored_ones(store, beneath):
    beneath.write({b"R1": b"old", b"R2": b"old", b"R4": b"old"})
    store.write({b"R1": None, b"R2": b"new", b"R3": b"new", b"S1": b"elsewhere"})
    assert list(store.scan(b"R", b"S")) == [(b"R2", b"new"), (b"R3", b"new"), (b"R4", b"old")]
    assert beneath.get(b"R2") == b"old"


def test_each_scan_sees_the_keys_written_since_the_last(store):
    expected = {}
    for number in 5, 1, 9, 1, 3, 7:
        expected[b"R%d" % number] = value = b"%d" % len(expected)
        store.write({b"R%d" % number: value, b"A%d" % number: b""})
        assert list(store.scan(b"R", b"S")) == sorted(expected.items())
        assert list(store.scan_back(b"R", b"S")) == sorted(expected.items(), reverse=True)
        if number == 9:
            store.drain()


def test_a_decoded_row_is_bytes_to_every_other_reader(store, beneath):
    counts = [1, 300]
    store.write({b"c1": counts})
    assert store.decoded(b"c1", msgpack.decode) is counts
    encoded = msgpack.encode(counts)
    assert (store.get(b"c1"), store.get_many([b"c1", b"c2"])) == (encoded, [encoded, None])
    assert list(store.scan(b"c", b"d")) == list(store.freeze()) == [(b"c1", encoded)]
    assert beneath.get(b"c1") == encoded


def test_a_decoded_row_follows_every_kind_of_write(store):
    assert store.decoded(b"c1", msgpack.decode) is None
    for written, expected in ([1], [1]), (msgpack.encode([2]), [2]), (None, None), ([3], [3]):
        store.write({b"c1": written})
        for _ in range(2):
            assert store.decoded(b"c1", msgpack.decode) == expected
            store.drain()


def test_a_task_that_was_missing_on_a_look_ahead_is_found_once_it_is_written(store):
    assert store.look_ahead([key(1)]) == {key(1): None}
    store.write({}, {key(1): record(b"x")})
    for _ in range(2):
        assert store.records([key(1)]) == store.look_ahead([key(1)]) == {key(1): record(b"x")}
        store.drain()


def test_a_running_task_is_read_once_for_a_look_ahead_and_its_result(store, beneath):
    running = record(b"running")
    running.state = State.RUNNING
    beneath.write({key(1): encode_record(running)})
    assert store.look_ahead([key(1)])[key(1)] is store.records([key(1)])[key(1)]
    store.write({}, {key(1): None})
    store.drain()
    assert store.records([key(1)]) == {key(1): None}


def test_a_sync_covers_what_is_held(store, beneath):
    store.write({keys.POSITION: b"7"}, {key(1): record(b"x")})
    asyncio.run(store.sync())
    beneath.lose_unsynced()
    assert beneath.get(keys.POSITION) == b"7"
    assert WriteBack(beneath).records([key(1)]) == {key(1): record(b"x")}


def test_large_payloads_are_not_held_and_the_position_goes_with_them(store, beneath):
    store.write({keys.POSITION: b"7"}, {key(1): record(bytes(MAX_HELD_BYTES + 1))})
    assert beneath.get(keys.POSITION) == b"7"
    assert beneath.get(key(1)) is not None


@pytest.mark.parametrize(
    "wanted", [range(100, 200), range(0, 300, 3), range(250, 350), range(199, 99, -1)]
)
def test_records_are_found_whether_or_not_they_lie_side_by_side(store, wanted):
    stored = {key(number): record(b"%d" % number) for number in range(300)}
    store.write({}, stored)
    store.drain()
    assert store.records(map(key, wanted)) == {key(n): stored.get(key(n)) for n in wanted}


def test_a_running_task_is_not_read_back_for_its_result_and_is_never_stale(store, beneath):
    running, finished = record(b"running"), record(b"finished")
    running.state = State.RUNNING
    store.write({}, {key(1): running, key(2): running})
    store.drain()
    assert store.records([key(1)])[key(1)] is running
    store.write({}, {key(1): finished, key(2): None})
    for _ in range(2):
        assert store.records([key(1), key(2)]) == {key(1): finished, key(2): None}
        store.drain()
