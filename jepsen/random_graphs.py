"""Draws random dependency graphs, for the workloads of both the real harness and the simulator."""

from random import Random
from typing import NamedTuple

from raftsched.client.enums import StepRule


class Vertex(NamedTuple):
    name: str
    depends_on: tuple[str, ...]
    rule: StepRule
    shards: int
    broadcast: bool


def draw_graph(random: Random, most: int, *, with_rules: bool) -> list[Vertex]:
    """Draw up to `most` vertices, each listed after those that it depends on."""
    graph: list[Vertex] = []
    for number in range(random.randint(2, most)):
        earlier = random.sample(graph, min(len(graph), random.choice([0, 1, 1, 2, 3])))
        rule = StepRule.ALL_SUCCEEDED
        if earlier and with_rules and random.random() < 0.4:
            rule = random.choice([StepRule.ALL_DONE, StepRule.ANY_FAILED])
        shards = random.choice([0, 0, 0, 0, 2, 3])
        broadcast = not shards and random.random() < 0.05
        graph.append(Vertex(f"v{number}", tuple(v.name for v in earlier), rule, shards, broadcast))
    return graph
