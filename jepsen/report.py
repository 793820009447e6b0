"""Renders a run's findings, plots and faults as one self-contained HTML page."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from jepsen.checkers import CHECKERS, Finding, Index, overall
from jepsen.checkers.timing import waits
from jepsen.history import Answer, Call, Event, Fault
from jepsen.plot import Plot, Series
from raftsched.limits import SECOND_US

MOST_REMARKS = 10
_BLUE, _AMBER, _RED = "#1f6fb2", "#c77700", "#c0262d"
_STYLE = f"""
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1c2128; max-width: 1100px;
       margin: 2em auto; padding: 0 1em }}
table {{ border-collapse: collapse; width: 100% }}
th, td {{ text-align: left; vertical-align: top; padding: .3em .8em .3em 0;
         border-bottom: 1px solid #dde1e6 }}
td:last-child {{ overflow-wrap: anywhere }} td:first-child {{ white-space: nowrap }}
.valid {{ color: #1a7f37 }} .invalid {{ color: {_RED} }} .unknown {{ color: {_AMBER} }}
svg text {{ font-size: 12px; fill: #444c56 }} svg .kind {{ font-size: 11px }}
.dots {{ stroke-width: 3; stroke-linecap: round; opacity: .65 }} .grid {{ stroke: #dde1e6 }}
.fault {{ fill: #6e7781; opacity: .16 }} .missed {{ fill: none; stroke: #aab; stroke-dasharray: 3 }}
"""


def remarks(finding: Finding) -> list[str]:
    told = finding.problems + finding.doubts + finding.notes
    if len(told) > MOST_REMARKS:
        return [*told[:MOST_REMARKS], f"and {len(told) - MOST_REMARKS} more"]
    return told if told or finding.judged else ["the run gave it nothing to judge"]


def render(events: Iterable[Event], findings: Mapping[str, Finding]) -> str:
    index, verdict = Index(events), overall(findings.values())
    calls = [call for known in index.by_task.values() for call in known.calls]
    starts = [(ready_us, started_us - ready_us) for _, ready_us, started_us in waits(index)]
    spans: list[Call | Fault] = [*calls, *index.faults]
    began_us = min((each.began_us for each in spans), default=0)
    ended_us = max([began_us, *(each.ended_us for each in spans), *(at for at, _ in starts)])
    plot = Plot(began_us, ended_us, index.faults)

    def took(*answers: Answer) -> list[tuple[int, int]]:
        return [(c.began_us, c.ended_us - c.began_us) for c in calls if c.answer in answers]

    latency = [
        Series("answered", _BLUE, took(Answer.OK, Answer.NOT_FOUND, Answer.REFUSED)),
        Series("not done", _AMBER, took(Answer.NOT_DONE)),
        Series("outcome unknown", _RED, took(Answer.UNKNOWN)),
    ]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>raftsched under faults: {verdict}</title><style>{_STYLE}</style>
<h1>raftsched under faults: <span class="{verdict}">{verdict}</span></h1>
<p>{escape(index.setup.title)}<br>
{len(index.by_task):,} tasks, {len(calls):,} calls, {len(index.faults):,} faults</p>
{_table(["Checker", "Verdict", "Cases", "Promise"], map(_finding_row, findings.items()))}
<h2>How long calls took</h2>
{plot.svg("How long calls took", latency)}
<h2>How late tasks started</h2>
{plot.svg("How late tasks started", [Series("from ready to started", _BLUE, starts)])}
<h2>Faults</h2>
{_table(["Fault", "From", "For", "What", "Evidence"], _fault_rows(index.faults, began_us))}
</html>
"""


def _finding_row(named: tuple[str, Finding]) -> list[str]:
    name, finding = named
    promise = escape((CHECKERS[name].__doc__ or "").partition("\n")[0])
    told = "".join(f"<br><em>{escape(remark)}</em>" for remark in remarks(finding))
    verdict = f'<b class="{finding.verdict}">{finding.verdict}</b>'
    return [name, verdict, f"{finding.judged:,}", promise + told]


def _fault_rows(faults: Sequence[Fault], began_us: int) -> Iterable[list[str]]:
    for fault in faults:
        yield [
            escape(fault.kind),
            f"{(fault.began_us - began_us) / SECOND_US:.1f}&nbsp;s",
            f"{(fault.ended_us - fault.began_us) / SECOND_US:.1f}&nbsp;s",
            escape(fault.detail),
            escape(fault.evidence) or '<b class="unknown">no effect</b>',
        ]


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "\n".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
    return f"<table><tr>{head}</tr>\n{body}</table>"
