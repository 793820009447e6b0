from datetime import UTC, datetime

import pytest

import raftsched
from jepsen.simulator.audit import audit

START = datetime(2030, 1, 1, tzinfo=UTC)


class Shop:
    """An app with one handler, which does what the test tells it to for each task."""

    def __init__(self):
        self.app, self.calls, self.failing = raftsched.App(), [], set()

        @self.app.task(max_attempts=1)
        def job(value=None, size=0, **params):
            context = raftsched.context()
            self.calls.append(context)
            if context.task_id in self.failing:
                raise raftsched.PermanentError("told to")
            return "x" * size or (context.shard_index if value is None else value)

    @property
    def ran(self):
        return [context.task_id for context in self.calls]

    def seen_by(self, task_id):
        return next(each for each in reversed(self.calls) if each.task_id == task_id)

    def states(self, run):
        steps = self.client.get_workflow_run(run).steps
        return {name: str(task.state) for name, task in steps.items()}

    def stored(self):
        [group] = self.cluster._machine.node.replicas.groups.keys() - {0}
        return dict(self.cluster._machine.node.replicas.groups[group].store.freeze())


def step(name, *depends_on, **options):
    return raftsched.Step(
        name, "job", options.pop("payload", None), depends_on=depends_on, **options
    )


@pytest.fixture
def shop():
    shop = Shop()
    with raftsched.testing.cluster(shop.app, start=START) as shop.cluster:
        shop.client, shop.advance = shop.cluster.client, shop.cluster.advance
        yield shop
        assert list(audit(shop.stored())) == []
