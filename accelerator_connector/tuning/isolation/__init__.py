"""Keeps a trial from changing the user's files, or reporting to an experiment tracker.

Overlayfs takes the writes where it can. Elsewhere Python's own are redirected, and Landlock refuses any other.
"""

import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Sequence

from ..._utils.values import parse_bool
from .caches import COMPILED, DOWNLOADS
from .landlock import allow_writes_only_in, has_landlock
from .mirror import MirrorTree
from .mounts import OverlayMounts, is_in
from .overlay import FileOverlay
from .writable import hide_until_made

#: For a file system that misbehaves under overlayfs.
_NO_MOUNTS = "ACCELERATOR_CONNECTOR_NO_OVERLAYFS"
#: Devices, shared memory, the process's own settings, and the sockets of NVIDIA's Multi-Process Service.
_SYSTEM = ("/dev", "/proc", "/sys", "/run/shm", "/tmp/nvidia-mps")
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
}


class Isolation:
    """One trial's view of the files on one node. Make it before any thread starts, and before torch is loaded."""

    def __init__(self, words: Sequence[str], writable: Sequence[str], made: Sequence[str] = ()) -> None:
        """`words` are the script and its arguments. `made` are the `writable` folders that `tune` had to make."""
        self._scratch, self._made = os.path.realpath(_make_scratch()), made
        self._scratch_parent = os.open(os.path.dirname(self._scratch), os.O_RDONLY)  # It stays outside the mounts.
        caches = [one.folder() for one in (*DOWNLOADS, *COMPILED.values()) if one.is_separate()]
        folders = map(os.path.realpath, (self._scratch, *_SYSTEM, *caches, *writable))
        self._real = [folder for folder in folders if os.path.isdir(folder)]
        self._mounts = OverlayMounts(self._scratch, self._real, _used_folders(words))
        obstacle = f"{_NO_MOUNTS} is set" if parse_bool(os.environ.get(_NO_MOUNTS) or "0") else self._mounts.obstacle()
        if not obstacle:
            self._mounts.enter()
            obstacle = None if self._is_direct(os.getcwd()) else "overlayfs cannot cover the working folder"
        #: What to tell the user, where overlayfs is not in use.
        self.warning = obstacle and _warning(obstacle)
        self._tree = MirrorTree(os.path.join(self._scratch, "files"))
        if not self._is_direct(os.getcwd()):
            self._tree.add_project(os.getcwd(), self._is_direct)
        self._set_variables()

    def restrict_rank(self) -> None:
        """In each rank, just before the script."""
        sys.dont_write_bytecode = True
        if not self._is_direct(os.getcwd()):
            os.chdir(self._tree.place(os.getcwd()))
        FileOverlay(self._tree, os.path.join(self._scratch, "deleted"), self._is_direct, self._mounts.covered).install()
        if self._made:
            hide_until_made(self._made, self._scratch, self._tree.real_path)
        self._mounts.drop_privileges()
        allow_writes_only_in([*self._real, *self._mounts.covered])

    def discard(self) -> None:
        """Once the ranks have ended."""
        self._mounts.release_scratch()
        os.fchdir(self._scratch_parent)
        shutil.rmtree(os.path.basename(self._scratch), ignore_errors=True)

    def _is_direct(self, path: str) -> bool:
        return is_in(path, self._real) or self._mounts.can_write(path)

    def _set_variables(self) -> None:
        os.mkdir(temporary := os.path.join(self._scratch, "tmp"))
        for variable, cache in COMPILED.items():  # Compilers write from native code.
            if not self._is_direct(cache.folder()):
                os.environ[variable] = os.path.join(temporary, variable.lower())
        inductor = "TORCHINDUCTOR_CACHE_DIR"  # Its default would move with TMPDIR.
        os.environ.setdefault(inductor, COMPILED[inductor].folder())
        tempfile.tempdir = temporary
        os.environ.update(_TRACKERS_OFF, TMPDIR=temporary, MLFLOW_TRACKING_URI=f"sqlite:///{temporary}/mlflow.db")


def _make_scratch() -> str:
    """Under the same name in each trial where possible, since libraries key their caches by paths in the mirror."""
    folder = os.path.join(tempfile.gettempdir(), f"tune-{zlib.crc32(os.getcwdb()):08x}")
    try:
        os.mkdir(folder, 0o700)
    except FileExistsError:
        return tempfile.mkdtemp(prefix="tune-")
    return folder


def _used_folders(words: Sequence[str]) -> list[str]:
    """The working and home folders, and the nearest one above each path among the words."""
    folders = [os.getcwd(), os.path.realpath(os.path.expanduser("~"))]
    for word in words:
        folder = os.path.dirname(os.path.realpath(os.path.expanduser(word.rpartition("=")[2])))
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        folders.append(folder)
    return list(filter(os.path.isdir, folders))


def _warning(obstacle: str) -> str:
    write = "is refused, unless it only sets a mode or time" if has_landlock() else "is real, as there is no Landlock"
    return (
        f"Trials use the weaker file isolation, since {obstacle}. They run in a mirror of the working folder. "
        "Native code and other programs see links there, and elsewhere your files without the trial's changes. "
        f"Their write to an existing file, or outside that folder, {write}."
    )
