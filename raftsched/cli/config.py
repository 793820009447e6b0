"""raftctl's own config file."""

import os
from pathlib import Path
from typing import Any

import click

from raftsched.errors import InvalidArgument


def read_yaml(path: Path) -> Any:
    """YAML 1.2, in which `no` and `12:30` are text and a repeated key is an error."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    try:
        return YAML(typ="safe", pure=True).load(path.read_bytes())
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1
        raise InvalidArgument(f"{path}, line {line}: {error.problem}") from None
    except (YAMLError, ValueError) as error:
        raise InvalidArgument(f"{path}: {str(error).splitlines()[0]}") from None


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
        config = msgspec.convert(read_yaml(path) or {}, Config)
    except msgspec.ValidationError as error:
        known = ", ".join(Config.__struct_fields__)
        raise InvalidArgument(f"{path}: {error}; it holds {known}") from None
    if isinstance(config.endpoints, list):
        config.endpoints = ",".join(config.endpoints)
    return {name: value for name, value in msgspec.structs.asdict(config).items() if value}
