"""`raftctl serve`: reads a node's settings from flags, variables or a file, and runs it."""

import ipaddress
import os
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from raftsched.addresses import DEFAULT_PORT, LOOPBACK, MAX_PORT, Address
from raftsched.cli.common.config import read_yaml
from raftsched.errors import InvalidArgument
from raftsched.limits import MIB

_F = TypeVar("_F", bound=Callable[..., None])
MAX_PROCESSES = 64
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?")
_SETTINGS = (
    "data_dir",
    "processes",
    "listen",
    "peer_listen",
    "http_listen",
    "http_host",
    "http_origin",
    "log_format",
    "join",
    "advertise",
    "zone",
    "gateway_only",
    "health_listen",
    "tls_dir",
    "insecure",
    "min_free_mib",
    "if_removed",
)


def _load_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    """Loads --config as click's defaults, so that flags and variables override it."""
    if path is None:
        return
    content = read_yaml(path) or {}
    if not isinstance(content, dict):
        raise InvalidArgument(f"{path} must hold lines of the form `setting: value`")
    context.default_map = {}
    for name, value in content.items():
        setting = str(name).replace("-", "_")
        if setting not in _SETTINGS:
            raise InvalidArgument(f"{path}: {name!r} is not one of {', '.join(_SETTINGS)}")
        if value is not None:
            values = value if isinstance(value, list) else [value]
            text = ",".join(map(str, values))
            # Keep a path's bytes as the file has them, even if the locale cannot encode them.
            is_path = setting in ("data_dir", "tls_dir")
            context.default_map[setting] = os.fsdecode(text.encode()) if is_path else text


def _setting(flag: str, **traits: Any) -> Callable[[_F], _F]:
    return click.option(flag, envvar=f"RAFTSCHED_{flag[2:].upper().replace('-', '_')}", **traits)


@click.command()
@_setting(
    "--data-dir",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the node keeps everything. It is made if it is missing.",
)
@click.option(
    "--processes",
    # Not RAFTSCHED_PROCESSES, which would seem to be meant for workers too.
    envvar="RAFTSCHED_NODE_PROCESSES",
    type=click.IntRange(1, MAX_PROCESSES),
    default=1,
    show_default=True,
    metavar="N",
    help="Run this many nodes, to use as many cores. They share the directory and the address.",
)
@_setting(
    "--listen",
    metavar="HOST:PORT",
    default=f"{LOOPBACK}:{DEFAULT_PORT}",
    show_default=True,
    help="For clients and workers.",
)
@_setting("--peer-listen", metavar="HOST:PORT", help="For other nodes. Default: the next port.")
@_setting(
    "--http-listen",
    metavar="HOST:PORT",
    help="For the HTTP API, dashboard, metrics and probes. Default: two ports on.",
)
@_setting(
    "--http-host",
    metavar="NAME,...",
    help="Further names by which that is reached without TLS.",
)
@_setting(
    "--http-origin",
    metavar="URL,...",
    help="Sites whose pages may call the HTTP API, such as https://app.example.com.",
)
@_setting("--log-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
@_setting("--join", metavar="PEER,...", help="Other nodes' peer addresses; its own may be listed.")
@_setting("--advertise", metavar="HOST", help="The host by which others reach this node.")
@_setting("--zone", help="Its failure domain. Default: the host name.")
@_setting("--gateway-only", is_flag=True, help="Serve calls, but never hold data.")
@_setting("--health-listen", metavar="HOST:PORT", help="Serve health checks here too, without TLS.")
@_setting(
    "--tls-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="What `raftctl cert node` made. Turns on TLS, and has every call need a token.",
)
@_setting("--insecure", is_flag=True, help="Listen beyond loopback without TLS and tokens.")
@_setting(
    "--min-free-mib",
    type=click.IntRange(0),
    metavar="N",
    help="Refuse new work with less disk free. Default: 1024, or a tenth of a small disk.",
)
@_setting(
    "--if-removed",
    type=click.Choice(["fail", "exit", "idle"]),
    default="fail",
    show_default=True,
    help="If it is started after its removal: exit with 1, exit with 0, or stay up and not ready.",
)
@click.option(
    "--config",
    envvar="RAFTSCHED_NODE_CONFIG",
    type=click.Path(dir_okay=False, path_type=Path),
    is_eager=True,
    expose_value=False,
    callback=_load_config,
    help="A YAML file with any of the settings above.",
)
@click.option("--supervised", is_flag=True, help="Stop when standard input closes.")
def serve(
    data_dir: Path,
    processes: int,
    listen: str,
    peer_listen: str | None,
    http_listen: str | None,
    http_host: str | None,
    http_origin: str | None,
    log_format: str,
    join: str | None,
    advertise: str | None,
    zone: str | None,
    gateway_only: bool,
    health_listen: str | None,
    tls_dir: Path | None,
    insecure: bool,
    min_free_mib: int | None,
    if_removed: str,
    supervised: bool,
) -> None:
    """Run one node, or several with --processes, until SIGTERM or Ctrl-C."""
    public = Address.parse(listen, "--listen")
    internal = _beside(public, 1, peer_listen, "--peer-listen")
    if internal == public:
        raise InvalidArgument(f"--peer-listen must differ from --listen; both are {public}")
    http = _beside(public, 2, http_listen, "--http-listen")
    if http in (public, internal):
        raise InvalidArgument(f"--http-listen needs a port of its own; got {http}")
    peers = tuple(Address.parse(peer, "--join") for peer in (join or "").replace(",", " ").split())
    probed = Address.parse(health_listen, "--health-listen") if health_listen else None
    if probed and probed.port in (public.port, internal.port, http.port):
        raise InvalidArgument(f"--health-listen needs a port of its own; got {probed}")
    if tls_dir and insecure:
        raise InvalidArgument("--tls-dir and --insecure exclude each other")
    for exposed in (each for each in (public, internal, http) if not each.is_loopback):
        if not (tls_dir or insecure):
            raise InvalidArgument(
                f"{exposed} is not on loopback, so the node needs TLS and tokens: give --tls-dir"
                " (see `raftctl cert`), or --insecure to let whoever reaches it do anything"
            )
    address, peer_address = _advertised(public, advertise), _advertised(internal, advertise)

    try:
        os.fsencode(data_dir).decode()
    except UnicodeError:
        raise InvalidArgument(f"--data-dir must be in UTF-8; got {str(data_dir)!a}") from None

    from raftsched.server import ServerConfig
    from raftsched.service.supervisor import run

    zone = zone or socket.gethostname()
    data_dir = data_dir.expanduser()  # No shell has expanded a path from the config file.
    run(
        ServerConfig(
            data_dir,
            public,
            internal,
            address,
            peer_address,
            zone,
            peers,
            supervised,
            gateway_only=gateway_only,
            health_listen=probed,
            tls_dir=tls_dir and tls_dir.expanduser(),
            insecure=insecure,
            http_listen=http,
            http_hosts=tuple((http_host or "").replace(",", " ").split()),
            http_origins=tuple(map(_origin, (http_origin or "").replace(",", " ").split())),
            if_removed=if_removed,
            log_as_json=log_format == "json",
            min_free_bytes=None if min_free_mib is None else min_free_mib * MIB,
        ),
        processes,
    )


def _origin(given: str) -> str:
    """An origin as a browser writes it: in lower case, and without its scheme's usual port."""
    if not (found := _ORIGIN.fullmatch(given.lower())):
        raise InvalidArgument(
            "--http-origin takes a scheme, a host and perhaps a port, such as"
            f" https://app.example.com, with no path or wildcard; got {given!r}"
        )
    scheme, host, port = found.groups("")
    is_usual = (scheme, port) in (("http", ":80"), ("https", ":443"))
    return f"{scheme}://{host}{'' if is_usual else port}"


def _beside(public: Address, ports_on: int, given: str | None, flag: str) -> Address:
    """The given address, or else the public one with `ports_on` added to its port."""
    if not given and public.port + ports_on > MAX_PORT:
        raise InvalidArgument(f"--listen: no port follows {MAX_PORT}, so give {flag} too")
    return Address.parse(given or str(public._replace(port=public.port + ports_on)), flag)


def _advertised(listening: Address, host: str | None) -> Address:
    if host:
        with suppress(ValueError):
            return Address(str(ipaddress.ip_address(host.strip("[]"))), listening.port)
        if ":" in host:
            raise InvalidArgument(f"--advertise must be a host without a port; got {host!r}")
        return Address(host, listening.port)
    if listening.host in ("0.0.0.0", "::"):
        return Address(socket.gethostname(), listening.port)
    return listening
