"""`Bug`, and the decorator that declares one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

from jepsen.simulator.mix import Mix

Patch = Callable[[object, str, object], object]  # Like `setattr`, and undone afterwards.


@dataclass(frozen=True)
class Bug:
    name: str
    description: str
    symptom: str  # A run catches the bug only if one of its problems has this text.
    needs: tuple[str, ...]  # The features and faults without which a search skips a seed.
    _plant: Callable[[Patch], None]

    @contextmanager
    def planted(self) -> Iterator[None]:
        with ExitStack() as patches:
            self._plant(lambda *change: patches.enter_context(mock.patch.object(*change)))
            yield

    def may_show_in(self, seed: int) -> bool:
        return set(self.needs) <= set(Mix.of(seed).parts)

    def is_among(self, problems: list[str]) -> bool:
        return any(self.symptom in problem for problem in problems)


BUGS: dict[str, Bug] = {}


def bug(symptom: str, *needs: str) -> Callable[[Callable[[Patch], None]], Bug]:
    """Declare the bug that a function plants. Its docstring says what goes wrong."""

    def declare(plant: Callable[[Patch], None]) -> Bug:
        BUGS[plant.__name__] = Bug(plant.__name__, plant.__doc__ or "", symptom, needs, plant)
        return BUGS[plant.__name__]

    return declare
