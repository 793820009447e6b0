"""The arguments that the harness gives its child processes, and the text it seeks in their logs."""

from msgspec import Struct

# With a Raft log this short, trims and checkpoints happen within seconds.
LOG_ENTRIES = 128
LEASE_S = 2.0
DIRECTORY_VARIABLE = "JEPSEN_DIRECTORY"

SERVING = " serving "
CRASHING = "crashing at"
REFUSING = "refusing to run:"


class NodeArguments(Struct):
    name: str
    data_dir: str
    controls: str
    address: str
    peer: str
    join: list[str]
    proxies: dict[str, str]  # For each peer address, the proxy to connect to instead.
    tls_dir: str | None = None


class WorkerArguments(Struct):
    name: str
    apps: list[str]  # Each is MODULE:ATTRIBUTE.
    concurrency: int
