"""A handler that writes down each of its runs, so that counts need not trust the cluster."""

import time
from pathlib import Path
from typing import NamedTuple

import raftsched

app = raftsched.App()


class Run(NamedTuple):
    task_id: str
    fencing_token: int
    start_us: int


def now_us() -> int:
    return time.time_ns() // 1000


@app.task
def record(journal: str) -> None:
    start_us, context = now_us(), raftsched.context()
    # One short append is one write, so threads and processes can share the file.
    with Path(journal).open("a") as file:
        file.write(f"{context.task_id} {context.fencing_token} {start_us}\n")


def read_runs(journal: Path) -> list[Run]:
    *whole_lines, _ = journal.read_text().split("\n")
    return [Run(task, int(token), int(start)) for task, token, start in map(str.split, whole_lines)]
