"""What the cluster does with a submission that names an outbox's row."""

import pytest

from raftsched.errors import FailedPrecondition, InvalidArgument, NotFound
from raftsched.testing import virtual_cluster
from tests.gateway.rig import DAY_S, on_cluster


@on_cluster()
async def test_a_row_is_remembered_through_a_failover_and_then_forgotten(rig):
    async def send():
        await rig.submit("a", replace=True, outbox_row={"id": "row"})
        return (await rig.get("a")).generation

    assert await send() == 1
    for machine in rig.machines:
        machine.kill()
        machine.start()
        await rig.until(rig.is_available, 30)
    await rig.skip(29 * DAY_S)
    assert await send() == 1
    await rig.skip(2 * DAY_S)

    async def is_applied_again():
        return await send() == 2

    await rig.until(is_applied_again, 120)


@on_cluster()
async def test_a_row_is_refused_until_the_one_before_it_is_stored(rig):
    second = {"key": "k", "outbox_row": {"id": "two", "after": "one"}}
    with pytest.raises(FailedPrecondition, match="the row before it"):
        await rig.submit("b", **second)
    with pytest.raises(NotFound):
        await rig.get("k~~b")
    await rig.submit("a", key="k", outbox_row={"id": "one"})
    await rig.submit("b", **second)
    assert await rig.state("k~~b") == "QUEUED"
    with pytest.raises(InvalidArgument, match=r"outbox_row\.id"):
        await rig.submit("c", outbox_row={"after": "one"})


@pytest.fixture
def format_1(monkeypatch):
    monkeypatch.setattr(virtual_cluster, "KNOWN_FORMATS", range(1, 2))


@pytest.mark.usefixtures("format_1")
@on_cluster(nodes=1)
async def test_a_row_waits_for_format_2(rig):
    with pytest.raises(FailedPrecondition, match="needs format 2"):
        await rig.submit("a", outbox_row={"id": "row"})
