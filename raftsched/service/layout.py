"""Gives each process of a service its own directory and ports, and checks that it may have them."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random

from raftsched.addresses import MAX_PORT, PORT_SPACING, Address
from raftsched.errors import FailedPrecondition, InvalidArgument, RaftschedError, error_from
from raftsched.node.identity import Identity, load_identity, node_name
from raftsched.server import ServerConfig, Sharing
from raftsched.storage.data_directory import DataDirectory

# With the default ports, 7400 to 7403 are taken, so these give the first process 7404 and 7405.
_OWN_GRPC_OFFSET = 4
_OWN_HTTP_OFFSET = 3


def configs_of(service: ServerConfig, processes: int) -> list[ServerConfig]:
    """The settings of each process. The first has the directory and peer port of a lone node."""

    def spaced(first: Address, offset: int = 0) -> tuple[Address, ...]:
        ports = [first.port + offset + PORT_SPACING * index for index in range(processes)]
        if ports[-1] > MAX_PORT:
            raise InvalidArgument(f"--processes {processes} needs ports past {MAX_PORT}")
        return tuple(first._replace(port=port) for port in ports)

    peer_addresses = spaced(service.peer_address)
    http_ports = spaced(service.http_listen, _OWN_HTTP_OFFSET) if service.http_listen else ()
    own_ports = spaced(service.listen, _OWN_GRPC_OFFSET)
    return [
        replace(
            service,
            data_dir=_directory_of(service.data_dir, index + 1),
            peer_listen=spaced(service.peer_listen)[index],
            address=service.address._replace(port=own_ports[index].port),
            peer_address=peer_addresses[index],
            join=tuple(dict.fromkeys((*service.join, *peer_addresses))),
            sharing=Sharing(index + 1, own_ports[index], http_ports, peer_addresses),
            # The supervisor sees to these two, for the service as a whole.
            supervised=False,
            if_removed="fail",
        )
        for index in range(processes)
    ]


@contextmanager
def claiming_ports(configs: list[ServerConfig]) -> Iterator[None]:
    """Checks that the service's ports are free, and keeps other services off them meanwhile.

    The processes bind with SO_REUSEPORT, which would also let in another service that starts at the
    same moment. So each service first binds the same ports for UDP, which only one can do.
    """
    first = configs[0]
    shared = [
        (first.listen, "--listen"),
        (first.http_listen, "--http-listen"),
        (first.health_listen, "--health-listen"),
    ]
    ports = [(address, flag) for address, flag in shared if address]
    for config in configs:
        assert config.sharing is not None
        own = config.peer_listen, config.sharing.own_listen, config.sharing.own_http_listen
        ports += [(address, f"process {config.sharing.number}") for address in own if address]
    users: dict[int, str] = {}
    for address, user in ports:
        if address.port in users:
            raise InvalidArgument(
                f"{users[address.port]} and {user} would both use port {address.port}"
            )
        users[address.port] = user
    with ExitStack() as claims:
        for address, user in ports:
            address.check_free(user)
            claim = claims.enter_context(socket.socket(address.family, socket.SOCK_DGRAM))
            try:
                claim.bind(address)
            except OSError as error:
                raise FailedPrecondition(
                    f"{user}: cannot listen on {address}: {error.strerror}"
                ) from None
        yield


def check_directories(data_dir: Path, processes: int) -> None:
    """Refuses to run too few processes for the members that the directory holds.

    It also refuses a directory that is in use, before a new process could join the cluster from it.
    """
    suffixes = (path.name.removeprefix("process-") for path in data_dir.glob("process-*/"))
    numbers = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    if processes == 1 and not numbers:
        return
    surplus = {n: _identity_of(data_dir, n) for n in numbers if n > processes}
    # A node that was down when it was removed does not know that, but the others do.
    kept = [1, *(n for n in numbers if surplus and n <= processes)]
    known = [*(_identity_of(data_dir, n) for n in kept), *surplus.values()]
    removed = {n for each in known if each and each.cluster_map for n in each.cluster_map.removed}
    members = {
        number: node_name(each.node)
        for number, each in surplus.items()
        if each and each.cluster_map and each.node in each.cluster_map.nodes
        if not (each.is_removed or each.node in removed)
    }
    if members:
        raise FailedPrecondition(
            f"{data_dir} holds the data of {max(members)} processes, so start it with --processes"
            f" {max(members)}; to go down to {processes}, then run `raftctl node remove` for"
            f" {', '.join(members.values())}"
        )


def about_process(number: int, error: RaftschedError) -> RaftschedError:
    """Says whose error it is, so that advice to empty a directory costs no other's data."""
    files = "all but the process-N folders" if number == 1 else f"the folder process-{number}"
    message = f"process {number}, whose data directory is {files}: {error.message}"
    return error_from(error.code, error.reason, message)


def _directory_of(data_dir: Path, number: int) -> Path:
    return data_dir if number == 1 else data_dir / f"process-{number}"


def _identity_of(data_dir: Path, number: int) -> Identity | None:
    with closing(DataDirectory(_directory_of(data_dir, number))) as disk:
        try:
            return load_identity(disk, Random()) if disk.read_identity() else None
        except FailedPrecondition as error:
            raise about_process(number, error) from None
