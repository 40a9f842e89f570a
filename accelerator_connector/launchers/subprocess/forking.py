"""Starts the subprocess launcher's children as forks of the first of them, once that has imported torch.

They are forked through a process that exits at once, and the parent adopts them. So every child is the parent's own,
as if it had been started as a new interpreter, and no process stays beside the ranks.
"""

import contextlib
import marshal
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from types import ModuleType

from ..process.connection import close_in_forks
from ..process.lifetime import flush_output, kill_on_parent_exit
from ..watchdog.failures import print_notice


class AdoptedProcess:
    """What `ChildRanks` uses of `subprocess.Popen`, for a child that another process forked."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._reaping = threading.Lock()

    def poll(self) -> int | None:
        if self._reaping.acquire(blocking=False):  # A signal handler may have interrupted its holder.
            try:
                if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                    self.returncode = os.waitstatus_to_exitcode(ended[1])
            except ChildProcessError:  # SIGCHLD is ignored, so the status is lost.
                self.returncode = 0
            finally:
                self._reaping.release()
        return self.returncode

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(0.005)
        return status


class ForkRequest:
    """The parent's end. No child runs the script before `release`, so none runs that the parent could not kill."""

    def __init__(self, command: list[str], descriptor_at: int) -> None:
        self._socket, self._childs_end = map(close_in_forks, socket.socketpair())
        #: What the first child inherits, and its command.
        self.descriptor = self._childs_end.fileno()
        self.command = [*command[:descriptor_at], str(self.descriptor), *command[descriptor_at:]]

    def forks(self, children: Sequence[Mapping[str, object]]) -> list[AdoptedProcess]:
        """Describes each child to the first, and waits for the others. It gives all of them, or none."""
        self._childs_end.close()
        # The last slash tells these entries from any that the child's imports add to its path.
        path = [os.path.join(folder, "") for folder in _searched_folders()]
        package_folder = os.path.dirname(sys.modules[__name__.partition(".")[0]].__path__[0])
        pids = b""
        with contextlib.suppress(OSError):
            self._socket.sendall(marshal.dumps((package_folder, path, list(children))), socket.MSG_NOSIGNAL)
            while not pids.endswith(b"\n") and (more := self._socket.recv(4096)):
                pids += more
        if pids.endswith(b"\n") and len(pids.split()) == len(children) - 1:
            return [AdoptedProcess(int(pid)) for pid in pids.split()]
        self.cancel()
        return []

    def release(self, children: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(b"." * children, socket.MSG_NOSIGNAL)

    def cancel(self) -> None:
        """Children that have not been released exit."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def _searched_folders() -> list[str]:
    """`sys.path`, after any folder that it has lost since a module came from there."""
    path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    modules = (module for name, module in list(sys.modules.items()) if "." not in name and type(module) is ModuleType)
    files = (file for module in modules if isinstance(file := vars(module).get("__file__"), str))
    folders = {os.path.dirname(os.path.abspath(file).removesuffix(f"{os.sep}__init__.py")) for file in files}
    return [*sorted(folders.difference(path)), *path]


def fork_children(parent_socket: socket.socket, count: int) -> int:
    """In the first child: becomes `count` children of the parent. Returns in each, with its index."""
    parent = os.getppid()
    flush_output()
    index = _fork_orphans(parent_socket, count) if count > 1 else 0
    with parent_socket, contextlib.suppress(OSError):
        if index == 0:
            parent_socket.sendall(b"\n")
        if parent_socket.recv(1):
            kill_on_parent_exit()
            if os.getppid() == parent:
                return index
    os._exit(1)


def _fork_orphans(parent_socket: socket.socket, count: int) -> int:
    if between := os.fork():
        with contextlib.suppress(ChildProcessError):  # SIGCHLD is ignored. The wait has still lasted until its end.
            os.waitpid(between, 0)
        return 0
    try:
        for index in range(1, count):
            if (pid := os.fork()) == 0:
                return index
            parent_socket.sendall(b"%d " % pid)
    except BaseException as error:  # The parent finds that some are missing.
        print_notice(f"the ranks could not be forked: {error!r}")
    os._exit(0)
