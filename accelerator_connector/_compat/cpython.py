"""The standard library's private API and CPython's undocumented behaviour, where there is no public way."""

import atexit
import dis
import gc
import inspect
import io
import runpy
import subprocess
import sys
import threading
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any


def interpreter_options() -> list[str]:
    """The command-line options, such as -O and -W, that give a new interpreter this one's settings."""
    return list(subprocess._args_from_interpreter_flags())  # type: ignore[attr-defined]


def run_module_as_main(name: str, alter_argv: bool = True) -> None:
    """What `python -m` calls. `runpy.run_module` would take its `__main__` away again before the exit handlers run."""
    runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]


def forget_inherited_exit_handlers() -> None:
    """In a child of multiprocessing. Newer Pythons do this themselves, and also call `run_exit_handlers`."""
    if sys.version_info < (3, 12, 4):
        atexit._clear()


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()


def call_before_threads_end(function: Callable[[], object]) -> None:
    """Calls `function` at exit while thread pools still take work, which they no longer do in an `atexit` handler."""
    import concurrent.futures.thread  # noqa: F401  It registers its own shutdown, and the last one registered runs first.

    threading._register_atexit(function)  # type: ignore[attr-defined]


def is_waiting_for_threads(frame: FrameType | None) -> bool:
    """Whether `frame` runs inside Python's wait for threads and thread pools at exit."""
    while frame and frame.f_code is not threading._shutdown.__code__:  # type: ignore[attr-defined]
        frame = frame.f_back
    return frame is not None


def outermost_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame and frame.f_back:
        frame = frame.f_back
    return frame


def has_returned(frame: FrameType) -> bool:
    """Whether a finished frame ended without an exception. Python keeps no other trace of a script's `sys.exit`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def file_under(stream: object) -> io.FileIO | None:
    """The open raw file to which a text stream writes, if it has one."""
    try:
        buffer: Any = getattr(stream, "buffer", None)
        file = getattr(buffer, "raw", buffer)
    except ValueError:  # It is detached.
        return None
    return file if isinstance(file, io.FileIO) and not file.closed else None


def replace_write(file: io.FileIO, write: Callable[[Any], int]) -> None:
    """The layers above a raw file look its `write` up at each call, so this reaches whoever holds one of them."""
    vars(file)["write"] = write


def restore_write(file: io.FileIO) -> None:
    vars(file).pop("write", None)


class LateExitHandler:
    """Calls `function` after Python has closed its modules at exit. `sys` keeps it, since that one is closed last.

    `function` must use no global, and call only functions that are written in C.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function
        vars(sys)[f"late_exit_handler_{id(self)}"] = self

    def __del__(self) -> None:
        self._function()


class EarlyTeardown:
    """At exit, frees a module's globals while every other module is still whole.

    Python leaves that to the collector, which cannot free what a frozen object refers to, such as `typing`'s cache.
    """

    def __init__(self, module: ModuleType) -> None:
        self._globals, name = vars(module), f"early_teardown_{id(self)}"
        # Python empties the modules that outlive `sys.modules`, the last one first.
        holder = vars(sys)[name] = ModuleType(name)
        vars(holder)["teardown"] = self
        atexit.register(sys.modules.__setitem__, name, holder)

    def __del__(self) -> None:
        # A finaliser may use the module's imports, functions and classes, so they go last.
        for kept in ((ModuleType, FunctionType, type), ()):
            for name in reversed(list(self._globals)):
                if not (name.startswith("__") or isinstance(self._globals.get(name), kept)):
                    self._globals.pop(name, None)
            gc.collect()
