"""Checks tasks that are submitted again and again under one id: debounced ones and singletons."""

from operator import attrgetter

from jepsen.checkers.index import Index
from jepsen.checkers.verdict import Finding
from jepsen.history import Answer
from raftsched.client.enums import State


def repeats_merge(index: Index) -> Finding:
    """A debounced task ends with its last submission, and a singleton with the last to start it."""
    finding = Finding()
    for task, events in index.repeated.items():
        calls = sorted(events.repeats, key=attrgetter("began_us"))
        taken = [call.value for call in calls if call.answer is Answer.OK and not call.joined]
        # A call that got no answer may take effect at any later time.
        doubted = [call.value for call in calls if call.answer is Answer.UNKNOWN]
        if not taken and events.state is None:
            continue
        finding.judged += 1
        if events.final is None:
            finding.doubts.append(f"{task} was not read at the end")
        elif events.state is not State.SUCCEEDED:
            finding.problems.append(f"{task} is {events.state or 'gone'}")
        elif events.final.result not in (*taken[-1:], *doubted):
            finding.problems.append(f"{task} ended with submission {events.final.result}")
        elif len(runs := events.successes) > len(taken) + len(doubted):
            finding.problems.append(f"{task} succeeded {len(runs)} times, more than it was asked")
    return finding
