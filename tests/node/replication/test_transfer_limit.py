import asyncio
from types import SimpleNamespace

import pytest

from raftsched.limits import MIB
from raftsched.node.replication.transfer_limit import TransferLimit


@pytest.fixture
def waits(monkeypatch):
    """Stops the loop's clock, and collects the waits in place of sleeping."""
    asked = []

    async def note(delay_s):
        asked.append(delay_s)

    clock = SimpleNamespace(time=lambda: 100.0)
    stopped = SimpleNamespace(
        Semaphore=asyncio.Semaphore, get_running_loop=lambda: clock, sleep=note
    )
    monkeypatch.setattr("raftsched.node.replication.transfer_limit.asyncio", stopped)
    return asked


def limit_of(policy):
    return TransferLimit(SimpleNamespace(map=SimpleNamespace(policy=policy)))


def test_transfers_at_the_same_time_share_the_rate(waits):
    limit = limit_of(SimpleNamespace(move_bytes_per_s=MIB))
    for _ in range(3):
        asyncio.run(limit.spend(MIB))
    assert waits == pytest.approx([0.9, 1.9, 2.9])


def test_a_lower_rate_does_not_apply_to_bytes_already_sent(waits):
    limit = limit_of(policy := SimpleNamespace(move_bytes_per_s=1000 * MIB))
    asyncio.run(limit.spend(100 * MIB))
    policy.move_bytes_per_s = MIB
    asyncio.run(limit.spend(MIB))
    assert waits == pytest.approx([1.0])
