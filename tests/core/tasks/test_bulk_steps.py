"""What a step of a change by filter stores, so that it can answer a repeat."""

import pytest
from msgspec import msgpack

from raftsched.core.machine.entry import encode_batch
from raftsched.core.tasks.bulk import BulkStep, ChangeMatching
from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.queries import SearchTasks
from raftsched.storage import keys
from tests.core.rig import START_US, TENANT, apply_entry


@pytest.mark.parametrize(("format_version", "more"), [(1, []), (2, [[], [], START_US])])
def test_format_1_gets_the_fields_that_its_release_stores(partition, format_version, more):
    partition.submit("t")
    plan = BulkStep(1, 0, None, ["t"])
    command = ChangeMatching("job", Operation.CANCEL, SearchTasks(TENANT, 10), plan=plan)
    apply_entry(partition.store, encode_batch(START_US, [msgpack.encode(command)], format_version))
    stored = partition.store.get(keys.request(keys.task(TENANT, ""), b"bulk job"))
    assert msgpack.decode(stored) == [1, 0, None, [], *more]
