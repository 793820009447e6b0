"""Draws random dependency graphs, for the workloads of both the real harness and the simulator."""

from random import Random
from typing import NamedTuple

from raftsched.client.enums import StepFailure, StepRule


class Vertex(NamedTuple):
    name: str
    depends_on: tuple[str, ...]
    rule: StepRule
    shards: int
    broadcast: bool
    failure: StepFailure = StepFailure.FATAL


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
    return _with_failures(random, graph) if with_rules else graph


def _with_failures(random: Random, graph: list[Vertex]) -> list[Vertex]:
    """Let some steps fail without failing the run. Only one that has a handler can be handled."""
    handlers = [each for each in graph if each.rule is StepRule.ANY_FAILED]
    has_handler = {name for each in handlers for name in each.depends_on}
    drawn = []
    for vertex in graph:
        choices = [StepFailure.FATAL]
        choices += [] if vertex in handlers else [StepFailure.ALLOWED]
        choices += [StepFailure.HANDLED] * 2 if vertex.name in has_handler else []
        drawn.append(vertex._replace(failure=random.choice(choices)))
    return drawn
