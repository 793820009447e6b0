"""What docs/tasks.md promises, in the plainest form: a dictionary of tasks, and no indexes."""

from dataclasses import dataclass

from raftsched.core.tasks.commands import Operation
from raftsched.core.tasks.records import Outcome, State
from raftsched.core.tasks.spec import Spec, decode_spec

WAITING = State.SCHEDULED  # stands for queued and retrying too
UNFINISHED = WAITING, State.RUNNING, State.PAUSED


@dataclass
class Task:
    spec: Spec
    payload: bytes
    due_us: int
    expires_us: int
    state: State = WAITING
    generation: int = 1
    failures: int = 0
    lost_leases: int = 0
    token: int = 0
    session: bytes = b""
    finished_us: int = 0
    successor: "Task | None" = None


class Reference:
    def __init__(self):
        self.tasks = {}
        self.now_us = 0

    def submit(self, command):
        for sent in command.tasks:
            due_us = sent.due_us if sent.due_us > 0 else self.now_us - sent.due_us
            new = Task(decode_spec(command.specs[sent.spec]), sent.payload, due_us, sent.expires_us)
            old = self.tasks.get(sent.id)
            if old is None:
                self.tasks[sent.id] = new
                self._wait(sent.id)
            elif not sent.replace:
                continue
            elif old.state in UNFINISHED and (
                old.state is State.RUNNING or old.failures or old.lost_leases
            ):
                old.successor = new
            else:
                self._supersede(sent.id, new)
                if old.state is State.PAUSED and new.state is WAITING:
                    new.state = State.PAUSED

    def change(self, operation, id, delay_us):
        if (task := self.tasks.get(id)) is None:
            return
        due_us = self.now_us + delay_us
        match operation, task.state:
            case Operation.CANCEL, state if state in UNFINISHED:
                task.successor = None
                self.finish(id, State.CANCELLED)
            case Operation.PAUSE, State.SCHEDULED:
                task.state = State.PAUSED
            case Operation.RESUME, State.PAUSED:
                self._wait(id)
            case Operation.RESCHEDULE, State.SCHEDULED | State.PAUSED:
                if not 0 < task.expires_us < due_us:
                    task.due_us = due_us
            case Operation.RETRY, State.SCHEDULED:
                if (task.failures or task.lost_leases) and task.due_us > self.now_us:
                    task.due_us = self.now_us
                    self._wait(id)
            case Operation.RETRY, State.RUNNING | State.PAUSED:
                pass
            case (Operation.RETRY, _) | (Operation.REPLAY, State.FAILED):
                task.failures = task.lost_leases = task.expires_us = 0
                task.state, task.due_us = WAITING, self.now_us
            case Operation.PURGE, State.FAILED:
                del self.tasks[id]

    def end_attempt(self, id, outcome, snooze_us=0):
        task = self.tasks[id]
        spec, is_over = task.spec, task.spec.at_most_once and outcome is not Outcome.RELEASED
        if outcome is Outcome.SUCCEEDED:
            self.finish(id, State.SUCCEEDED)
            return
        if outcome is Outcome.SNOOZED:
            task.due_us = self.now_us + snooze_us
        elif outcome is Outcome.LEASE_LOST:
            task.lost_leases += 1
            is_over |= task.lost_leases == spec.max_lost_leases
        elif outcome is not Outcome.RELEASED:
            task.failures += 1
            is_over |= task.failures == spec.max_attempts or outcome is Outcome.FAILED_PERMANENTLY
            if not is_over:
                task.due_us = self.now_us + spec.retry_delay_us * 2 ** (task.failures - 1)
        if is_over:
            self.finish(id, State.FAILED)
        else:
            self._wait(id)

    def finish(self, id, state):
        task = self.tasks[id]
        task.state, task.finished_us = state, self.now_us
        if task.successor:
            self._supersede(id, task.successor)

    def _supersede(self, id, new):
        new.generation = self.tasks[id].generation + 1
        self.tasks[id] = new
        self._wait(id)

    def _wait(self, id):
        task = self.tasks[id]
        task.state = WAITING
        if 0 < task.expires_us < max(task.due_us, self.now_us):
            self.finish(id, State.EXPIRED)
