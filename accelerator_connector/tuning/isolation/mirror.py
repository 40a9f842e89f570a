"""A tree of scratch folders that mirrors the real one, with a link for each entry that has not changed.

A process whose working folder lies in it writes new files there, from any language, and still reads the old ones.
"""

import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

#: Starts the target of a link to an unchanged entry. It does not change where the link leads.
_UNCHANGED = "//"
#: How many of the working folder's entries are mirrored before the script starts. Others follow as Python writes.
_FIRST_ENTRIES = 5000


class MirrorTree:
    """Its methods take real paths. Processes may share a root."""

    def __init__(self, root: str) -> None:
        self.root = root

    def real_path(self, path: str) -> str:
        """What a path of the script's stands for, which may lie in the tree or be relative to a folder there."""
        full = path if not path or os.path.isabs(path) else os.path.join(os.getcwd(), path)
        if not (full + os.sep).startswith(self.root + os.sep):
            return path
        return os.path.normpath(full.removeprefix(self.root) or os.sep)  # A `..` may follow a folder that is not real.

    def place(self, path: str) -> str:
        """Where the changed entry lies, or would lie. Empty where that would lead back to the user's own."""
        step = path = os.path.abspath(path)
        while step != os.sep:
            if self._is_link(step):
                return ""
            step = os.path.dirname(step)
        return self.root + path.rstrip(os.sep)

    def add_folder(self, path: str, is_deleted: Callable[[str], bool]) -> str:
        """Gives `path` and its parents folders of their own in the tree, and returns the first."""
        if (path := os.path.abspath(path)) != os.sep:
            self.add_folder(os.path.dirname(path), is_deleted)
        place = self.root + path.rstrip(os.sep)
        if self._is_link(path) or not os.path.lexists(place):
            new = tempfile.mkdtemp(dir=os.path.dirname(self.root))
            with suppress(OSError):  # A folder may be entered and yet not listed.
                for name in () if is_deleted(path) else os.listdir(path):
                    os.symlink(_UNCHANGED + os.path.join(path, name), os.path.join(new, name))
            self.remove_link(path)
            try:
                os.rename(new, place)
            except OSError:  # Another rank was first.
                shutil.rmtree(new)
        return place

    def remove_link(self, path: str) -> None:
        """Its parent must have been added."""
        if self._is_link(path := os.path.abspath(path)):
            with suppress(OSError):
                os.remove(self.root + path)

    def add_project(self, working: str, is_direct: Callable[[str], bool]) -> None:
        """Adds the working folder, and the smaller ones in it. Those that `is_direct` accepts stay links."""
        waiting, left = deque([working]), _FIRST_ENTRIES
        while waiting and left > 0:
            with suppress(OSError), os.scandir(folder := waiting.popleft()) as listing:
                if len(entries := list(islice(listing, left + 1))) <= left:
                    left -= len(entries)
                    self.add_folder(folder, lambda _: False)
                    inner = [one.path for one in entries if one.is_dir(follow_symlinks=False) and one.name[0] != "."]
                    waiting.extend(one for one in inner if not is_direct(one))
        self.add_folder(working, lambda _: False)

    def _is_link(self, path: str) -> bool:
        with suppress(OSError):
            return os.readlink(self.root + path) == _UNCHANGED + path
        return False
