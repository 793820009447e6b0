"""Faults that set wrong clocks on a minority of the nodes. The host's clock is never touched."""

from jepsen.nemeses.nemesis import Injection, Nemesis, Target, names
from jepsen.rig.cluster import Node
from jepsen.rig.processes import wait_for
from raftsched.limits import DAY_US, HOUR_US, MILLISECOND_US, SECOND_US

_OFFSETS_US = [
    *(size * MILLISECOND_US for size in (50, 90, 250, 1500)),
    10 * SECOND_US,
    HOUR_US,
    DAY_US,
    30 * DAY_US,
]


def _skew(injection: Injection, *, from_start: bool) -> None:
    victims = injection.minority()
    offset_us = injection.random.choice(_OFFSETS_US) * injection.random.choice([-1, 1])
    injection.detail = f"{names(victims)} by {offset_us / SECOND_US:+.2f} s"
    for victim in victims:
        if from_start:
            victim.kill()
        victim.controls.clock_offset_us = offset_us
    if from_start:
        injection.cluster.start(victims)
    injection.evidence = wait_for(
        lambda: _measured(injection, victims, offset_us / SECOND_US), 10, 0.2
    )
    injection.hold()
    for victim in victims:
        victim.controls.clock_offset_us = 0


def _measured(injection: Injection, victims: list[Node], offset_s: float) -> str:
    observer = next(node for node in injection.cluster.nodes if node not in victims)
    status = observer.status()
    for seen in status.nodes if status else ():
        is_close = abs(seen.clock_offset.total_seconds() - offset_s) < abs(offset_s) / 4
        if seen.address == victims[0].address and is_close:
            return f"{observer.name} measured {seen.clock_offset.total_seconds():+.3f} s"
    return ""


NEMESES = [
    Nemesis("clock-step", Target.CLOCKS, lambda injection: _skew(injection, from_start=False)),
    # A node that starts with a wrong clock has seen no jump to warn it.
    Nemesis("clock-offset", Target.NODES, lambda injection: _skew(injection, from_start=True)),
]
