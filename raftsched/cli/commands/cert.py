"""`raftctl cert`: makes, renews and shows certificates. It works on files, without a cluster."""

import getpass
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import click
from cryptography import x509

from raftsched import limits
from raftsched.certificates import files
from raftsched.certificates.authority import Authority
from raftsched.certificates.bundle import Holder, holder_of, hosts_of, name_of
from raftsched.cli.common.invocation import Group, Invocation, pass_invocation
from raftsched.cli.common.output import format_duration, note, print_fields, print_json
from raftsched.cli.common.parameters import DURATION
from raftsched.errors import AlreadyExists, InvalidArgument

_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_directory = click.argument("directory", type=_DIRECTORY)
_authority = click.option(
    "--ca", required=True, type=_DIRECTORY, help="The directory that `cert ca` made."
)


def _lifetime(default_us: int) -> Callable[[Any], Any]:
    def check(_: click.Context, __: click.Parameter, lifetime: timedelta) -> timedelta:
        if not timedelta(seconds=1) <= lifetime <= timedelta(microseconds=limits.MAX_DURATION_US):
            raise click.BadParameter("it must be from 1 second to 100 years")
        return lifetime

    return click.option(
        "--lifetime",
        type=DURATION,
        default=format_duration(timedelta(microseconds=default_us)),
        show_default=True,
        callback=check,
        help="How long it is valid.",
    )


@click.group(cls=Group)
def cert() -> None:
    """Make and renew certificates."""


@cert.command()
@_directory
@_lifetime(limits.DEFAULT_AUTHORITY_LIFETIME_US)
@pass_invocation
def ca(invocation: Invocation, directory: Path, lifetime: timedelta) -> None:
    """Make a cluster's certificate authority: ca.crt for clients, and ca.key to lock away."""
    _refuse_to_overwrite(directory, files.AUTHORITIES)
    authority = Authority.create(datetime.now(UTC), lifetime)
    authority.write(directory)
    _describe(authority.certificate, invocation.json)


@cert.command()
@_directory
@_authority
@click.option(
    "--host",
    "hosts",
    required=True,
    multiple=True,
    help="A name or address by which clients reach the node. Repeat it for each.",
)
@_lifetime(limits.DEFAULT_CERTIFICATE_LIFETIME_US)
@pass_invocation
def node(
    invocation: Invocation, directory: Path, ca: Path, hosts: tuple[str, ...], lifetime: timedelta
) -> None:
    """Make a directory for `serve --tls-dir`."""
    _refuse_to_overwrite(directory)
    listed = " ".join(hosts).replace(",", " ").split()
    if not listed:
        raise InvalidArgument("--host must not be empty")
    _issue(invocation, directory, ca, Holder.NODE, "raftsched node", listed, lifetime)


@cert.command()
@_directory
@_authority
@click.option("--name", default=getpass.getuser, help="For the audit log. Default: your login.")
@_lifetime(limits.DEFAULT_CERTIFICATE_LIFETIME_US)
@pass_invocation
def operator(
    invocation: Invocation, directory: Path, ca: Path, name: str, lifetime: timedelta
) -> None:
    """Make a directory for --operator-cert. Its holder is an admin, and needs no token."""
    _refuse_to_overwrite(directory)
    _issue(invocation, directory, ca, Holder.OPERATOR, name, [], lifetime)


@cert.command()
@_directory
@_authority
@_lifetime(limits.DEFAULT_CERTIFICATE_LIFETIME_US)
@pass_invocation
def renew(invocation: Invocation, directory: Path, ca: Path, lifetime: timedelta) -> None:
    """Replace a node's or an operator's certificate and key. A running node takes them up."""
    old = files.read_certificates(directory / files.CERTIFICATE)[0]
    if (holder := holder_of(old)) is None:
        raise InvalidArgument(f"{directory / files.CERTIFICATE} is no node's and no operator's")
    _issue(invocation, directory, ca, holder, name_of(old), hosts_of(old), lifetime)


@cert.command()
@click.argument("path", type=click.Path(path_type=Path))
@pass_invocation
def show(invocation: Invocation, path: Path) -> None:
    """Describe a certificate, given its file or directory."""
    if path.is_dir():
        path /= files.CERTIFICATE if (path / files.CERTIFICATE).exists() else files.AUTHORITIES
    _describe(files.read_certificates(path)[0], invocation.json)


def _refuse_to_overwrite(directory: Path, *others: str) -> None:
    """Refuses a directory that already holds a key.

    That includes the authority's key, since a node's directory is copied to the node's machine.
    """
    for name in (files.KEY, files.AUTHORITY_KEY, *others):
        if (directory / name).exists():
            advice = ", or use `cert renew`" if name == files.KEY else ""
            raise AlreadyExists(f"{directory / name} exists; name another directory{advice}")


def _issue(
    invocation: Invocation,
    directory: Path,
    ca: Path,
    holder: Holder,
    name: str,
    hosts: list[str],
    lifetime: timedelta,
) -> None:
    authority = Authority.read(ca)
    bundle = authority.issue(holder, name, hosts, datetime.now(UTC), lifetime)
    # Keep the authorities that the directory already trusts, which are needed during a rotation.
    if (path := directory / files.AUTHORITIES).exists():
        trusted = dict.fromkeys([*files.read_certificates(path), authority.certificate])
        bundle = replace(bundle, authorities=list(trusted))
    bundle.write(directory)
    if others := [name_of(each) for each in bundle.authorities if each != authority.certificate]:
        note(f"{path} also trusts {', '.join(others)}. Take an authority out once it is unused.")
    _describe(bundle.chain[0], invocation.json)


def _describe(certificate: x509.Certificate, as_json: bool) -> None:
    is_authority = certificate.subject == certificate.issuer
    described = {
        "kind": str(holder_of(certificate) or ("authority" if is_authority else "other")),
        "name": name_of(certificate),
        "hosts": hosts_of(certificate),
        "issuer": certificate.issuer.rfc4514_string(),
        "expire_time": certificate.not_valid_after_utc,
    }
    if as_json:
        print_json(described)
    else:
        headings = "Kind", "Name", "Hosts", "Issuer", "Expires"
        print_fields(dict(zip(headings, described.values(), strict=True)))
