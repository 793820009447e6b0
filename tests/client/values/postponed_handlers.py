"""Handlers whose annotations are text until they are resolved."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING

import raftsched

if TYPE_CHECKING:
    from fractions import Fraction

app = raftsched.App()


@app.schedule(payload={"box": {"kg": "1"}}, cron="@daily")
@app.task
def weigh(box: Box) -> Decimal:
    return box.kg * 2


@app.task
def share(part: Fraction | None = None) -> None:
    pass


class Weigher:
    def __call__(self, box: Box) -> Decimal:
        return box.kg * 2


@dataclass
class Box:
    kg: Decimal
