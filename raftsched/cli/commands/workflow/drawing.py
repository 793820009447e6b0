"""Draws a graph down the side of a table, one row for each step.

    ○      extract
    ├─●    charge
    ╰─│─●  audit
      ●─╯  report

A line runs down from each step to the last one that depends on it. ○ depends on nothing.
"""

from collections.abc import Mapping, Sequence

MAX_LINES = 12

# By whether a line goes on below, and whether it is joined from the left and from the right.
_JOINTS = {
    (True, False, True): "├",
    (True, True, True): "┼",
    (True, True, False): "┤",
    (False, False, True): "╰",
    (False, True, True): "┴",
    (False, True, False): "╯",
}


def draw(depends_on: Mapping[str, Sequence[str]]) -> list[str] | None:
    """Returns a row for each step, or None if the graph is too wide to read.

    Each step must come after its dependencies.
    """
    last_dependent = {
        each: name for name, dependencies in depends_on.items() for each in dependencies
    }
    lines: list[str | None] = []  # for each column, the step that its line comes from
    rows = []
    for name, dependencies in depends_on.items():
        wanted = set(dependencies)
        joined = [column for column, source in enumerate(lines) if source in wanted]
        ending = [column for column in joined if last_dependent[lines[column] or ""] == name]
        own = next(iter(ending or (c for c, source in enumerate(lines) if not source)), len(lines))
        if own == MAX_LINES:
            return None
        lines += [None] * (own + 1 - len(lines))
        left, right = min([own, *joined]), max([own, *joined])
        row = ""
        for column, source in enumerate(lines):
            if column == own:
                row += "●" if dependencies else "○"
            elif column in joined:
                row += _JOINTS[column not in ending, column > left, column < right]
            else:
                row += "│" if source else "─" if left < column < right else " "
            row += "─" if left <= column < right else " "
        rows.append(row.rstrip())
        for column in ending:
            lines[column] = None
        lines[own] = name if name in last_dependent else None
    return rows
