"""Decides which of a workflow run's parameters become arguments of a step's handler."""

import difflib
from collections.abc import Collection, Mapping
from inspect import Parameter

import msgspec

from raftsched.worker.handler import AttemptFailed, Handler

# difflib rates `cuont` and `count` 0.8, and `min_size` and `max_size` 0.75.
_ALIKE = 0.8
_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


def with_params(
    handler: Handler, payload: Mapping[str, msgspec.Raw], params: Mapping[str, msgspec.Raw]
) -> dict[str, msgspec.Raw]:
    """Return the step's payload, plus the run's parameters for the arguments that it lacks."""
    members = {name: each for name, each in params.items() if handler.takes(name)} | dict(payload)
    _refuse_misspelling(handler, members, params)
    return members


def _refuse_misspelling(handler: Handler, given: Collection[str], params: Collection[str]) -> None:
    """Fail rather than run with a default that the caller meant to override.

    A parameter that no handler names is not wrong by itself: it may be for another app's step, or
    be read from the context. So only one that resembles an argument left without a value counts.
    """
    lacking = {
        name.lower(): name
        for name, parameter in handler.signature.parameters.items()
        if name not in given and parameter.kind not in _VARIADIC
    }
    if not lacking:
        return
    handlers = (handler, *handler.app_handlers.values())
    for name in params:
        if any(name in each.signature.parameters for each in handlers):
            continue
        if alike := difflib.get_close_matches(name.lower().replace("-", "_"), lacking, 1, _ALIKE):
            meant = lacking[alike[0]]
            raise AttemptFailed(
                f"the run has a parameter {name!r}, which no handler of this app names; did you"
                f" mean {meant!r}? If not, give {meant!r} a value too, in the run's parameters or"
                " the step's payload"
            )
