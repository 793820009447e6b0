"""`Hooks`: what an app has registered to run round its handlers."""

import inspect
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from raftsched.client.tasks.new_task import SubmitHook
from raftsched.client.tasks.task_type import TaskType
from raftsched.client.values.codecs import Codec


class Hook(NamedTuple):
    """A lifespan or a middleware. Calling `open` gives its context manager."""

    open: Callable[..., Any]
    is_async: bool
    module: str
    name: str

    @classmethod
    def of(cls, function: Callable[..., Any], kind: str, *parameters: str) -> Self:
        """Wrap a generator function, which may have `contextmanager` on it already."""
        inner = inspect.unwrap(function)
        name = getattr(inner, "__qualname__", type(inner).__qualname__)
        is_async = inspect.isasyncgenfunction(inner)
        if not (is_async or inspect.isgeneratorfunction(inner)):
            raise TypeError(f"@app.{kind}: {name} must be a function that yields once")
        try:
            inspect.signature(function).bind(*parameters)
        except TypeError:
            raise TypeError(f"@app.{kind}: {name} must take ({', '.join(parameters)})") from None

        def open_hook(*arguments: object) -> Any:
            made: Any = function(*arguments)
            if inspect.isasyncgen(made):
                return asynccontextmanager(lambda: made)()
            return contextmanager(lambda: made)() if inspect.isgenerator(made) else made

        return cls(open_hook, is_async, inner.__module__, name)


@dataclass(eq=False)
class Hooks:
    """An app's handlers share one of these, so a hook also applies to those registered earlier."""

    module: str = ""  # the one that made the app
    codec: Codec | None = None
    lifespans: list[Hook] = field(default_factory=list)
    middleware: list[Hook] = field(default_factory=list)
    # What the app applies to the tasks that it submits, for the children of its durable functions.
    submit: list[SubmitHook] = field(default_factory=list)
    task_types: dict[str, TaskType] = field(default_factory=dict)

    @property
    def needs_loop(self) -> bool:
        """Whether async handlers must share one loop, since a lifespan opens things on it."""
        return any(hook.is_async for hook in self.lifespans)

    @property
    def names(self) -> set[str]:
        """What it holds, in a form that two processes can compare."""
        names = {hook.name for hook in (*self.lifespans, *self.middleware)}
        return names if self.codec is None else names | {"the codec"}


NO_HOOKS = Hooks()
