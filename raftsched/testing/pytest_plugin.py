"""A pytest plugin with the fixture `raftsched_cluster`. To use it, put this in `conftest.py`:

    pytest_plugins = ["raftsched.testing.pytest_plugin"]

    @pytest.fixture
    def raftsched_app():
        return tasks.app

It has no entry point, because pytest would then load it, and recompile the whole package to rewrite
its assertions, in every project that has raftsched installed.
"""

from collections.abc import Generator, Iterator

import pytest

from raftsched.app import App
from raftsched.testing.app_cluster import AppCluster, cluster

_CLUSTER = pytest.StashKey[AppCluster]()


@pytest.fixture
def raftsched_app() -> App:
    """The app that `raftsched_cluster` runs. Override this fixture to return yours."""
    pytest.fail(
        "raftsched_cluster needs your App: define a fixture named raftsched_app that returns it",
        pytrace=False,
    )


@pytest.fixture
def raftsched_cluster(raftsched_app: App, request: pytest.FixtureRequest) -> Iterator[AppCluster]:
    """A new test cluster on virtual time, to which `raftsched_app` submits."""
    with cluster(raftsched_app) as running:
        request.node.stash[_CLUSTER] = running
        yield running
        del request.node.stash[_CLUSTER]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Show the handlers' failures beside a failed test, whose exception no fixture sees."""
    report = yield
    running = item.stash.get(_CLUSTER, None)
    if report.failed and running and (failures := running.describe_failures()):
        report.sections.append(("raftsched handlers that failed", failures))
    return report
