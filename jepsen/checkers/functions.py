"""Checks durable functions: their steps, sleeps, signals and children, and that they end."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

from jepsen.checkers.index import Index, TaskEvents
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer, Decided, Place, Signalled, Verb
from raftsched.client.enums import EntryKind, EntryStatus, Outcome, State


def steps_stand(index: Index) -> Finding:
    """A decided entry of a journal never changes, and a recorded step never runs again."""
    finding = Finding()
    for task, events in index.functions.items():
        for place, views in _decisions(events).items():
            finding.judged += 1
            if len(outcomes := {(str(each.status), each.value) for each in views}) > 1:
                finding.problems.append(f"{task}: {place} changed: {sorted(outcomes)}")
            elif place.kind is EntryKind.STEP and (problem := _wrong_with_step(events, views)):
                finding.problems.append(f"{task}: {place} {problem}")
            elif _is_forgotten(events, place):
                finding.problems.append(f"{task}: {place} was recorded, and is gone")
    return finding


def _wrong_with_step(events: TaskEvents, views: list[Decided]) -> str:
    # Tokens give the order, since an attempt that has lost its lease may still run a step late.
    tries = [each for each in events.tried if each.place == views[0].place]
    if views[0].status is EntryStatus.CANCELLED:
        recorded = [(each.token, each.at_us) for each in views if each.token]
    else:
        recorded = [(each.token, each.at_us) for each in tries if each.value == views[0].value]
        if not recorded:
            return "has a result that no run of it gave"
    is_repeated = recorded and any((each.token, each.at_us) > min(recorded) for each in tries)
    return "ran again after it was recorded" if is_repeated else ""


def _is_forgotten(events: TaskEvents, place: Place) -> bool:
    journal = events.journal
    if journal is None or journal.round > place.round or place.kind is EntryKind.JOIN:
        return False
    return all(each.place != place for each in journal.entries)


def stale_records_nothing(index: Index) -> Finding:
    """Once a later attempt has started, an earlier one records and reports nothing."""
    finding = Finding()
    for task, events in index.functions.items():
        results = {each.value for each in _all_decided(events) if each.place.kind is EntryKind.STEP}
        acts = [(t.token, t.at_us, t.value in results) for t in events.tried if t.value]
        acts += [
            (each.token, each.sent_us, each.accepted)
            for each in events.receipts
            if each.outcome not in (Outcome.CANCELLED, Outcome.LEASE_LOST)
        ]
        for token, at_us, was_taken in acts:
            if any(start.token > token and start.at_us < at_us for start in events.starts):
                finding.judged += 1
                if was_taken:
                    finding.problems.append(f"{task}: stale token {token} was accepted")
    return finding


def sleeps_last(index: Index) -> Finding:
    """No sleep ends early, and no receive times out early."""
    finding = Finding()
    for task, events in index.functions.items():
        for seen in events.decided:
            is_over = seen.place.kind is EntryKind.SLEEP and seen.status is EntryStatus.SUCCEEDED
            if is_over or seen.status is EntryStatus.TIMED_OUT:
                finding.judged += 1
                # Any attempt that reached the wait may be the one whose write fixed its end.
                ends_us = [each.until_us for each in events.tried if each.place == seen.place]
                if (early_us := min(ends_us, default=0) - seen.at_us) > 0:
                    finding.problems.append(
                        f"{task}: {seen.place} ended {early_us / 1000:.3f} ms early"
                    )
    return finding


@dataclass
class _Signal:
    """One signal, with all the calls that sent it and all the receives that took it."""

    value: str
    calls: list[Signalled]
    taken_at: list[Place]

    @property
    def sent_us(self) -> float:
        return min((call.began_us for call in self.calls), default=float("inf"))

    @property
    def acknowledged_us(self) -> float:
        ends_us = (call.ended_us for call in self.calls if call.answer is Answer.OK)
        return min(ends_us, default=float("inf"))

    @property
    def is_acknowledged(self) -> bool:
        return any(call.answer is Answer.OK for call in self.calls)

    @property
    def may_have_arrived(self) -> bool:
        return any(call.answer in (Answer.OK, Answer.UNKNOWN) for call in self.calls)

    def was_taken_before(self, place: Place) -> bool:
        return any(each < place for each in self.taken_at)


def signals_once(index: Index) -> Finding:
    """An acknowledged signal is received once or is still in the mailbox, and none is invented."""
    finding = Finding()
    for task, events, name, signals in _signals_by_name(index):
        finding.judged += len(signals)
        for signal in signals:
            if len(signal.taken_at) > 1:
                finding.problems.append(f"{task} received signal {signal.value} twice")
            elif signal.taken_at and not signal.may_have_arrived:
                finding.problems.append(f"{task} received {signal.value}, which was not delivered")
        if events.journal is None:
            finding.doubts.append(f"the mailbox of {task} was not read at the end")
            continue
        left = [each for each in signals if each.may_have_arrived and not each.taken_at]
        owed, waiting = sum(e.is_acknowledged for e in left), events.journal.waiting.count(name)
        if waiting < owed:
            finding.problems.append(f"{task} has lost {owed - waiting} of its signals {name!r}")
        elif waiting > len(left):
            finding.problems.append(f"{task} has more signals {name!r} than it was sent")
    return finding


def signals_in_order(index: Index) -> Finding:
    """Signals of one name are received in order, and no receive times out while one waits."""
    finding = Finding()
    for task, events, name, signals in _signals_by_name(index):
        for first, second in permutations(signals, 2):
            if second.calls and second.taken_at and first.acknowledged_us < second.sent_us:
                finding.judged += 1
                if not first.was_taken_before(min(second.taken_at)):
                    finding.problems.append(f"{task}: signal {second.value} overtook {first.value}")
        for place, [seen, *_] in _decisions(events).items():
            if place.name == name and seen.status is EntryStatus.TIMED_OUT:
                finding.judged += 1
                began_us = min((t.at_us for t in events.tried if t.place == place), default=0)
                finding.problems += [
                    f"{task}: {place} timed out while signal {each.value} waited"
                    for each in signals
                    if each.acknowledged_us < began_us and not each.was_taken_before(place)
                ]
    return finding


def _signals_by_name(index: Index) -> Iterator[tuple[str, TaskEvents, str, list[_Signal]]]:
    for task, events in index.functions.items():
        by_name: dict[str, dict[str, _Signal]] = defaultdict(dict)
        for call in events.signalled:
            signal = by_name[call.name].setdefault(call.value, _Signal(call.value, [], []))
            signal.calls.append(call)
        for place, [seen, *_] in _decisions(events).items():
            if place.kind is EntryKind.RECEIVE and seen.status is EntryStatus.SUCCEEDED:
                signal = by_name[place.name].setdefault(seen.value, _Signal(seen.value, [], []))
                signal.taken_at.append(place)
        for name, signals in by_name.items():
            yield task, events, name, list(signals.values())


def children_once(index: Index) -> Finding:
    """Each start makes one child, which succeeds at most once, and a join gives its end."""
    finding, made = Finding(), defaultdict(list)
    for task, events in index.functions.items():
        if events.journal and events.journal.origin:
            made[events.journal.origin].append(task)
            if len(events.successes) > 1:
                finding.problems.append(f"{task} was made again after it had succeeded")
    finding.judged += len(made)
    finding.problems += [
        f"the start {origin} made {' and '.join(sorted(children))}"
        for origin, children in made.items()
        if len(children) > 1
    ]
    for task, events in index.functions.items():
        for place, [seen, *_] in _decisions(events).items():
            if seen.status is EntryStatus.CANCELLED:
                continue
            if place.kind is EntryKind.CHILD:
                if seen.value not in index.functions or not index.functions[seen.value].state:
                    finding.problems.append(f"{task}: {place} has made no child")
            elif place.kind is EntryKind.JOIN and not _is_end_of(index, place.name, seen):
                finding.problems.append(f"{task} was told a wrong end of its child {place.name}")
    return finding


def _is_end_of(index: Index, child: str, seen: Decided) -> bool:
    events = index.functions.get(child)
    if events is None or events.final is None:
        return False
    if seen.status is EntryStatus.SUCCEEDED:
        return events.state is State.SUCCEEDED and events.final.result == seen.value
    return events.state in (State.FAILED, State.CANCELLED)


def functions_finish(index: Index) -> Finding:
    """Every function and child finishes, and a function succeeds unless it is cancelled."""
    finding = Finding()
    for task, events in index.functions.items():
        finding.judged += 1
        cancels = {call.answer for call in events.calls if call.verb is Verb.CANCEL}
        allowed = {State.CANCELLED} if Answer.OK in cancels else {State.SUCCEEDED}
        if Answer.UNKNOWN in cancels:
            allowed.add(State.CANCELLED)
        if events.state is None:
            if events.starts or index.launched.get(task) is Answer.OK:
                finding.problems.append(f"{task} is gone")
        elif not events.state.finished:
            finding.problems.append(f"{task} is still {events.state}")
        elif task in index.launched and events.state not in allowed:
            finding.problems.append(f"{task} ended as {events.state}")
    return finding


def _all_decided(events: TaskEvents) -> list[Decided]:
    return [*events.decided, *(events.journal.entries if events.journal else ())]


def _decisions(events: TaskEvents) -> dict[Place, list[Decided]]:
    """For each entry, what every attempt and the final read saw of it."""
    views: dict[Place, list[Decided]] = defaultdict(list)
    for seen in _all_decided(events):
        views[seen.place].append(seen)
    return views
