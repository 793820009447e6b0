"""Dividing the stored samples, which have every kind of key."""

import random

import pytest

from jepsen.simulator.audit import audit
from raftsched.core.catalog.cluster_map import Split
from raftsched.core.machine.write_back import WriteBack
from raftsched.core.splits import division
from raftsched.storage import keys
from raftsched.storage.interface import KNOWN_FORMATS
from raftsched.storage.memory import MemoryDisk
from tests.compatibility.test_stored_data import stored_in, unpacked


@pytest.fixture(scope="module", params=KNOWN_FORMATS)
def states(request, tmp_path_factory):
    backup = unpacked(request.param, tmp_path_factory.mktemp("sample")) / "backup"
    return [stored_in(backup, group) for group in (1, 2)]


def divided(state, middle, between_steps=lambda _: None):
    disk = MemoryDisk()
    whole, halves = WriteBack(disk.put_state(0, dict(state))), [disk.put_state(1, {}) for _ in "ab"]
    dividing = division.Division(whole, Split(1, 2, 0, middle, 4096), *halves)
    while between_steps(whole) or not dividing.is_complete:
        dividing.step()
    dividing.finish(b"position")
    return [half.items for half in halves]


def under(items, prefixes):
    return {key: value for key, value in items.items() if key[:1] in prefixes}


@pytest.mark.parametrize("middle", range(300, 4096, 500))
def test_both_halves_are_sound_and_have_each_row_once(states, middle):
    for state in states:
        parent, child = divided(state, middle)
        assert [*audit(parent), *audit(child)] == []
        once = b"tskfviajlxoyM"
        assert under(parent, once) | under(child, once) == under(state, once)
        assert not under(parent, once).keys() & child.keys()
        assert parent[keys.COUNTERS] == child[keys.COUNTERS] == state[keys.COUNTERS]


@pytest.mark.parametrize("seed", range(3))
def test_the_halves_depend_only_on_the_last_state(states, seed, monkeypatch):
    first, last = states
    expected = divided(last, 3000)
    writes = [(key, last.get(key)) for key in sorted({*first, *last})]
    random.Random(seed).shuffle(writes)
    monkeypatch.setattr(division, "STEP_ROWS", 20)

    def write_some(whole):
        whole.write(dict(writes.pop() for _ in range(min(len(writes), 40))))
        return bool(writes)

    assert divided(first, 3000, write_some) == expected
