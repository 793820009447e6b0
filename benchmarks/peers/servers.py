"""Starts a fresh Postgres or Redis on loopback, set to sync every commit as raftsched does."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from raftsched.addresses import LOOPBACK
from raftsched.errors import FailedPrecondition

BUILD = Path(__file__).resolve().parents[2] / "build" / "bench"
START_S = 30

_CONDA_PREFIX = BUILD / "servers"
# Each program's package, which has the same name in Debian and in conda-forge.
_PACKAGES = {"postgres": "postgresql", "redis-server": "redis-server"}


def locate(program: str) -> Path:
    """Find a server, or else install it from conda-forge."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    prefix = _CONDA_PREFIX / program
    places = os.pathsep.join(map(str, [*os.get_exec_path(), *debian, prefix / "bin"]))
    if found := shutil.which(program, path=places):
        return Path(found).resolve()
    package = _PACKAGES[program]
    if not shutil.which("micromamba"):
        raise FailedPrecondition(
            f"{program} is not installed; install it (apt install {package}), or micromamba"
        )
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)]
    subprocess.run([*create, "--channel", "conda-forge", package], check=True, stdout=2)
    return prefix / "bin" / program


@contextmanager
def postgres(directory: Path, port: int) -> Iterator[int]:
    """Run Postgres with its default settings, and yield its process id."""
    program, data = locate("postgres"), directory / "postgres"
    data.mkdir()
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root.
    if user:
        directory.chmod(0o755)
        shutil.chown(data, user)
    initdb = [str(program.with_name("initdb")), "-D", str(data), "-U", "bench", "-A", "trust"]
    initdb += ["-E", "UTF8", "--no-locale"]
    made = subprocess.run(initdb, user=user, cwd=data, capture_output=True, text=True)
    if made.returncode:
        raise FailedPrecondition(f"initdb failed: {made.stderr.strip()}")
    command = [str(program), "-D", str(data), "-h", LOOPBACK, "-p", str(port), "-k", ""]
    # SIGQUIT ends it at once, but lets it free its shared memory.
    with _server(command, directory, signal.SIGQUIT, user) as pid:
        yield pid


@contextmanager
def redis(directory: Path, port: int) -> Iterator[int]:
    """Run Redis, and yield its process id. It checks timeouts every 2 ms instead of every 100."""
    command = [str(locate("redis-server")), "--bind", LOOPBACK, "--port", str(port)]
    command += ["--save", "", "--appendonly", "yes", "--appendfsync", "always", "--hz", "500"]
    with _server(command, directory, signal.SIGTERM) as pid:
        yield pid


@contextmanager
def _server(
    command: Sequence[str], directory: Path, stop: signal.Signals, user: str | None = None
) -> Iterator[int]:
    log_path = directory / "server.log"
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=directory, user=user) as server,
    ):
        try:
            deadline_s = time.monotonic() + START_S
            while "ready to accept connections" not in (said := log_path.read_text()).lower():
                if server.poll() is not None or time.monotonic() > deadline_s:
                    raise FailedPrecondition(f"{command[0]} did not start: {said[-500:]}")
                time.sleep(0.02)
            yield server.pid
        finally:
            server.send_signal(stop)
