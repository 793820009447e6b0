"""Runs the `sh` blocks of a page under docs/, as a reader would in one terminal."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

from raftsched.local_cluster import free_port
from tests.processes.rig import ROOT, until

_HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]+)$|^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_PORT = re.compile(r"(?<=[: ])74(\d\d)\b")
_NODES = 10  # whose ports are 7400 to 7499


def blocks_of(page):
    """The heading, language and text of each code block."""
    heading = ""
    for title, language, block in _HEADING_OR_BLOCK.findall(page.read_text()):
        heading = title or heading
        if not title:
            yield heading, language, block


def file_named_in(block):
    """The file that a block is to be saved as, if its first line is a comment that names one."""
    named = re.match(r"# (\w+\.(?:py|yaml))\n", block)
    return named and named[1]


def installs(block):
    """Such a block is not run: it needs a network, and its URL is a placeholder."""
    return "pip install " in block


class Runbook:
    """The shell starts in `directory`, beside a copy of cluster/, and stops at the first failure.

    Ports 7400 to 7499 are moved to free ones. Leaving the `with` block ends the shell's jobs, and
    fails if the page has a block that was not run.
    """

    def __init__(self, directory, page=None):
        self.directory = directory
        self._first_port = free_port(_NODES)
        self._output = directory / "terminal.log"
        self._unrun = {}
        for heading, language, block in blocks_of(ROOT / "docs" / page) if page else ():
            if language == "sh":
                self._unrun[heading] = self._unrun.get(heading, "") + block

    def __enter__(self):
        shutil.copytree(ROOT / "cluster", self.directory / "cluster")
        for config in (self.directory / "cluster").glob("*.yaml"):
            config.write_text(self.localized(config.read_text()))
        programs, python = self.directory / "bin", shlex.quote(sys.executable)
        programs.mkdir()
        for name, command in {"python": python, "raftctl": f"{python} -m raftsched"}.items():
            (programs / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (programs / name).chmod(0o755)
        variables = {k: v for k, v in os.environ.items() if not k.startswith("RAFTSCHED_")} | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "RAFTSCHED_CONFIG": os.devnull,
            "RAFTSCHED_ENDPOINTS": self.localized("127.0.0.1:7400"),
        }
        with self._output.open("ab") as output:
            self._shell = subprocess.Popen(
                ["bash", "-euo", "pipefail"],
                cwd=self.directory,
                env=variables,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                text=True,
                start_new_session=True,
            )
        return self

    def __exit__(self, failure, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()
        assert failure or not self._unrun, f"sections that were not run: {list(self._unrun)}"

    def localized(self, text):
        """The text with the ports that this run uses."""
        return _PORT.sub(lambda port: str(self._first_port + int(port[1])), text)

    def run(self, heading):
        """Run the blocks under this heading, and return what was printed meanwhile."""
        return self.type(self._unrun.pop(heading))

    def type(self, commands):
        start, done = self._output.stat().st_size, self.directory / "done"
        done.unlink(missing_ok=True)
        # The commands must not read the rest of the script as their input.
        script = f"{{\n{self.localized(commands)}\n}} </dev/null\n: >{shlex.quote(str(done))}\n"
        self._shell.stdin.write(script)
        self._shell.stdin.flush()
        until(lambda: done.exists() or self._shell.poll() is not None, timeout_s=120)
        printed = self._output.read_bytes()[start:].decode(errors="replace")
        assert done.exists(), f"a command failed:\n{commands}\n{printed}"
        return printed
