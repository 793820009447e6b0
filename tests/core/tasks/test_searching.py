"""A search by several labels goes through all of their indexes."""

from itertools import permutations

import pytest

from raftsched.core.tasks import queries
from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.records import State
from tests.core.rig import START_US, TENANT

TASKS = 600
LABELS = {
    ("env", "prod"): lambda n: True,
    ("half", "even"): lambda n: n % 2 == 0,
    ("half2", "odd"): lambda n: n % 2 == 1,
    ("stripe", "on"): lambda n: n // 40 % 2 == 0,
    ("x", "y"): lambda n: n in (7, 320, 598),
}
PROD, EVEN, ODD, STRIPE, RARE = LABELS


@pytest.fixture
def filled(partition):
    for n in range(TASKS):
        labels = tuple(label for label, has in LABELS.items() if has(n))
        partition.submit(f"t{n:03}", labels=labels)
    return partition


def pages(partition, labels, limit=1000, **filters):
    found, after = [], ""
    while after is not None:
        search = queries.SearchTasks(TENANT, limit, after, labels=labels, **filters)
        page = queries.search(partition.store, search, START_US)
        found.append([int(seen.id[1:]) for seen in page.tasks])
        after = page.examined_through
    return found


def test_every_order_of_labels_finds_the_same_tasks(filled, monkeypatch):
    monkeypatch.setattr(queries, "MAX_EXAMINED", 25)
    for labels in [*permutations(LABELS, 2), *permutations([PROD, EVEN, STRIPE])]:
        expected = [n for n in range(TASKS) if all(LABELS[label](n) for label in labels)]
        assert [n for page in pages(filled, labels, 7) for n in page] == expected
        prefixed = [n for page in pages(filled, labels, id_prefix="t3") for n in page]
        assert prefixed == [n for n in expected if 300 <= n < 400]


def test_the_work_follows_the_rarest_label_or_state(filled, monkeypatch):
    monkeypatch.setattr(queries, "MAX_EXAMINED", 100)
    for labels in permutations([PROD, EVEN, RARE]):
        assert pages(filled, labels) == [[320, 598]]
    filled.change(Operation.PAUSE, "t555")
    assert pages(filled, (PROD,), state=State.PAUSED) == [[555]]


def test_a_page_ends_even_if_the_indexes_never_agree(filled, monkeypatch):
    monkeypatch.setattr(queries, "MAX_EXAMINED", 100)
    found = pages(filled, (EVEN, ODD))
    assert len(found) >= TASKS // 100 and not any(found)
