"""Finds every log command and query, so that defining one is all it takes to register it.

Importing this module imports the rest of `core`, and then collects the subclasses of each base.
The resulting unions are what the state machines decode from their logs, and what nodes accept from
each other. A missing or duplicate tag, or a command that nothing applies, fails this import.
"""

import pkgutil
from collections.abc import Callable, Iterator
from functools import reduce
from importlib import import_module
from operator import or_
from typing import TYPE_CHECKING, Any

from raftsched import core
from raftsched.core.backup.after_loss import ResumeAfterLoss
from raftsched.core.backup.restore import Restore
from raftsched.core.catalog.records import CatalogCommand, CatalogQuery
from raftsched.core.machine import requests
from raftsched.core.machine.requests import Inspection, Mark, PartitionCommand, PartitionWrite

# These import the registry, so it cannot import them.
_USERS = {f"{core.__name__}.{name}" for name in ("api", "machine.partition", "catalog.machine")}


def subclasses(base: type[Any]) -> Iterator[Any]:
    """The concrete requests that derive from a base: those with a tag or without subclasses."""
    for kind in base.__subclasses__():
        if _tag(kind) is not None or not kind.__subclasses__():
            yield kind
        yield from subclasses(kind)


def check_tags(base: type) -> None:
    """Raise TypeError unless each request that derives from the base has a tag of its own."""
    seen: dict[object, type] = {}
    for kind in subclasses(base):
        if (tag := _tag(kind)) is None:
            raise TypeError(f"{kind.__name__} has no tag")
        if (other := seen.setdefault(tag, kind)) is not kind:
            raise TypeError(f"{other.__name__} and {kind.__name__} have the same tag {tag!r}")


def collect(base: type, is_implemented: Callable[[Any], bool]) -> Any:
    """The union of a base's subclasses. Defining another after this raises TypeError."""
    kinds = sorted(subclasses(base), key=_tag)
    for kind in kinds:
        if not is_implemented(kind):
            raise TypeError(f"nothing applies or answers {kind.__name__}")
    requests.closed_bases.add(base)
    return reduce(or_, kinds)


def _tag(kind: Any) -> Any:
    """None if it was given no tag. msgspec would use its name, which a rename would change."""
    tag = kind.__struct_config__.tag
    return None if tag == kind.__name__ else tag


def _has_applier(kind: type) -> bool:
    return kind in requests.APPLIERS


for _module in pkgutil.walk_packages(core.__path__, f"{core.__name__}."):
    if _module.name not in _USERS:
        import_module(_module.name)
check_tags(requests.Request)

# Both state machines apply these three themselves, outside any transaction.
AnyGroupCommand = Mark | Restore | ResumeAfterLoss

if TYPE_CHECKING:
    AnyPartitionCommand = PartitionCommand[Any]
    AnyPartitionWrite = PartitionWrite[Any]
    AnyInspection = Inspection[Any]
    AnyCatalogCommand = CatalogCommand[Any]
    AnyCatalogQuery = CatalogQuery[Any]
else:  # msgspec decodes by tag only into a union of the concrete classes.
    AnyPartitionCommand = collect(PartitionCommand, _has_applier)
    AnyPartitionWrite = collect(PartitionWrite, _has_applier)
    AnyInspection = collect(Inspection, lambda kind: kind.answer is not Inspection.answer)
    AnyCatalogCommand = collect(CatalogCommand, lambda kind: kind.apply is not CatalogCommand.apply)
    AnyCatalogQuery = collect(CatalogQuery, lambda kind: kind.answer is not CatalogQuery.answer)
