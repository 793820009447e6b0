"""Lays a workflow's steps out from left to right. `parts.html` draws them."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from raftsched.v1.workflow_service_pb2 import STEP_RULE_ANY_FAILED, Step

MOST_STEPS = 150
MOST_EDGES = 600
BOX_WIDTH, BOX_HEIGHT = 184, 54

_COLUMN, _ROW, _MARGIN = BOX_WIDTH + 56, BOX_HEIGHT + 18, 4


class GraphLayout(NamedTuple):
    width: int
    height: int
    boxes: list[tuple[Step, int, int]]
    edges: list[tuple[str, bool]]  # an SVG path, and whether it is taken on a failure


def lay_out(steps: Sequence[Step]) -> GraphLayout | None:
    """Places the steps in columns by depth. Returns None if the graph is too large to read.

    Each step must come after its dependencies.
    """
    if not 0 < len(steps) <= MOST_STEPS or sum(len(step.depends_on) for step in steps) > MOST_EDGES:
        return None
    depths: dict[str, int] = {}
    columns: defaultdict[int, list[Step]] = defaultdict(list)
    for step in steps:
        depths[step.name] = 1 + max((depths[each] for each in step.depends_on), default=-1)
        columns[depths[step.name]].append(step)
    corners: dict[str, tuple[int, int]] = {}
    for depth, column in sorted(columns.items()):
        # Put steps level with their dependencies, so that few edges cross.
        column.sort(key=lambda step: fmean([corners[each][1] for each in step.depends_on] or [0]))
        for row, step in enumerate(column):
            corners[step.name] = _MARGIN + depth * _COLUMN, _MARGIN + row * _ROW
    edges = [
        (_curve(corners[each], corners[step.name]), step.rule == STEP_RULE_ANY_FAILED)
        for step in steps
        for each in step.depends_on
    ]
    right, bottom = map(max, zip(*corners.values(), strict=True))
    boxes = [(step, *corners[step.name]) for step in steps]
    return GraphLayout(right + BOX_WIDTH + _MARGIN, bottom + _ROW, boxes, edges)


def _curve(parent: tuple[int, int], child: tuple[int, int]) -> str:
    """An edge's SVG path. One that skips columns runs between two rows, so that no box hides it."""
    x, y, gap = parent[0] + BOX_WIDTH, parent[1] + BOX_HEIGHT // 2, _COLUMN - BOX_WIDTH
    path, end_y = f"M{x} {y}", child[1] + BOX_HEIGHT // 2
    if child[0] - x > gap:
        lane_y = y + _ROW // 2
        path += f"C{x + gap // 2} {y} {x + gap // 2} {lane_y} {x + gap} {lane_y}H{child[0] - gap}"
        x, y = child[0] - gap, lane_y
    return f"{path}C{x + gap // 2} {y} {x + gap // 2} {end_y} {child[0]} {end_y}"
