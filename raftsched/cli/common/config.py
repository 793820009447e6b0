"""Reads the YAML config files of raftctl and of `raftctl serve`."""

import os
from pathlib import Path

import click

from raftsched.errors import InvalidArgument

# Only these may be blank: the cluster refuses a missing token, and a blank `join` is an empty list.
# Any other blank, as from a template's unset variable, would silently choose the default.
_MAY_BE_BLANK = {"token", "join"}


def read_yaml(path: Path) -> dict[str, str | list[str]]:
    """Reads a file of settings. Each value is text as it was typed, or a list of such."""
    from ruamel.yaml.nodes import MappingNode, SequenceNode

    from raftsched.cli.parsers.yaml_values import is_blank, is_null, text_of, text_yaml, yaml_errors

    try:
        content = path.read_bytes()
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    with yaml_errors(str(path), content):
        if (root := text_yaml().compose(content)) is None or is_null(root):
            return {}
        if not isinstance(root, MappingNode):
            raise InvalidArgument(f"{path} must hold lines of the form `setting: value`")
        settings: dict[str, str | list[str]] = {}
        for key, value in root.value:
            try:
                name = text_of(key).replace("-", "_")
                if name in settings:
                    raise ValueError(f"found duplicate key {name}")
                if is_blank(value) and name not in _MAY_BE_BLANK:
                    raise ValueError(f"{name} has no value; give one, or leave the key out")
                if isinstance(value, SequenceNode):
                    settings[name] = [text_of(item) for item in value.value]
                elif isinstance(value, MappingNode):
                    raise ValueError(f"{name} must be a single value; quote one that has {{ in it")
                elif not is_null(value):
                    settings[name] = text_of(value)
            except ValueError as error:
                line = key.start_mark.line + 1
                raise InvalidArgument(f"{path}, line {line}: {error}") from None
    return settings


def read_config(path: Path | None) -> dict[str, str]:
    """Read the named file, else that of RAFTSCHED_CONFIG, else the user's own if there is one."""
    if path is None and (variable := os.environ.get("RAFTSCHED_CONFIG")):
        path = Path(variable)
    if path is None:
        path = Path(click.get_app_dir("raftsched"), "config.yaml")
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises in an unreadable home.
            return {}
    import msgspec

    class Config(msgspec.Struct, forbid_unknown_fields=True):
        endpoints: str | list[str] | None = None
        tenant: str | None = None
        token: str | None = None
        tls_ca: str | None = None
        operator_cert: str | None = None

    try:
        config = msgspec.convert(read_yaml(path), Config)
    except msgspec.ValidationError as error:
        known = ", ".join(Config.__struct_fields__)
        raise InvalidArgument(f"{path}: {error}; it holds {known}") from None
    if isinstance(config.endpoints, list):
        config.endpoints = ",".join(config.endpoints)
    return {name: value for name, value in msgspec.structs.asdict(config).items() if value}
