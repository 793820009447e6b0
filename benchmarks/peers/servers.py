"""Starts a fresh Postgres or Redis on loopback, set to sync every commit as raftsched does."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from raftsched.addresses import LOOPBACK
from raftsched.errors import FailedPrecondition

BUILD = Path(__file__).resolve().parents[2] / "build" / "bench"
START_S = 30

_READY = re.compile("ready to accept (read.only )?connections|HTTP listening", re.IGNORECASE)
_CONDA_PREFIX = BUILD / "servers"
# Each program's package, which has the same name in Debian and in conda-forge.
_PACKAGES = {"postgres": "postgresql", "redis-server": "redis-server"}


def locate(program: str) -> Path:
    """Find a server, or else install it from conda-forge."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    prefix = _CONDA_PREFIX / program
    npm = BUILD.glob(f"node_modules/@*/{program}-*/bin")
    places = os.pathsep.join(map(str, [*npm, *os.get_exec_path(), *debian, prefix / "bin"]))
    if found := shutil.which(program, path=places):
        return Path(found).resolve()
    if (package := _PACKAGES.get(program)) is None:
        raise FailedPrecondition(f"{program} is not installed; `make bench` gets it from npm")
    if not shutil.which("micromamba"):
        raise FailedPrecondition(
            f"{program} is not installed; install it (apt install {package}), or micromamba"
        )
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(prefix)]
    subprocess.run([*create, "--channel", "conda-forge", package], check=True, stdout=2)
    return prefix / "bin" / program


@contextmanager
def postgres(directory: Path, port: int, standbys: int = 0) -> Iterator[dict[str, int]]:
    """Run Postgres with its default settings, and yield its servers' process ids by name.

    Standbys take the ports after `port`. A commit waits until any one of them has synced it, so
    with two it is on a majority of three, as in raftsched.
    """
    program = locate("postgres")
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root.
    if user:
        directory.chmod(0o755)

    def start(name: str, own_port: int, prepare: Sequence[str], *settings: str) -> int:
        (data := directory / name).mkdir(mode=0o700)
        if user:
            shutil.chown(data, user)
        tool = [str(program.with_name(prepare[0])), *prepare[1:], "-D", str(data), "-U", "bench"]
        made = subprocess.run(tool, user=user, cwd=data, capture_output=True, text=True)
        if made.returncode:
            raise FailedPrecondition(f"{prepare[0]} failed: {made.stderr.strip()}")
        command = [str(program), "-D", str(data), "-h", LOOPBACK, "-p", str(own_port), "-k", ""]
        # SIGQUIT ends it at once, but lets it free its shared memory.
        started = server([*command, *settings], data.with_suffix(".log"), signal.SIGQUIT, user)
        return running.enter_context(started)

    with ExitStack() as running:
        initdb = ["initdb", "-A", "trust", "-E", "UTF8", "--no-locale"]
        quorum = ["-c", "synchronous_standby_names=ANY 1 (*)"] if standbys else []
        pids = {"server": start("primary", port, initdb, *quorum)}
        copy = ["pg_basebackup", "-h", LOOPBACK, "-p", str(port), "-R", "--checkpoint=fast"]
        for number in range(1, standbys + 1):
            pids[f"standby{number}"] = start(f"standby{number}", port + number, copy)
        yield pids


@contextmanager
def redis(directory: Path, port: int) -> Iterator[dict[str, int]]:
    """Run Redis, and yield its process id. It checks timeouts every 2 ms instead of every 100."""
    command = [str(locate("redis-server")), "--bind", LOOPBACK, "--port", str(port)]
    command += ["--save", "", "--appendonly", "yes", "--appendfsync", "always", "--hz", "500"]
    with server(command, directory / "redis.log", signal.SIGTERM) as pid:
        yield {"server": pid}


@contextmanager
def server(
    command: Sequence[str], log_path: Path, stop: signal.Signals, user: str | None = None
) -> Iterator[int]:
    """Run a server, and yield its process id once its log says that it is ready."""
    with (
        log_path.open("wb") as log,
        subprocess.Popen(
            command, stdout=log, stderr=log, cwd=log_path.parent, user=user
        ) as process,
    ):
        try:
            deadline_s = time.monotonic() + START_S
            while not _READY.search(said := log_path.read_text()):
                if process.poll() is not None or time.monotonic() > deadline_s:
                    raise FailedPrecondition(f"{command[0]} did not start: {said[-500:]}")
                time.sleep(0.02)
            yield process.pid
        finally:
            process.send_signal(stop)
