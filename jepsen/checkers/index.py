"""Groups a history's events by task, schedule and limit, once for all the checkers."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter

from jepsen.history import (
    Answer,
    Attempt,
    Balance,
    Call,
    Decided,
    Declared,
    Digests,
    Event,
    Fault,
    Final,
    Incident,
    Journal,
    Launched,
    Leased,
    Limit,
    Listed,
    Ordered,
    Owners,
    Planned,
    Posting,
    Probe,
    Receipt,
    Repeated,
    Requested,
    Restored,
    Setup,
    Signalled,
    Start,
    Tried,
    Under,
    Verb,
)
from jepsen.random_functions import family_of
from raftsched.client.enums import Outcome, State
from raftsched.ids import CHILD, SHARED_ROOT, root_of
from raftsched.limits import MAX_RECORDED_ATTEMPTS


@dataclass(slots=True)
class TaskEvents:
    """All the events that concern one task."""

    calls: list[Call] = field(default_factory=list)
    submissions: list[Call] = field(default_factory=list)  # The calls that may have created it.
    starts: list[Start] = field(default_factory=list)  # Sorted by time.
    receipts: list[Receipt] = field(default_factory=list)
    postings: list[Posting] = field(default_factory=list)
    final: Final | None = None
    scopes: tuple[str, ...] = ()
    leases: list[Leased] = field(default_factory=list)
    position: int | None = None  # Among the tasks of its key, if its queue is ordered.
    repeats: list[Repeated] = field(default_factory=list)
    # The rest are only for durable functions.
    tried: list[Tried] = field(default_factory=list)
    decided: list[Decided] = field(default_factory=list)
    signalled: list[Signalled] = field(default_factory=list)
    journal: Journal | None = None

    @property
    def state(self) -> State | None:
        return self.final.seen.state if self.final and self.final.seen else None

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return self.final.attempts if self.final else ()

    @property
    def successes(self) -> set[int]:
        """The tokens under which a result was accepted."""
        return {r.token for r in self.receipts if r.accepted and r.outcome is Outcome.SUCCEEDED}

    @property
    def is_neglected(self) -> bool:
        return any(call.neglected for call in self.submissions)

    def would_record(self, token: int) -> bool:
        """Whether the final read must list the lease with this token. Only the latest are kept."""
        attempts = self.attempts
        has_room = len(attempts) < MAX_RECORDED_ATTEMPTS
        return self.state is not None and (has_room or token >= attempts[0].token)


class Index:
    """A history, arranged for look-up.

    `by_task` has the plain tasks. Those of graphs, schedules and durable functions are kept apart,
    and so are those that are submitted again and again.
    """

    def __init__(self, events: Iterable[Event]) -> None:
        self.setup = Setup()
        self.faults: list[Fault] = []
        self.incidents: list[Incident] = []
        self.digests: list[Digests] = []
        self.owners: list[Owners] = []
        self.balance: Balance | None = None
        self.by_task: dict[str, TaskEvents] = defaultdict(TaskEvents)
        self.declared: dict[str, Declared] = {}
        self.requested: dict[str, list[Requested]] = defaultdict(list)
        self.listed: dict[str, Listed] = {}
        self.limits: dict[str, list[Limit]] = defaultdict(list)  # Keyed by scope.
        self.probes: list[Probe] = []
        self.restores: list[Restored] = []
        self.planned: dict[str, Planned] = {}
        self.ordered: dict[str, list[str]] = defaultdict(list)  # Each key's tasks, by position.
        self.launched: dict[str, Answer] = {}
        for event in events:
            self._add(event)
        for tasks in self.ordered.values():
            tasks.sort(key=lambda task: self.by_task[task].position or 0)
        for known in self.by_task.values():
            known.starts.sort(key=attrgetter("at_us"))
        functions = [task for task in self.by_task if family_of(task) in self.launched]
        self.functions = {task: self.by_task.pop(task) for task in functions}
        repeated = [task for task, known in self.by_task.items() if known.repeats]
        self.repeated = {task: self.by_task.pop(task) for task in repeated}
        members = [task for task in self.by_task if root_of(task) in self.planned]
        self.members = {task: self.by_task.pop(task) for task in members}  # The tasks of graphs.
        self.children: dict[str, list[str]] = defaultdict(list)
        for task in (each for each in members if CHILD in each):
            self.children[task.rpartition(CHILD)[0]].append(task)
        # No client submitted a schedule's runs, so they have checkers of their own.
        runs = [task for task in self.by_task if CHILD in task.replace(SHARED_ROOT, "")]
        self.runs = {task: self.by_task.pop(task) for task in runs}
        self.faults.sort(key=attrgetter("began_us"))
        # The spans of faults and of the recovery after them, merged where they overlap.
        self._disturbed: list[tuple[int, int]] = []
        for fault in self.faults:
            began_us, ended_us = fault.began_us, fault.ended_us + self.setup.recovery_us
            if self._disturbed and began_us <= self._disturbed[-1][1]:
                began_us, earlier_end_us = self._disturbed.pop()
                ended_us = max(ended_us, earlier_end_us)
            self._disturbed.append((began_us, ended_us))

    def longest_calm_us(self, from_us: int, until_us: int) -> int:
        """The longest part of this span that is neither in a fault nor in the recovery from one."""
        longest_us = 0
        first = bisect_right(self._disturbed, from_us, key=itemgetter(1))
        for began_us, ended_us in self._disturbed[first:]:
            if began_us >= until_us:
                break
            longest_us, from_us = max(longest_us, began_us - from_us), ended_us
        return max(longest_us, until_us - from_us)

    def is_calm(self, from_us: int, until_us: int) -> bool:
        first = bisect_right(self._disturbed, from_us, key=itemgetter(1))
        return first == len(self._disturbed) or self._disturbed[first][0] > until_us

    def _add(self, event: Event) -> None:
        match event:
            case Call():
                known = self.by_task[event.task]
                known.calls.append(event)
                if event.verb is Verb.SUBMIT and event.answer is not Answer.NOT_DONE:
                    known.submissions.append(event)
            case Start():
                self.by_task[event.task].starts.append(event)
            case Receipt():
                self.by_task[event.task].receipts.append(event)
            case Final():
                self.by_task[event.task].final = event
            case Posting():
                self.by_task[event.task].postings.append(event)
            case Planned():
                self.planned[event.task] = event
            case Declared():
                self.declared[event.schedule] = event
            case Requested():
                self.requested[event.schedule].append(event)
            case Listed():
                self.listed[event.schedule] = event
            case Limit():
                self.limits[event.scope].append(event)
            case Under():
                self.by_task[event.task].scopes = event.scopes
            case Leased():
                self.by_task[event.task].leases.append(event)
            case Ordered():
                self.by_task[event.task].position = event.position
                self.ordered[event.key].append(event.task)
            case Repeated():
                self.by_task[event.task].repeats.append(event)
            case Launched():
                self.by_task.setdefault(event.task, TaskEvents())
                if self.launched.get(event.task) is not Answer.OK:
                    self.launched[event.task] = event.answer
            case Tried():
                self.by_task[event.task].tried.append(event)
            case Decided():
                self.by_task[event.task].decided.append(event)
            case Signalled():
                self.by_task[event.task].signalled.append(event)
            case Journal():
                self.by_task[event.task].journal = event
            case Probe():
                self.probes.append(event)
            case Restored():
                self.restores.append(event)
            case Fault():
                self.faults.append(event)
            case Incident():
                self.incidents.append(event)
            case Digests():
                self.digests.append(event)
            case Owners():
                self.owners.append(event)
            case Balance():
                self.balance = event
            case Setup():
                self.setup = event
