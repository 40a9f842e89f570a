"""Ties a process's life to its parent's, and ends processes without leaving any behind."""

import contextlib
import ctypes
import faulthandler
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

import psutil

#: Makes a rank print its stack with no help from Python. Any other process ignores it.
STACK_SIGNAL = signal.SIGURG

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def kill_on_parent_exit() -> None:
    """On Linux, has the kernel kill this process, even a frozen one, when the *thread* that started it ends."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def tied_to_this_thread(command: list[str]) -> list[str]:
    """`command`, with `kill_on_parent_exit` in force from its first moment. A `preexec_fn` would run fork handlers."""
    if not _prctl:
        return command
    code = (
        f"import ctypes, os, sys; ctypes.CDLL(None).prctl({_PR_SET_PDEATHSIG}, {signal.SIGKILL:d}, 0, 0, 0); "
        f"os.getppid() == {os.getpid()} and os.execv(sys.argv[1], sys.argv[1:])"
    )
    return [sys.executable, "-I", "-S", "-c", code, *command]


def adopt_orphans(adopts: bool = True) -> None:
    """On Linux, keeps the children of a killed rank among this process's descendants, where they can be found."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, int(adopts), 0, 0, 0)


def adopts_orphans() -> bool | None:
    """None where no process can: outside Linux, and under some emulators."""
    adopts = ctypes.c_int()
    return bool(adopts) if _prctl and _prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts), 0, 0, 0) == 0 else None


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    before = bool(adopts_orphans())
    adopt_orphans()
    try:
        yield
    finally:
        adopt_orphans(before)


def exit_with_parent(parent: int, only_if_loader_worker: bool = False) -> None:
    """Exits soon after `parent` does, on any system."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        data = sys.modules.get("torch.utils.data")
        if not only_if_loader_worker or (data and data.get_worker_info() is not None):
            abort(1)

    threading.Thread(target=wait, name="exit-with-parent", daemon=True).start()


def kill_trees(pids: Iterable[int]) -> None:
    """Kills these processes and all their descendants; this process itself is spared."""
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            processes += [process, *process.children(recursive=True)]
    for process in processes:
        if process.pid != os.getpid():
            with contextlib.suppress(psutil.Error):
                process.kill()


def kill_descendants() -> None:
    """Kills and reaps them, in a process whose children are all ranks, or their orphans."""
    deadline = time.monotonic() + 1
    kill_trees([os.getpid()])
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                time.sleep(0.005)
                kill_trees([os.getpid()])


def print_stack_on_request() -> None:
    # All threads, since any of them may get the signal when a stopped process wakes. The main one comes last.
    faulthandler.register(STACK_SIGNAL, file=2, all_threads=True)


@contextlib.contextmanager
def printing_stack_on_request() -> Iterator[None]:
    if signal.getsignal(STACK_SIGNAL) != signal.SIG_DFL:
        yield
        return
    print_stack_on_request()
    try:
        yield
    finally:
        faulthandler.unregister(STACK_SIGNAL)


def show_stack_of(pid: int) -> None:
    """Has a child that is about to be killed print its stack."""
    _request_stack_of(pid)
    time.sleep(0.2)


def _request_stack_of(pid: int) -> None:
    # If another thread took the signal, a stopped main thread would run on before its stack is printed.
    to_thread = getattr(ctypes.CDLL(None), "tgkill", None)
    if to_thread is None or to_thread(pid, pid, int(STACK_SIGNAL)) != 0:
        os.kill(pid, STACK_SIGNAL)
    os.kill(pid, signal.SIGCONT)


def never_destroy(thing: object) -> None:
    """Leaks a reference. In a fork, a store's destructor would abort as it waits for a thread of the parent's."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def wait_for_gloo_threads() -> None:
    """A gloo thread frees a collective's tensors after it has ended, and aborts a Python that has begun to exit."""

    def is_running(task: Path) -> bool:
        with contextlib.suppress(OSError):
            return re.search(r"gloo_runloop\) R", (task / "stat").read_text(errors="replace")) is not None
        return False

    for _ in range(1000):
        time.sleep(0.001)  # That frees the GIL, so a thread which waits for it counts as running.
        if not any(map(is_running, Path("/proc/self/task").glob("*"))):
            return


def skip_native_destructors() -> None:
    """Ends this process and its forks before the C++ destructors of the libraries that are loaded now.

    torch's take longer than a small fit. Python finalises as usual, and native exit handlers that are added later run.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit") and not os.environ.get("LD_PRELOAD"):  # A profiler writes its report at exit.
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)  # The later one runs first.


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def abort(status: int) -> NoReturn:
    """Ends a failed job's process at once, from any thread, and its descendants with it."""
    flusher = threading.Thread(target=flush_output, daemon=True)  # A stuck thread may hold a stream's lock.
    with contextlib.suppress(RuntimeError):  # No thread can start while the interpreter shuts down.
        flusher.start()
        flusher.join(0.5)
    kill_trees([os.getpid()])
    os._exit(status)


def shell_status(status: int) -> int:
    """A child's status as a shell reports it: 128 plus the signal for one that was killed."""
    return 128 - status if status < 0 else status


def process_identity() -> list[float]:
    """This process, in a form that another one on its host can check before sending it a signal."""
    return [os.getpid(), psutil.Process().create_time()]


def signal_peer(peer: list[float], number: int) -> None:
    """Signals the process with this `process_identity`, if it still exists."""
    with contextlib.suppress(psutil.Error, OSError):
        if _still_exists(peer):
            os.kill(int(peer[0]), number)


def request_stack(peer: list[float]) -> None:
    """Has the process with this `process_identity` print its stack, and wakes it if it is stopped."""
    with contextlib.suppress(psutil.Error, OSError):
        if _still_exists(peer):
            _request_stack_of(int(peer[0]))


def _still_exists(peer: list[float]) -> bool:
    # Each process works out the time of boot for itself.
    return bool(abs(psutil.Process(int(peer[0])).create_time() - peer[1]) < 1.5)
