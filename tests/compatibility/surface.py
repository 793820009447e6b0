"""What programs and stored data rely on, one fact a line.

`make freeze` adds today's facts to the files in released/. It never takes one out.
"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path
from typing import is_typeddict

import click

import raftsched
from raftsched.cli import main
from tests.compatibility.formats import fact_of, formats

RELEASED = Path(__file__).with_name("released")
# Public only to other modules of the package.
INTERNAL = re.compile(
    r".*\.(of|default_reason|REASON_PREFIX)|Context\.(open_notes|notes|leased|cancel|on_cancel)"
    r"|(Context|Submitter|TaskFunction|BatchFunction|Task|testing\.FakeContext) (requires|takes) .*"
)


def python():
    for prefix, module in ("", raftsched), ("testing.", raftsched.testing):
        for name in module.__all__:
            facts = _describe(prefix + name, getattr(module, name))
            yield from (
                f for f in facts if not (INTERNAL.fullmatch(f) or INTERNAL.fullmatch(f.split()[0]))
            )


def _describe(name, thing):
    yield name
    if is_typeddict(thing):
        yield from (f"{name}[{key}]" for key in thing.__annotations__)
    elif isinstance(thing, enum.EnumType):
        yield from (f"{name}.{each.name} = {each.value}" for each in thing)
    elif inspect.isclass(thing):
        yield from _members(name, thing)
    elif inspect.isfunction(thing):
        yield from _parameters(name, thing)


def _members(name, kind):
    is_record = dataclasses.is_dataclass(kind)
    if is_record:
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    if inspect.isfunction(kind.__init__) and (name.startswith(("New", "Step")) or not is_record):
        yield from _parameters(name, kind.__init__)
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-2])
    for base in (each for each in kind.__mro__ if each.__module__.startswith("raftsched")):
        for member in (each for each in vars(base) if not each.startswith("_")):
            yield from _describe(f"{name}.{member}", vars(base)[member])


def _parameters(name, function):
    """A new required parameter is a break, so the required ones are one fact."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    facts = [f"requires ({', '.join(p.name for p in named if p.default is p.empty)})"]
    for place, each in enumerate(named):
        facts.append(f"takes {each.name}" + f" at {place}" * (each.kind is not each.KEYWORD_ONLY))
    for each in parameters:
        for options in filter(is_typeddict, getattr(each.annotation, "__args__", ())):
            facts += [f"takes {key}" for key in options.__annotations__]
    yield from (f"{name} {fact}" for fact in facts)


def command_line(command=main, path="raftctl"):
    context = click.Context(command)
    required = [each.name for each in command.params if each.required]
    yield f"{path} requires ({', '.join(required)})"
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for each in command.params:
        # A script relies on an argument's place, and never sees its name.
        place = [f"argument {arguments.index(each) + 1}"] if each in arguments else []
        for flag in place or [*each.opts, *each.secondary_opts]:
            yield f"{path} {flag}"
            yield from (f"{path} {flag} {choice}" for choice in getattr(each.type, "choices", ()))
        if each.envvar:
            yield f"{path} ${each.envvar}"
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from command_line(command.get_command(context, name), f"{path} {name}")


SURFACES = {"python": python, "raftctl": command_line, "formats": formats}


def released(name):
    return set((RELEASED / f"{name}.txt").read_text().splitlines())


def relaxed(lines, current):
    """The lines that list required parameters, where fewer of them are required now."""
    today = {name: needed for _, name, needed in _requirements(current)}
    return {
        line
        for line, name, needed in _requirements(lines)
        if name in today and today[name] < needed
    }


def _requirements(lines):
    found = (re.fullmatch(r"(.+) requires \((.*)\)", line) for line in lines)
    return [(each[0], each[1], set(re.findall(r"\w+", each[2]))) for each in found if each]


if __name__ == "__main__":
    for name, describe in SURFACES.items():
        # Today's lines come last, so that a field that was renamed is listed by its new name.
        lines = {fact_of(line): line for line in [*released(name), *describe()]}
        (RELEASED / f"{name}.txt").write_text("".join(f"{lines[fact]}\n" for fact in sorted(lines)))
