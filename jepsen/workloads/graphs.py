"""A workload of random graphs, as workflows and as tasks that depend on each other."""

import itertools
from functools import partial
from typing import Any

from jepsen.history import Answer, Planned
from jepsen.random_graphs import Vertex, draw_graph
from jepsen.workloads.handlers import work
from jepsen.workloads.session import Session
from jepsen.workloads.workload import Workload
from raftsched import Client, Step

MOST_VERTICES = 8


class Graphs(Workload):
    name = "graphs"
    threads = 2
    steps_per_s = 2
    submits_tasks = False
    exercises = ("parents_first", "none_stranded", "released_once")
    format_version = 2

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._to_retry: list[str] = []

    def step(self, session: Session) -> None:
        name, draw = f"graph{next(self._numbers)}", session.random.random()
        if draw < 0.4:
            self._submit_tasks(session, name)
        else:
            self._start_run(session, name, may_retry=draw < 0.6)
        if len(self._to_retry) > 2:
            run = self._to_retry.pop(0)
            session.call(lambda client: client.retry(run))

    def _submit_tasks(self, session: Session, name: str) -> None:
        """Submit a graph as separate tasks, each with its own root, so that it spans partitions."""
        for vertex in draw_graph(session.random, MOST_VERTICES, with_rules=False):
            task, needs = f"{name}-{vertex.name}", [f"{name}-{each}" for each in vertex.depends_on]
            options: Any = _options(session, vertex) | {"id": task, "depends_on": needs}
            _, answer, _ = session.call(partial(Client.submit, type=work.name, **options))
            session.recorder.record(Planned.of(vertex, f"{name}-", answer))

    def _start_run(self, session: Session, run: str, may_retry: bool) -> None:
        # After a retry, a clean-up step may rightly have run before what it depends on ran again.
        graph = draw_graph(session.random, MOST_VERTICES, with_rules=not may_retry)
        steps = [
            Step(
                v.name,
                work.name,
                depends_on=v.depends_on,
                rule=v.rule,
                failure=v.failure,
                **_options(session, v),
            )
            for v in graph
        ]
        is_registered = session.random.random() < 0.5
        if is_registered and session.call(lambda c: c.put_workflow(run, steps))[1] is not Answer.OK:
            return
        given = None if is_registered else steps
        _, answer, _ = session.call(lambda client: client.run_workflow(run, id=run, steps=given))
        for event in Planned.of_run(run, graph, answer, may_retry):
            session.recorder.record(event)
        if may_retry:
            self._to_retry.append(run)


def _options(session: Session, vertex: Vertex) -> dict[str, Any]:
    """Draw a task's options. Two failures make it a dead letter, which succeeds if retried."""
    random = session.random
    payload = {
        "duration_s": random.choice([0, 0.05, 0.3]),
        "failures": random.choice([0] * 6 + [1, 2]),
    }
    retries = {"max_attempts": 2, "retry_delay": 0.1, "max_lost_leases": 10}
    mode = {"shards": vertex.shards or None, "broadcast": vertex.broadcast}
    return {"payload": payload} | retries | mode
