import pytest
from click.testing import CliRunner

from jepsen import history
from jepsen.__main__ import main
from jepsen.history import Answer, Incident
from jepsen.recorder import PARTS, Recorder, join_parts
from raftsched import errors
from tests.jepsen.histories import GOOD, fault, spoiled, start


def checked(directory, events):
    history.write(directory / "history.jsonl", events)
    return CliRunner().invoke(main, ["check", str(directory)])


def test_a_history_is_read_back_as_it_was_written(tmp_path):
    history.write(tmp_path / "history", GOOD.values())
    assert history.read(tmp_path / "history") == list(GOOD.values())


@pytest.mark.parametrize(
    ("events", "verdict", "status"),
    [
        (GOOD.values(), "valid", 0),
        (spoiled({"start a": start(at=0.5)}), "invalid", 1),
        ([], "unknown", 3),
    ],
)
def test_the_status_and_the_report_give_the_verdict(tmp_path, events, verdict, status):
    result = checked(tmp_path, events)
    assert result.exit_code == status
    assert result.output.splitlines()[-1] == f"{verdict}: {tmp_path / 'report.html'}"
    assert f"under faults: {verdict}</title>" in (tmp_path / "report.html").read_text()


def test_the_report_shades_faults_and_keeps_text_as_text(tmp_path):
    odd = {"incident": Incident(0, "<script>"), "missed": fault(20, 21, "<script>", evidence="")}
    checked(tmp_path, spoiled(odd))
    page = (tmp_path / "report.html").read_text()
    assert page.count('<rect class="fault"') == page.count('<rect class="missed"') == 2
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_a_line_that_is_no_event_is_named(tmp_path):
    (tmp_path / "history.jsonl").write_text('{"event": "balance", "amount": 1}\n\n{"event": 1}\n')
    result = CliRunner().invoke(main, ["check", str(tmp_path)])
    assert result.exit_code == 2
    assert "line 3: not an event" in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--faults", "kil"], "there is no fault 'kil'"),
        (["--workload", "bank"], "there is no workload 'bank'"),
        (["--nodes", "4"], "nodes must be 3 or 5"),
        ([], "is not empty"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_starts(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "precious").touch()
    result = CliRunner().invoke(main, ["run", "--out", str(tmp_path), *options])
    assert result.exit_code == 2
    assert message in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["precious"]


def test_a_line_that_a_kill_cut_short_is_left_out(tmp_path):
    recorder = Recorder(tmp_path, "b")
    recorder.record(start())
    recorder.close()
    (tmp_path / PARTS / "a.jsonl").write_bytes(history.line_of(start("other"))[:20])
    join_parts(tmp_path, tmp_path / "history")
    assert history.read(tmp_path / "history") == [start()]


def test_only_an_error_that_promises_no_change_counts_as_not_done():
    assert Answer.of(errors.Unavailable("")) is Answer.NOT_DONE
    assert Answer.of(errors.OutcomeUnknown("")) is Answer.UNKNOWN
    assert Answer.of(errors.RaftschedError("")) is Answer.UNKNOWN
