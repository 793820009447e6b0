"""A quick, seeded run of each fuzz target. `guided.py` runs them for longer."""

from random import Random

import pytest
from msgspec import Raw, msgpack

from raftsched.node.messages import PeerReply
from tests.fuzz.mutation import mutated
from tests.fuzz.targets import TARGETS

INPUTS = 400


@pytest.mark.parametrize("name", TARGETS)
def test_any_input_is_read_properly_or_refused_clearly(name):
    target, random = TARGETS[name], Random(name)
    examples, accepted = target.examples(), 0
    for _ in range(INPUTS):
        data = mutated(random.choice(examples), examples, random)
        try:
            accepted += target.accepts(data)
        except Exception as error:
            error.add_note(f"The input was {data!r}")
            raise
    assert 0 < accepted < INPUTS


def test_a_frame_that_is_nested_too_deeply_is_refused():
    def frame(answer):
        return msgpack.encode(["", 0, [PeerReply(1, None, Raw(answer))]])

    assert TARGETS["frame"].accepts(frame(b"\x91\0"))
    assert not TARGETS["frame"].accepts(frame(b"\x91" * 100_000 + b"\0"))
