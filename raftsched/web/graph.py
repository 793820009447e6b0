"""Lays a workflow's steps out from left to right. `graph.html` draws them."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from raftsched.v1.workflow_service_pb2 import STEP_RULE_ANY_FAILED, Step

# Of a larger graph, only the part around one step is drawn.
MOST_STEPS = 1000
MOST_EDGES = 3000
BOX_WIDTH, BOX_HEIGHT = 184, 54

_COLUMN, _ROW, _MARGIN = BOX_WIDTH + 56, BOX_HEIGHT + 18, 16


class Box(NamedTuple):
    step: Step
    x: int
    y: int


class GraphLayout(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    edges: list[tuple[str, bool]]  # an SVG path, and whether it is taken on a failure
    is_whole: bool


async def lay_out(steps: Sequence[Step], focus: str = "") -> GraphLayout:
    """Places the steps in columns by depth. Each step must come after its dependencies."""
    # A graph of 10,000 steps would hold up the node's event loop.
    return await asyncio.to_thread(_lay_out, steps, focus)


def _lay_out(steps: Sequence[Step], focus: str) -> GraphLayout:
    all_needs = {step.name: list(step.depends_on) for step in steps}
    shown = _nearest(all_needs, focus)
    needs = {
        name: [each for each in needed if each in shown]
        for name, needed in all_needs.items()
        if name in shown
    }
    corners = _corners(needs)
    boxes = [Box(step, *corners[step.name]) for step in steps if step.name in shown]
    links = [(each, box.step) for box in boxes for each in needs[box.step.name]]
    links.sort(key=lambda link: focus not in (link[0], link[1].name))
    edges = [
        (_curve(corners[each], corners[step.name]), step.rule == STEP_RULE_ANY_FAILED)
        for each, step in links[:MOST_EDGES]
    ]
    width = max((box.x for box in boxes), default=0) + BOX_WIDTH + _MARGIN
    height = max((box.y for box in boxes), default=0) + BOX_HEIGHT + _MARGIN
    return GraphLayout(width, height, boxes, edges, len(needs) + len(edges) == _size(all_needs))


def _size(needs: dict[str, list[str]]) -> int:
    return len(needs) + sum(map(len, needs.values()))


def _nearest(needs: dict[str, list[str]], focus: str) -> set[str]:
    """As many steps as can be drawn: the fewest edges from `focus`, and then the first ones."""
    followers = defaultdict(list)
    for name, needed in needs.items():
        for each in needed:
            followers[each].append(name)
    found: set[str] = set()
    for start in chain([focus] if focus in needs else [], needs):
        waiting = deque([start])
        while waiting and len(found) < MOST_STEPS:
            if (name := waiting.popleft()) not in found:
                found.add(name)
                waiting += needs[name] + followers[name]
    return found


def _corners(needs: dict[str, list[str]]) -> dict[str, tuple[int, int]]:
    depths: dict[str, int] = {}
    columns: defaultdict[int, list[str]] = defaultdict(list)
    for name, needed in needs.items():
        depths[name] = 1 + max((depths[each] for each in needed), default=-1)
        columns[depths[name]].append(name)
    rows: dict[str, int] = {}
    for _, column in sorted(columns.items()):
        # Put steps level with their dependencies, so that edges are short and few of them cross.
        wanted = {name: fmean([rows[each] for each in needs[name]] or [0]) for name in column}
        column.sort(key=wanted.__getitem__)
        rows.update(zip(column, _spread([wanted[name] for name in column]), strict=True))
    top = min(rows.values(), default=0)
    return {
        name: (_MARGIN + depths[name] * _COLUMN, _MARGIN + (row - top) * _ROW)
        for name, row in rows.items()
    }


def _spread(wanted: Sequence[float]) -> list[int]:
    """Gives each a row of its own, in order. Those that collide form a block around their mean."""
    blocks: list[tuple[float, int]] = []  # the first row of each, and its size
    for row in wanted:
        first, size = row, 1
        while blocks and sum(blocks[-1]) > first:
            above, above_size = blocks.pop()
            first = (above * above_size + (first - above_size) * size) / (above_size + size)
            size += above_size
        blocks.append((first, size))
    return [int((first + 0.5) // 1) + offset for first, size in blocks for offset in range(size)]


def _curve(parent: tuple[int, int], child: tuple[int, int]) -> str:
    """An edge's SVG path. One that skips columns runs between two rows, so that no box hides it."""
    x, y, gap = parent[0] + BOX_WIDTH, parent[1] + BOX_HEIGHT // 2, _COLUMN - BOX_WIDTH
    path, end_y = f"M{x} {y}", child[1] + BOX_HEIGHT // 2
    if child[0] - x > gap:
        lane_y = y + _ROW // 2
        path += f"C{x + gap // 2} {y} {x + gap // 2} {lane_y} {x + gap} {lane_y}H{child[0] - gap}"
        x, y = child[0] - gap, lane_y
    return f"{path}C{x + gap // 2} {y} {x + gap // 2} {end_y} {child[0]} {end_y}"
