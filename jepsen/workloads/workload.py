"""The base class of workloads, and `Tasks`, a workload that runs any App's handlers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random

from jepsen.history import Event
from jepsen.workloads.session import Session, due_in_us
from raftsched.client.clients import Client
from raftsched.client.tasks.new_task import NewTask


class Workload(ABC):
    """Load for a run. Each of its threads calls `step` again and again."""

    name: str
    app: str = "jepsen.workloads.handlers:app"  # What the workers serve, as MODULE:ATTRIBUTE.
    threads: int = 3
    steps_per_s: float = 10  # The rate of all its threads together.
    # The checkers that this workload exists to exercise. They must find something to judge.
    exercises: tuple[str, ...] = ()
    submits_tasks: bool = True  # Whether it submits plain tasks, which the general checkers judge.
    format_version: int = 1  # The oldest data format that has all the features that it uses.

    @abstractmethod
    def step(self, session: Session) -> None:
        """Make one call to the cluster, or a few."""

    def prepare(self, directory: Path) -> None:  # noqa: B027
        """Set up anything outside the cluster, before the cluster starts."""

    def configure(self, client: Client) -> Iterable[Event]:
        """Set up the running cluster, before the first step."""
        return ()

    def wind_down(self, session: Session) -> None:  # noqa: B027
        """Called in place of `step` while the last tasks finish."""

    def read_back(self, client: Client, settle_s: float) -> Iterable[Event]:
        """Read what the workload left in the healed cluster, apart from tasks."""
        return ()

    def conclude(self, directory: Path) -> Iterable[Event]:
        """Read what the workload left outside the cluster, after the workers have stopped."""
        return ()


class Tasks(Workload):
    """Submits what `make_task` returns, due within two seconds, for the handlers of `app`."""

    name = "tasks"

    def __init__(
        self, app: str, make_task: Callable[[Random], NewTask], *, per_second: float = 20
    ) -> None:
        self.app = app
        self.steps_per_s = per_second
        self._make_task = make_task

    def step(self, session: Session) -> None:
        session.submit(self._make_task(session.random), due_in_us(session.random.uniform(0, 2)))
