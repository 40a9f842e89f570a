"""Notices when a hand-written training loop ends, so that the code after it need not run."""

import ast
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

_LIBRARIES = (*(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[2]))


class LoopWatch:
    """Follows the lines of the outermost of the user's loops around a step, as a debugger would."""

    def __init__(self, on_end: Callable[[BaseException | None], None]) -> None:
        """`on_end` gets the exception that ended the loop, if one did."""
        self._on_end = on_end
        self._lines: range | None = None
        self._error: BaseException | None = None

    def start(self) -> None:
        """Called inside the loop."""
        frames, frame = [], inspect.currentframe()
        while frame := frame and frame.f_back:
            frames += [] if frame.f_code.co_filename.startswith(_LIBRARIES) else [frame]
        for frame in reversed(frames):
            if lines := _loop_around(frame):
                self._lines, frame.f_trace = lines, self._trace
                sys.settrace(_no_new_frames)
                return

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Tracing slows Python down, so it is off inside the library's calls, where the layouts differ."""
        is_on = sys.gettrace() is _no_new_frames
        if is_on:
            sys.settrace(None)
        try:
            yield
        finally:
            if is_on:
                sys.settrace(_no_new_frames)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":
            self._error = None if isinstance(argument[1], StopIteration | SystemExit) else argument[1]
        elif event == "line" and frame.f_lineno in (self._lines or ()):
            self._error = self._error and sys.exc_info()[1]  # A `with` block or a handler may still be passing it on.
        elif event == "line" or not frame.f_code.co_flags & inspect.CO_GENERATOR:
            self._on_end(self._error)
        return self._trace


def _no_new_frames(*_: object) -> None:
    return None


def _loop_around(frame: FrameType) -> range | None:
    """The lines of the outermost loop that the frame is in."""
    code, tree = frame.f_code, ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While))
    spans = (range(loop.lineno, (loop.body[-1].end_lineno or 0) + 1) for loop in loops)
    return next((span for span in spans if frame.f_lineno in span and span.start >= code.co_firstlineno), None)
