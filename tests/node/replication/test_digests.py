import asyncio
from collections import Counter
from types import SimpleNamespace

from raftsched.concurrency import Tasks
from raftsched.limits import MAX_PAYLOAD_BYTES, MIB
from raftsched.node.replication.digests import Digests


def test_large_values_are_hashed_a_few_at_a_time():
    turn, bytes_by_turn = 0, Counter()

    def freeze():
        for number in range(40):
            bytes_by_turn[turn] += MAX_PAYLOAD_BYTES
            yield b"%d" % number, bytes(MAX_PAYLOAD_BYTES)

    async def main():
        nonlocal turn
        store, position = SimpleNamespace(freeze=freeze), SimpleNamespace(index=1)
        digests = Digests(SimpleNamespace(store=store, position=position, tasks=Tasks(print)))
        digests.begin(mark=1)
        answer = asyncio.create_task(digests.digest(mark=1))
        while not answer.done():
            turn += 1
            await asyncio.sleep(0)
        return answer.result()

    assert asyncio.run(main()).hex
    assert max(bytes_by_turn.values()) <= MIB
