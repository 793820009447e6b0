"""What a checker returns: a `Finding`, and the verdict that follows from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum, auto


class Verdict(StrEnum):
    VALID = auto()
    INVALID = auto()
    UNKNOWN = auto()


@dataclass
class Finding:
    judged: int = 0  # How many cases could have broken the promise.
    problems: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # Cases that the history does not settle.
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        if self.problems:
            return Verdict.INVALID
        return Verdict.VALID if self.judged and not self.doubts else Verdict.UNKNOWN


def overall(findings: Iterable[Finding]) -> Verdict:
    verdicts = {finding.verdict for finding in findings}
    if Verdict.INVALID in verdicts:
        return Verdict.INVALID
    return Verdict.VALID if verdicts == {Verdict.VALID} else Verdict.UNKNOWN
