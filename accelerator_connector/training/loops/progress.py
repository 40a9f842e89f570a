"""Shows rank 0's progress: a bar in a terminal, and plain lines in a log or a notebook."""

import os
import sys
from collections.abc import Mapping
from datetime import timedelta
from time import monotonic
from typing import Any

from torch import Tensor

from ..metrics.collector import MetricCollector
from ..metrics.meter import Meter


class _LoopProgress:
    """How far one epoch or evaluation has come."""

    def __init__(self, title: str, total: int | None) -> None:
        self.title, self.total = title, total
        self.done = 0
        self.output: Any = None
        #: The loss and the logged values that are shown, and the meters that the next ones are being read by.
        self.values: dict[str, float] = {}
        self.reading: tuple[Meter, dict[str, Meter]] | None = None
        self.started = self.latest = monotonic()
        #: The batches that were done before this process resumed the epoch.
        self.skipped: int | None = None


class LineDisplay:
    """A display that prints a plain line now and then. Loops nest: a validation begins and ends inside an epoch."""

    interval = 30.0  # seconds

    def __init__(self, metrics: MetricCollector, enabled: bool) -> None:
        self._metrics, self.enabled = metrics, enabled
        self._loops: list[_LoopProgress] = []
        self._next_time = monotonic() + self.interval

    def begin(self, title: str, total: int | None) -> None:
        self._loops.append(_LoopProgress(title, total))

    def advance(self, done: int, output: Any = None) -> None:
        if not self.enabled:
            return
        current = self._loops[-1]
        if current.skipped is None:
            current.skipped = done - 1
        current.done, current.output, current.latest = done, output, monotonic()
        if current.latest >= self._next_time and not current.reading:
            self._next_time = current.latest + self.interval
            self._start_reading(current)
        if current.reading and self._has_read(current):  # From a GPU, that may be some steps later.
            self._show(current)

    def _start_reading(self, current: _LoopProgress) -> None:
        loss = current.output.get("loss") if isinstance(current.output, Mapping) else current.output
        of_loss = Meter("loss", "mean")
        if isinstance(loss, Tensor) and loss.numel() == 1:
            of_loss.pending.append((loss.detach(), 1))
        logged = {name: one for name, one in self._metrics.running_meters().items() if name in self._metrics.on_bar}
        for meter in (of_loss, *logged.values()):
            meter.start_reading()
        current.reading = of_loss, logged

    def _has_read(self, current: _LoopProgress, wait: bool = False) -> bool:
        assert current.reading
        of_loss, logged = current.reading
        if not all(meter.has_read(wait) for meter in (of_loss, *logged.values())):
            return False
        values = self._metrics.with_running({name: meter.known for name, meter in logged.items() if meter.known})
        current.values, current.reading = {"loss": of_loss.known[1]} if of_loss.known else {}, None
        current.values.update({name: value for name, value in values.items() if name in self._metrics.on_bar})
        return True

    def end(self, leave_line: bool) -> None:
        finished = self._loops.pop()
        if leave_line and self.enabled:
            self.close()
            self._start_reading(finished)
            self._has_read(finished, wait=True)
            took = timedelta(seconds=round(finished.latest - finished.started))
            self.print(f"{finished.title}  {self._details(finished, took)}")

    def print(self, line: str) -> None:
        """Prints a line that stays."""
        if self.enabled:
            self.close()
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        """Clears what is not meant to stay on the screen."""

    def _show(self, current: _LoopProgress) -> None:
        print(f"{current.title}  {self._details(current)}", file=sys.stderr, flush=True)

    def _details(self, current: _LoopProgress, took: timedelta | None = None) -> str:
        rate = (current.done - (current.skipped or 0)) / max(current.latest - current.started, 1e-9)
        parts = [f"{current.done}/{current.total or '?'}", f"{rate:,.1f} batches/s"]
        if took is not None:
            parts.append(f"took {took}")
        elif current.total and rate:
            parts.append(f"{timedelta(seconds=round((current.total - current.done) / rate))} left")
        return "  ".join([*parts, *(f"{printable(name)}={value:.4g}" for name, value in current.values.items())])


class BarDisplay(LineDisplay):
    """A display that redraws a bar in a terminal."""

    interval = 0.1
    _live: Any = None

    def _show(self, current: _LoopProgress) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        if self._live is None:
            # No refreshing thread: it would compete with the step, and be copied into forked loader workers.
            # What the script prints goes above the bar, unless it is on its way to a file or a pipe.
            console = Console(stderr=True)
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=_is_terminal(sys.stdout)
            )
            self._live.start()
            console.show_cursor()  # or a killed job would leave it hidden
        grid = Table.grid(padding=(0, 2))
        for loop in self._loops:
            bar = ProgressBar(total=loop.total, completed=loop.done, width=20)
            grid.add_row(Text(loop.title), bar, Text(self._details(loop)))
        self._live.update(grid, refresh=True)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None


def make_progress(enabled: bool, metrics: MetricCollector) -> LineDisplay:
    in_terminal = enabled and _is_terminal(sys.stderr) and os.environ.get("TERM") != "dumb"
    return (BarDisplay if in_terminal else LineDisplay)(metrics, enabled)


def _is_terminal(stream: Any) -> bool:
    return stream is not None and bool(stream.isatty())  # None stands for a descriptor that was closed at the start.


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
