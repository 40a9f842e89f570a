"""What a dry run has to say about a batch script."""

from typing import Literal, NamedTuple

# error: the job would be refused, hang or leave nodes idle. unknown: the script alone does not tell.
Level = Literal["error", "warning", "unknown"]


class Finding(NamedTuple):
    level: Level
    line: int | None
    message: str
    fix: str = ""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


class Findings:
    """Each finding once, however many tasks lead to it."""

    def __init__(self) -> None:
        self._found: dict[Finding, None] = {}

    def add(self, level: Level, line: int | None, message: str, fix: str = "") -> None:
        self._found[Finding(level, line, message, fix)] = None

    def in_order(self) -> list[Finding]:
        return sorted(self._found, key=lambda finding: ("error", "warning", "unknown").index(finding.level))

    def has_error(self) -> bool:
        return any(finding.level == "error" for finding in self._found)


class Stop(Exception):
    """A finding after which the line's ranks cannot be laid out."""

    def __init__(self, level: Level, message: str, fix: str = "", line: int | None = None) -> None:
        self.level, self.message, self.fix, self.line = level, message, fix, line

    def record(self, findings: Findings, line: int | None) -> None:
        findings.add(self.level, self.line or line, self.message, self.fix)
