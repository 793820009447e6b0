"""What a config file or a task file says is what the command gets."""

import pytest

from raftsched.cli.common.config import read_config
from raftsched.cli.common.parameters import parse_whole_number
from raftsched.cli.parsers.task_file import read_rows
from raftsched.cli.parsers.task_rows import KEYS, new_task


def task_in(text):
    [row] = read_rows(text.splitlines(), KEYS)
    return new_task(row, {"type": "job"})


@pytest.fixture
def serve(raftctl, tmp_path, monkeypatch):
    """Gives what a node would have been started with, or the error."""

    def run(text, code=0):
        started = []
        monkeypatch.setattr("raftsched.server.run", started.append)
        (tmp_path / "node.yaml").write_text(text)
        said = raftctl("serve --config", tmp_path / "node.yaml", code=code).stderr
        return said if code else started[0]

    return run


@pytest.mark.parametrize("text", ["1.10", "007", "1e3", "0x1F", "1_0", "true", "2030-13-01", "no"])
def test_a_setting_stays_as_it_was_typed(serve, tmp_path, text):
    config = serve(f"zone: {text}\ndata_dir: {text}\ngateway-only: true\nmin_free_mib: 3\njoin:\n")
    assert (config.zone, str(config.data_dir)) == (text, text)
    assert config.gateway_only and config.min_free_bytes == 3 * 2**20
    (tmp_path / "ctl.yaml").write_text(f"tenant: {text}\ntoken:\n")
    assert read_config(tmp_path / "ctl.yaml") == {"tenant": text}


@pytest.mark.parametrize("line", ["zone:", "tls_dir: ''", "zone: {a: b}", "data-dir: other"])
def test_a_setting_that_is_blank_nested_or_repeated_is_refused(serve, line):
    assert "line 2: " in serve(f"data_dir: d\n{line}\n", code=2)


def test_a_number_in_json_lines_is_text_where_text_is_wanted():
    task = task_in('{"id": 1.10, "labels": {"v": 2.50, "on": true}, "depends_on": [7, 1.10]}')
    assert (task.id, task.depends_on) == ("1.10", ["7", "1.10"])
    assert task.options["labels"] == {"v": "2.50", "on": "true"}


def test_an_id_that_a_spreadsheet_has_rounded_is_refused():
    with pytest.raises(ValueError, match="rounded"):
        task_in("id,queue\n1.23457E+11,q")


def test_a_point_that_may_mark_thousands_is_refused_in_csv_only():
    with pytest.raises(ValueError, match=r"write 1\.500s or 1500s"):
        task_in("id;in\n1.500;1.500")
    assert task_in('{"in": 1.500}').delay.total_seconds() == 1.5


def test_json_output_keeps_a_payloads_digits(raftctl, client):
    payload = '{"a":1.10,"b":12345678901234567890.12}'
    raftctl("task submit job --id t --payload", payload)
    assert payload in "".join(raftctl("task get t -o json").stdout.split())


def test_a_whole_number_may_have_an_exponent():
    texts = ["3E+00", "3.00E+00", "1,5E+01", "1e3"]
    assert [parse_whole_number(text) for text in texts] == [3, 3, 15, 1000]
    with pytest.raises(ValueError, match="not a whole number"):
        parse_whole_number("2.5E+00")
