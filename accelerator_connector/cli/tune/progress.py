"""Shows the trials as they run: a bar on a terminal, and a few plain lines in a log file."""

from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ...tuning.messages import Candidate
from ...tuning.results import TrialResult
from .report import time_text

#: How often a log file is told that a long trial is still running.
_LOG_SECONDS = 30


class TrialProgress:
    """It writes to standard error, and draws only when it is told of something, so it takes no time from the ranks."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        texts = [TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[stage]}")]
        columns = texts[0], BarColumn(20), texts[1], TimeElapsedColumn()
        is_log = not self._console.is_interactive
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True, disable=is_log)
        self._trials, self._title, self._stage, self._shown_at = 0, "", "", 0.0

    def __enter__(self) -> "TrialProgress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def begin(self, candidate: Candidate, waiting: int | None) -> None:
        self._trials += 1
        self._title = f"trial {self._trials}" + (f" of {self._trials + waiting - 1}" if waiting else "")
        self._stage, self._shown_at = "starting", monotonic()
        self._task = self._bar.add_task(f"{self._title}: {candidate.flags}", stage=self._stage)
        if self._bar.disable:
            self._console.print(f"{self._title}: starting {candidate.flags}")

    def advance(self, steps: int = 0, total: int = 0) -> None:
        if steps:
            self._stage = f"step {steps} of {total}"
            self._bar.update(self._task, completed=steps, total=total, stage=self._stage)
        if monotonic() - self._shown_at >= (_LOG_SECONDS if self._bar.disable else 0.25):
            self._shown_at = monotonic()
            self._bar.refresh()
            if self._bar.disable:
                self._console.print(f"{self._title}: still running ({self._stage})")

    def warn(self, text: str) -> None:
        self._console.print(f"warning: {text}")

    def end(self, result: TrialResult) -> None:
        self._bar.remove_task(self._task)
        outcome = f"{time_text(result.seconds)} a step" if result.steps else result.status
        self._console.print(f"{self._title}: {result.candidate.flags}: {outcome}")
