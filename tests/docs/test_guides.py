"""The code blocks and links of the pages that have no test of their own."""

import re
import shlex

import pytest

from tests.docs.runbook import Runbook, blocks_of, file_named_in, installs
from tests.docs.test_walkthroughs import WALKTHROUGHS
from tests.processes.rig import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("*/README.md")])
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]
# What each page's blocks must print, in this order.
GUIDES = {
    "README.md": ["examples.demo", "pytest", "reminded user 7"],
    "docs/batches.md": ["5 words"],
    "docs/codecs.md": ["0002", "$raftsched.encoded", "5000000 letters"],
    "docs/cron.md": ["09:00", "2030-01-25T12:00:00Z", "2030-01-15T08:00:00Z"],
    "docs/durable-functions.md": ["['ab-0', 'ab-1']"],
    "docs/fairness.md": ["100/s", "reminded 1", "reminded 2"],
    "docs/guides/deploy-workers.md": ["writing page 2"],
    "docs/guides/handle-an-incident.md": [
        "ConnectionError: the bank refused order *",
        "ada~~order-4",
        "Would replay 3 dead letters",
        "Replayed 3 dead letters",
        "SUCCEEDED",
        "Purged 1 dead letter",
    ],
    "docs/guides/run-a-payroll.md": [
        "Fri 2030-11-22 09:00",
        "Tue 2030-12-24 09:00",
        "paid 2030-12",
    ],
    "docs/guides/use-with-fastapi.md": ["hello, Ada"],
    "docs/hooks.md": ["5 for request r-17"],
    "docs/http.md": ["STATE_SCHEDULED", '{"user_id":7}', "remind-7", "did you mean maxAttempts?"],
    "docs/monitoring.md": ["no worker", "No line has that text", "pager", "would be created"],
    "docs/ordering.md": ["it is behind alice~~1", "would be updated"],
    "docs/python.md": ["sent to 7"],
    "docs/raftctl.md": ["remind-7", "SCHEDULED", "Submitted 1", "Submitted 1"],
    "docs/schedules.md": ["weekly-report", "backup", "weekly-report"],
    "docs/tasks.md": ["Replayed 0", "Purged 0"],
    "docs/tenants.md": ["100/s", "day,tenant", "would be updated"],
    "docs/workers.md": ["reminded 7 on attempt 1", "Filesystem", '"status":200'],
    "docs/workflows.md": ["billing", "january"],
}
TESTED_APART = {
    "docs/operations.md",
    "docs/recovery.md",
    "docs/security.md",
    "docs/splitting.md",
    "jepsen/README.md",
}
RUNNABLE = {"sh", "python", "yaml", "csv", "jsonl"}

SET_UP = f"""
make() {{ command make --no-print-directory --dry-run -C {shlex.quote(str(ROOT))} "$@"; }}
raftctl serve --data-dir node --listen :7400 2>node.log &
raftctl cluster init --partitions 2 --call-timeout 1m >/dev/null
"""


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_can_be_followed(page, tmp_path):
    """Its Python blocks are one program, which runs last."""
    [tasks] = [b for *_, b in blocks_of(ROOT / "docs/workers.md") if file_named_in(b)]
    (tmp_path / "tasks.py").write_text(tasks)
    printed = program = ""
    with Runbook(tmp_path) as book:
        book.type(SET_UP)
        for _, language, block in blocks_of(ROOT / page):
            if installs(block):
                continue
            name = file_named_in(block) or f"block.{language}"
            (tmp_path / name).write_text(book.localized(block))
            if language == "sh":
                printed += book.type(block)
            elif language in ("csv", "jsonl"):
                printed += book.type(f"raftctl task submit -f {name}")
            elif name == "config.yaml":
                printed += book.type(f"raftctl queue list --config {name}")
            elif language == "yaml":
                printed += book.type(f"raftctl apply -f {name} --dry-run")
            elif name == "block.python":
                program += book.localized(block)
        (tmp_path / "program.py").write_text(program)
        printed += book.type("python program.py")
        if page == "docs/fairness.md":
            printed += book.type(TWO_WORKERS)
    assert re.search(".*".join(map(re.escape, GUIDES[page])), printed, re.DOTALL), printed
    assert "Traceback" not in printed


TWO_WORKERS = """
raftctl task submit remind --queue email --payload '{"user_id": 1}' --tenant acme --wait
raftctl task submit remind --queue email --payload '{"user_id": 2}' --priority critical --wait
"""


def test_every_page_with_code_is_run():
    languages = {name_of(page): {each[1] for each in blocks_of(page)} for page in PAGES}
    assert set().union(*languages.values()) <= RUNNABLE | {"text", "json"}
    with_code = {page for page, used in languages.items() if used & RUNNABLE}
    assert with_code == GUIDES.keys() | TESTED_APART | WALKTHROUGHS


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    links = set(re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text()))
    assert {name_of(page) for page in ROOT.glob("docs/**/*.md")} - links == set()
