import pytest

import raftsched
from tests.client.scripted import ScriptedNode, accept

CSV = """\
type,id,payload,at,max_attempts,label,exclusive
remind,a,"{""name"": ""Zoë, B""}",2090-01-31T09:00:00Z,3,"x=1,y=2",true
report,7,,2090-01-31T10:00:00+01:00,,,
"""
JSON_LINES = """\
{"type": "remind", "id": "a", "payload": {"name": "Zoë, B"}, "at": "2090-01-31T09:00:00Z", \
"max_attempts": 3.0, "label": ["x=1", "y=2"], "exclusive": true}

{"type": "report", "id": 7, "at": "2090-01-31T10:00:00+01:00", "queue": null}
"""
SPREADSHEET = """\
\ufeffTasks for January;;;;;;;
;;;;;;;
 Type ;ID;Payload;At;Max Attempts;Label;Label;Exclusive;
remind;a;"{""name"": ""Zoë, B""}";2090/01/31 09:00 UTC;3,0;x=1;y=2;TRUE;
;;;;;;;
 report ;7;;2090-01-31 10:00:00 +0100;;;;FALSE
"""


@pytest.mark.parametrize(
    "text",
    [CSV, JSON_LINES, "\ufeff" + JSON_LINES, SPREADSHEET, SPREADSHEET.replace(";", "\t")],
    ids=["csv", "json-lines", "bom", "semicolons", "tabs"],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_spelling_gives_the_same_tasks(raftctl, client, text, newline):
    summary = raftctl.json("task submit -f -", stdin=text.replace("\n", newline).encode())
    assert (summary["rows"], summary["created"]) == (2, 2)
    report, remind = client.list(with_payloads=True)
    assert (report.id, report.type, report.payload, report.labels) == ("7", "report", {}, {})
    assert (remind.id, remind.type, remind.payload) == ("a", "remind", {"name": "Zoë, B"})
    assert remind.labels == {"x": "1", "y": "2"}
    assert (remind.options["max_attempts"], remind.options["exclusive"]) == (3, True)
    assert (report.options["max_attempts"], report.options["exclusive"]) == (4, False)
    assert {t.scheduled_time.isoformat() for t in (report, remind)} == {"2090-01-31T09:00:00+00:00"}


def test_flags_fill_in_what_rows_leave_out(raftctl, client, tmp_path):
    path = tmp_path / "tasks.csv"
    path.write_text("id,queue,at,label\na,,,\nb,own,2090-01-01T00:00Z,y=2\n")
    raftctl("task submit t --queue q --in 1h --label x=1 -f", path)
    a, b = client.list()
    assert (a.type, a.queue, a.state, a.labels) == ("t", "q", "SCHEDULED", {"x": "1"})
    assert (b.queue, b.scheduled_time.year, b.labels) == ("own", 2090, {"x": "1", "y": "2"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"type,at\nt,now\nt,01/02/2090 09:00Z", "line 3: at: '01/02/2090 09:00Z' is ambiguous"),
        (
            b"Title\n\ntype,at\nt,2090-01-02 09:00",
            "line 4: at: '2090-01-02 09:00' has no time zone",
        ),
        (b'type,payload\nt,"[1,\n2]"\nt,{oops}', "line 4: payload: '{oops}' is not JSON"),
        (b"type,payload\nt,[1,2]", "line 2: column 3 has a value but no header"),
        (b'type,payload\nt,"1\nt,2', "line 2: broken CSV"),
        (
            b"type,max_attempts\nt,2\nTotal,2",
            "line 3: this looks like a spreadsheet's row of totals",
        ),
        (b"type,id\nt,a\nEnd", "line 3: it has 1 of the header's 2 columns"),
        (b"type,colour\nt,red", "line 1: unknown column 'colour'"),
        (b"type,max_attempts\nt,1.000", "line 2: max_attempts: '1.000' is not a whole number"),
        (b"type,in,delay\nt,1s,2s", "line 2: delay is given twice"),
        (b"type,id\n,a", "line 2: type is missing"),
        (b"type,id\nt,Zo\xeb", "line 2 is not UTF-8"),
        ("type\nt".encode("utf-16"), "line 1 is not UTF-8"),
        (b"remind,a", "line 1: expected a JSON object, or a CSV header"),
        (b'[\n{"type": "t"}\n]', "line 1: this is a JSON array"),
        (b'{"type": "t"}\n{"type": "t"', "line 2: each line must be one JSON object"),
        (b'{"type": "t", "when": 1}', "line 1: unknown key 'when'"),
        (b'{"type": "t", "id": "a b"}', "line 1: id must be"),
        (b'{"type": "t", "at": true}', "line 1: at must be"),
        pytest.param(b"{" * 5_000_000, "line 1 is longer than", id="endless-line"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_sent(raftctl, text, cause):
    with ScriptedNode() as node:
        message = raftctl("task submit -f - --endpoints", node.endpoint, stdin=text, code=2).stderr
    assert cause in message
    assert "Nothing was submitted" in message
    assert not node.requests


def test_a_row_that_the_cluster_refuses_is_named_and_the_rest_are_submitted(raftctl, client):
    client.submit("t", id="a")
    client.submit("other", id="b")
    result = raftctl("task submit -f -", stdin="type,id\nt,a\n\nt,b\nt,c\n", code=1)
    assert result.stderr.startswith("line 4: not submitted")
    assert result.stdout == "Submitted 2 of 3 rows: 1 created, 1 existing, 1 refused.\n"


def test_losing_the_cluster_accounts_for_every_line(raftctl):
    errors = {"late": raftsched.OutcomeUnknown("the leader was lost")}
    text = "type\n" + "early\n" * 1000 + "late\n" * 9000
    with ScriptedNode(lambda request: accept(request, errors)) as node:
        line = "task submit -f - --call-timeout 2s --endpoints"
        result = raftctl(line, node.endpoint, stdin=text, code=4)
    assert (
        result.stdout == "Submitted 1000 of 10000 rows: 1000 created, 4000 unknown, 5000 unsent.\n"
    )
    lines = result.stderr.splitlines()
    assert lines[0].startswith("line 1002: may or may not have been submitted as ")
    assert lines[-1].startswith("lines after 5001: not submitted")
    assert len({task.id for request in node.requests for task in request.tasks}) == 5000
