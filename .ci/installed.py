"""Run by check-install, with the Python of an installation."""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from urllib.request import urlopen

import raftsched
from raftsched.local_cluster import LocalCluster

assert Path(raftsched.__file__).is_relative_to(sys.prefix)
for shipped in "py.typed", "v1/task_service.proto", "v1/task_pb2.pyi":
    assert files("raftsched").joinpath(shipped).is_file(), shipped

MANIFEST = """
schedules:
  - {name: often, cron: "* * * * * *", tz: Europe/Paris, task: {type: double, payload: {n: 1}}}
"""

with tempfile.TemporaryDirectory() as scratch, LocalCluster(Path(scratch), nodes=3) as cluster:

    def raftctl(*arguments, stdin=None):
        command = [Path(sys.prefix, "bin", "raftctl"), *arguments]
        options = ["--endpoints", cluster.endpoints, "-o", "json"]
        return json.loads(subprocess.check_output(command + options, input=stdin, text=True))

    app = raftsched.App(cluster.endpoints)
    app.task(name="double")(lambda n: 2 * n)
    raftctl("apply", "-f", "-", stdin=MANIFEST)
    raftctl("cert", "ca", Path(scratch, "ca"))
    raftctl(
        "cert", "node", Path(scratch, "tls"), "--ca", Path(scratch, "ca"), "--host", "localhost"
    )
    for page in "/", "/schedules", "/static/style.css", "/metrics":
        assert urlopen(cluster.nodes[0].dashboard_url + page).read()
    with raftsched.Worker(app):
        raftctl("task", "submit", "double", "--payload", '{"n": 21}', "--in", "2s", "--id", "t")
        cluster.busiest_leader().kill()
        assert raftctl("task", "wait", "t", "--timeout", "60s")["result"] == 42
        assert raftctl("schedule", "runs", "often")

used = ", ".join(f"{name} {version(name)}" for name in ("grpcio", "protobuf", "msgspec"))
print(f"works on Python {sys.version.split()[0]}, {used}")
