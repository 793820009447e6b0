"""docs/splitting.md, from top to bottom."""

import json
from urllib.request import urlopen

from tests.docs.runbook import Runbook


def test_the_pages_commands_split_a_cluster(tmp_path):
    with Runbook(tmp_path, "splitting.md") as book:
        book.type("raftctl serve --data-dir node --listen :7400 2>node.log &")
        book.type("raftctl cluster init --call-timeout 1m")
        assert "Splits: for new nodes, and above 4 GiB." in book.run("Automatic splits")
        assert "6 partitions would be added" in book.run("Split by hand")
        status = json.loads(book.type("raftctl cluster status -o json"))
        assert (len(status["partitions"]), status["policy"]["auto_split"]) == (13, False)
        with urlopen(book.localized("http://127.0.0.1:7402/cluster")) as response:
            page = response.read().decode()
        assert "Partition 13" in page and "0 Bytes" in page
