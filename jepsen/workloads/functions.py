"""A workload of durable functions, which a client signals, cancels and sends stale writes."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from itertools import count

from jepsen.checkers import OF_FUNCTIONS
from jepsen.history import (
    Answer,
    Call,
    Decided,
    Event,
    Journal,
    Launched,
    Place,
    Signalled,
    Tried,
    Verb,
)
from jepsen.random_functions import Plan, draw_function
from jepsen.recorder import now_us
from jepsen.rig.processes import wait_for
from jepsen.workloads.function_handlers import async_function, function
from jepsen.workloads.session import Session
from jepsen.workloads.workload import Workload
from raftsched import Client
from raftsched.client.enums import EntryKind, EntryStatus
from raftsched.client.transport.grpc_transport import GrpcTransport
from raftsched.errors import RaftschedError
from raftsched.v1.journal_service_pb2 import JournalWrite, StepWrite, WriteJournalRequest

PREFIX = "function"
_GAP_S = 0.7  # The longest wait between two calls about one function.

_Action = Callable[[Session], Answer]  # Makes one call about a function, and records it.


class Functions(Workload):
    name = "functions"
    format_version = 2
    app = "jepsen.workloads.function_handlers:app"
    threads = 1
    steps_per_s = 10
    submits_tasks = False
    exercises = OF_FUNCTIONS
    _NEW_SHARE = 0.25

    def __init__(self) -> None:
        self._numbers = count()
        # For each function, when its next call is due, and the calls that are left.
        self._scripts: dict[str, tuple[float, deque[_Action]]] = {}

    def step(self, session: Session) -> None:
        if session.random.random() < self._NEW_SHARE:
            task = f"{PREFIX}{next(self._numbers)}"
            self._scripts[task] = 0, self._draw_script(session, task)
        self.wind_down(session)

    def wind_down(self, session: Session) -> None:
        for task, (due_s, actions) in list(self._scripts.items()):
            if due_s > time.monotonic():
                continue
            if actions[0](session) in (Answer.UNKNOWN, Answer.NOT_DONE):
                self._scripts[task] = self._scripts.pop(task)  # Others go first next time.
                return
            actions.popleft()
            self._scripts[task] = time.monotonic() + session.random.uniform(0, _GAP_S), actions
            if not actions:
                del self._scripts[task]

    def read_back(self, client: Client, settle_s: float) -> Iterable[Event]:
        def have_finished() -> bool:
            return not self._scripts and all(
                t.state.finished for t in client.list(id_prefix=PREFIX)
            )

        # A listing is no snapshot: it may miss a child, and yet show that its parent has finished.
        if wait_for(have_finished, settle_s, 0.25):
            wait_for(have_finished, settle_s, 0.25)
        return read_journals(client)

    def _draw_script(self, session: Session, task: str) -> deque[_Action]:
        random = session.random
        plan = draw_function(random, endless=(is_endless := random.random() < 0.2))
        actions: list[_Action] = [partial(_launch, task, plan, random.random() < 0.5)]
        for name in plan.signals:
            actions += [partial(_signal, task, name, next(self._numbers))] * random.randint(1, 2)
        actions.append(partial(_write_late, task))
        if is_endless or random.random() < 0.1:
            actions.append(partial(_cancel, task, random.random() < 0.2))
        return deque([*actions, partial(_write_late, task)])


def read_journals(client: Client) -> list[Journal]:
    return [
        Journal.of(task, client.journal(task.id), [s.name for s in client.waiting_signals(task.id)])
        for task in client.list(id_prefix=PREFIX)
    ]


def _launch(task: str, plan: Plan, is_async: bool, session: Session) -> Answer:
    new = (async_function if is_async else function).new_task(plan)
    _, answer, _ = session.call(lambda c: c.submit(new.type, new.payload, id=task, **new.options))
    session.recorder.record(Launched(task, answer))
    return answer


def _signal(task: str, name: str, value: int, session: Session) -> Answer:
    began_us, answer, _ = session.call(lambda c: c.signal(task, name, value, signal_id=value))
    session.recorder.record(Signalled(task, name, str(value), began_us, now_us(), answer))
    return answer


def _cancel(task: str, force: bool, session: Session) -> Answer:
    began_us, answer, _ = session.call(lambda client: client.cancel(task, force=force))
    session.recorder.record(Call(Verb.CANCEL, task, began_us, now_us(), answer))
    return answer


def _write_late(task: str, session: Session) -> Answer:
    """Try to record a step with a token that a later lease has replaced, as the SDK never would."""
    _, answer, stored = session.call(lambda client: client.get(task))
    if stored is None or len(stored.attempts) < 2:
        return answer
    token, value = stored.attempts[-2].fencing_token, str(session.random.getrandbits(48))
    place = Place((stored.generation or 1) - 1, EntryKind.STEP, "late", 0)
    session.recorder.record(Tried(task, token, place, now_us(), value))
    step = StepWrite(result=value.encode())
    write = JournalWrite(task_id=task, fencing_token=token, name=place.name, step=step)
    transport = GrpcTransport(session.random.choice(session.endpoints), session.credentials)
    with closing(transport), suppress(RaftschedError):
        method = "/raftsched.v1.JournalService/WriteJournal"
        [result] = transport.send(method, WriteJournalRequest(writes=[write]), 1).result().results
        if not result.HasField("error"):
            session.recorder.record(
                Decided(task, token, place, now_us(), EntryStatus.SUCCEEDED, value)
            )
    return answer
