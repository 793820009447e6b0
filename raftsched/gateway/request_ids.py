"""Ids that the gateway makes up."""

from raftsched import limits
from raftsched.gateway import fields
from raftsched.node.node import Node


def random_id(node: Node) -> str:
    """Like `ids.new_id`, by the node's own clock and random source."""
    return f"{node.env.clock.wall_us() // 1000:011x}{node.env.random.getrandbits(64):016x}"


def request_id_for(node: Node, given: str) -> str:
    """A call without one still needs one, because the gateway itself retries."""
    return fields.text(given, "request_id", limits.MAX_NAME_BYTES) or random_id(node)
