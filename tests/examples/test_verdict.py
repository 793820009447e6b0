"""The demo's counts and verdict, on records that were made up to be bad."""

import click
import pytest

from examples.demo import Kill, report
from examples.journal import Run, read_runs
from examples.tally import Tally, longest_silence_us

DUE_US = {"a": 1000, "b": 2000}
A, B = Run("a", 1, 1000), Run("b", 2, 2500)
KILL = Kill(1500, led=[{"b"}], others=[{"a"}])


@pytest.mark.parametrize(
    ("runs", "is_settled", "finding"),
    [
        ([A], True, "never ran: 1"),
        ([], True, "never ran: 2"),
        ([A, B, Run("b", 3, 1999)], True, "before their time: 1"),
        ([A, B, Run("b", 2, 2600)], True, "reused a fencing token: 1"),
        ([A, B], False, "did not accept a result"),
    ],
)
def test_a_broken_promise_fails_the_demo(runs, is_settled, finding):
    with pytest.raises(click.ClickException, match=finding) as failure:
        report(DUE_US, runs, KILL, is_settled)
    assert failure.value.exit_code == 1


def test_a_repeat_under_a_new_token_is_counted_and_allowed(capsys):
    runs = [A, B, Run("a", 3, 9000)]
    tally = Tally.of(DUE_US, runs)
    assert (tally.completed, tally.repeated, tally.lateness_us) == (2, 1, [0, 500])
    assert [tally.lateness_at_us(fraction) for fraction in (0.5, 0.99)] == [0, 500]
    report(DUE_US, runs, KILL, is_settled=True)
    assert "Every promise held" in capsys.readouterr().out


def test_neither_a_task_in_flight_nor_another_partition_hides_the_failover_gap():
    runs = [Run("in-flight", 1, 101), Run("elsewhere", 1, 500), Run("next", 2, 900)]
    assert longest_silence_us(runs, {"in-flight", "next"}, since_us=100) == 799
    assert longest_silence_us(runs, {"in-flight"}, since_us=200) is None


def test_a_line_that_is_still_being_written_is_left_for_later(tmp_path):
    (journal := tmp_path / "journal").write_text("a 1 1000\nb 2 25")
    assert read_runs(journal) == [A]
