"""Makes ids, and the request ids by which a leader recognises a write that is sent again."""

from raftsched import limits
from raftsched.gateway import fields
from raftsched.node.node import Node


def random_id(node: Node) -> str:
    """Like `ids.new_id`, but from the node's clock and random source, which tests control."""
    return f"{node.env.clock.wall_us() // 1000:011x}{node.env.random.getrandbits(64):016x}"


def request_id_for(node: Node, given: str) -> str:
    """The caller's request id, or a new one, since the gateway itself may retry the write."""
    return fields.text(given, "request_id", limits.MAX_NAME_BYTES) or random_id(node)
