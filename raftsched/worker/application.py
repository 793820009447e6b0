"""An app as the worker sees it, and the modules in which its declarations were made.

`App` imports the worker package, so the worker describes it by a protocol instead of importing it.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from raftsched.client.schedules.new_schedule import NewSchedule
    from raftsched.client.settings import Settings
    from raftsched.client.workflows.new_workflow import NewWorkflow
    from raftsched.worker.handler import Handler


class Application(Protocol):
    """What a worker needs of an App."""

    @property
    def name(self) -> str | None: ...

    @property
    def module(self) -> str: ...

    @property
    def handlers(self) -> Mapping[str, Handler]: ...

    @property
    def schedules(self) -> Mapping[str, NewSchedule]: ...

    @property
    def workflows(self) -> Mapping[str, NewWorkflow]: ...

    @property
    def declared_in(self) -> Mapping[tuple[str, str], str]: ...

    @property
    def settings(self) -> Settings: ...


def module_name(module_globals: Mapping[str, Any]) -> str:
    """The name by which a module can be imported, even if it is running as a script."""
    if spec := module_globals.get("__spec__"):
        return str(spec.name)
    return Path(module_globals.get("__file__") or "__main__").stem


def exists_unimported(name: str) -> bool:
    """Whether the module exists but this process has not imported it. Nothing is imported."""
    if name in sys.modules or name == module_name(vars(sys.modules["__main__"])):
        return False
    package, *parts = name.split(".")
    spec = find_spec(package) if package not in sys.modules else sys.modules[package].__spec__
    for part in parts:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec is not None
