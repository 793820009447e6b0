import os
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.regions.network import TUN


@pytest.mark.skipif(
    not (os.access(TUN, os.W_OK) and shutil.which("ip")), reason="needs TUN devices and iproute2"
)
def test_nodes_in_namespaces_are_as_far_apart_as_asked():
    command = [sys.executable, "-m", "benchmarks.regions", "10", "30", "30"]
    said = subprocess.run(
        [*command, "--scale=0.001", "--rounds=0"], capture_output=True, text=True, check=True
    ).stderr

    def figures(name):
        return [float(each.replace(",", "")) for each in re.findall(rf"\b{name}=([\d,.]+)", said)]

    assert figures("node2_ms")[0] >= 10 and figures("node3_ms")[0] >= 30
    assert figures("call_p50_ms")[0] >= 10
    assert figures("missing") == figures("early") == [0] * 4
