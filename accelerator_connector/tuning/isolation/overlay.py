"""Sends what Python code writes to a scratch folder, where the same code finds it again under the path that it used."""

import builtins
import errno
import hashlib
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any
from uuid import uuid4

from ..._compat.cpython_functions import replace_everywhere
from .mirror import MirrorTree
from .native import native_openers

#: A file that is opened for an update is copied first, up to this size.
_LARGEST_COPY = 1 << 30
#: Starts the target of a link that the overlay has made itself. It does not change where the link leads.
_STAND_IN = "/./."
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
#: The keywords under which the replaced functions take their paths, in the order of their positions.
_PATH_KEYWORDS = ("file", "path", "src", "dst")
#: The overlay's own calls, and those of a function that it has redirected, go straight to the file system.
_is_inside: ContextVar[bool] = ContextVar("is_inside", default=False)


class FileOverlay:
    """A copy-on-write view of the file system. It leaves alone the real paths that `is_direct` accepts.

    A written file lies in the `tree`, and a deleted one has a marker in the folder `deleted`. Processes may share both.
    """

    def __init__(self, tree: MirrorTree, deleted: str, is_direct: Callable[[str], bool], mounts: Sequence[str]) -> None:
        """The `mounts` can be written in directly, but not removed or renamed."""
        self._tree, self._deleted, self._accepts, self._mounts = tree, deleted, is_direct, mounts

    def install(self) -> None:
        """Replaces the functions for the rest of this process, also where a module has imported one by name."""
        handlers: dict[Any, Callable[..., Any]] = {
            builtins.open: self._open,
            os.open: self._os_open,
            os.mkdir: self._mkdir,
            os.chdir: self._chdir,
            os.listdir: self._listdir,
            os.scandir: self._scandir,
            shutil.rmtree: self._remove,
            **dict.fromkeys((os.stat, os.lstat, os.access, os.readlink), self._read),
            **dict.fromkeys((os.chmod, os.chown, os.utime, os.truncate), self._update),
            **dict.fromkeys((os.remove, os.unlink, os.rmdir), self._remove),
            **dict.fromkeys((os.rename, os.replace), self._rename),
            **dict.fromkeys((os.link, os.symlink), self._link),
            **dict.fromkeys([os.listxattr, os.getxattr] if sys.platform == "linux" else [], self._read),
            **dict.fromkeys([os.setxattr] if sys.platform == "linux" else [], self._update),
        }
        replacements = {id(one): _replacement(one, partial(_with_paths, handler)) for one, handler in handlers.items()}
        places: dict[str, Callable[[str], str]] = {
            "read": partial(self._current, follows_link=True),
            "write": self._writable,
            "database": self._database,
        }
        for function, opener in native_openers():
            replacements[id(function)] = _replacement(function, partial(opener.call, places[opener.access]))
        replace_everywhere(replacements)

    # Where a path is.

    def _marker(self, path: str) -> str:
        return os.path.join(self._deleted, hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest())

    def _is_deleted(self, path: str) -> bool:
        if not os.path.isdir(self._deleted):
            return False
        parts = os.path.abspath(path).split(os.sep)
        return any(os.path.exists(self._marker(os.sep.join(parts[:end]))) for end in range(2, len(parts) + 1))

    def _is_direct(self, path: str, follows_link: bool = True) -> bool:
        is_stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/"))
        real = _resolved(path, follows_link)
        is_mount = not follows_link and real in self._mounts
        return is_stream or (self._accepts(real) and not is_mount and not self._is_deleted(path))

    def _past_links(self, path: str, follows_last: bool, links_left: int = 40) -> str:
        """Follows links, first those that the script has made. One may lead back to the user's files."""
        parts = os.path.abspath(path := self._tree.real_path(path)).split(os.sep)
        for end in range(2, len(parts) + follows_last):
            if not os.path.lexists(copy := self._tree.root + os.sep.join(parts[:end])):
                break
            if os.path.islink(copy) and not _is_stand_in(copy):
                if not self._tree.place(os.sep.join(parts[:end])):
                    break
                if not links_left:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                target = os.path.join(os.sep, *parts[: end - 1], os.readlink(copy), *parts[end:])
                return self._past_links(target, follows_last, links_left - 1)
        if not path or self._is_direct(path, follows_last) or self._is_deleted(path):
            return path
        # Two paths to one of the user's files must lead to one copy.
        real = _resolved(path, follows_last)
        is_same = real == os.path.abspath(path) or not links_left
        return path if is_same else self._past_links(real, follows_last, links_left - 1)

    def _current(self, path: str, follows_link: bool = False) -> str:
        """Where `path` is read. A folder that is in both places is the real one."""
        path = self._past_links(path, follows_link)
        copy = self._tree.place(path)
        has_copy = os.path.lexists(copy) and not (os.path.isdir(copy) and os.path.isdir(path))
        return copy if path and (has_copy or self._is_deleted(path)) else path

    def _writable(self, path: str, keeps_content: bool = False, follows_link: bool = True) -> str:
        """Where `path` is written."""
        path = self._past_links(path, follows_link)
        if not path or self._is_direct(path, follows_link):
            return path
        parent, current = os.path.dirname(os.path.abspath(path)), self._current(path)
        if not os.path.isdir(self._current(parent)):
            code = errno.ENOTDIR if os.path.lexists(self._current(parent)) else errno.ENOENT
            raise OSError(code, os.strerror(code), path)
        copy = os.path.join(self._add_folder(parent), os.path.basename(os.path.abspath(path)))
        if follows_link and _is_stand_in(copy):
            current = os.readlink(copy)
            os.remove(copy)
        if current != copy and os.path.isdir(current) and (follows_link or not os.path.islink(current)):
            return self._add_folder(path)
        if keeps_content and current != copy and os.path.exists(current):
            self._copy(path, current, copy)
        self._tree.remove_link(path)
        return copy

    def _copy(self, path: str, current: str, copy: str) -> None:
        """Several ranks may open the file at once. All of them get the first copy that is complete."""
        if os.path.getsize(current) > _LARGEST_COPY:
            problem = "A trial writes to a copy, and this file is over 1 GiB. Open it for reading only"
            raise PermissionError(errno.EACCES, problem, path)
        complete = shutil.copyfile(current, os.path.join(os.path.dirname(self._tree.root), uuid4().hex))
        self._tree.remove_link(path)
        with suppress(FileExistsError):
            os.link(complete, copy)
        os.remove(complete)

    def _database(self, path: str) -> str:
        """SQLite opens a file for writing even to read it. It reports by itself a write that does not work."""
        if path.startswith((":memory:", "file:")):
            return path
        with suppress(OSError):
            return self._writable(path, keeps_content=True)
        return self._current(path, follows_link=True)

    def _add_folder(self, path: str) -> str:
        return self._tree.add_folder(path, self._is_deleted)

    def _names(self, path: str) -> dict[str, str]:
        """A folder's entries, each with the folder that really holds it."""
        path = self._past_links(path, follows_last=True)
        current, copy = self._current(path), self._tree.place(path)
        names = dict.fromkeys(os.listdir(current), current)
        if current != copy and os.path.isdir(self._deleted):
            names = {name: current for name in names if not os.path.exists(self._marker(os.path.join(path, name)))}
        for name in os.listdir(copy) if os.path.isdir(copy) else ():
            if self._tree.place(entry := os.path.join(path, name)):
                names[name] = current if self._current(entry) == entry else copy
        return names

    # What each function does. The first argument is the original.

    def _read(self, call: Any, path: str, /, *args: Any, **options: Any) -> Any:
        follows_link = call.__name__ not in ("lstat", "readlink") and options.get("follow_symlinks", True)
        return call(self._current(path, follows_link), *args, **options)

    def _update(self, call: Any, path: str, /, *args: Any, **options: Any) -> Any:
        return call(self._writable(path, keeps_content=True), *args, **options)

    def _open(self, call: Any, path: str, /, mode: str = "r", *args: Any, **options: Any) -> Any:
        if options.get("opener") or len(args) > 5:  # The opener makes its own call.
            _is_inside.set(False)
            return call(path, mode, *args, **options)
        writes = not set(mode).isdisjoint("wax+")
        place = self._writable(path, "w" not in mode) if writes else self._current(path, follows_link=True)
        return call(place, mode, *args, **options)

    def _os_open(self, call: Any, path: str, /, flags: int, *args: Any, **options: Any) -> Any:
        place = self._writable(path, not flags & os.O_TRUNC) if flags & _WRITE_FLAGS else self._current(path, True)
        return call(place, flags, *args, **options)

    def _mkdir(self, call: Any, path: str, /, *args: Any, **options: Any) -> Any:
        if os.path.lexists(current := self._current(path)):
            if os.path.isdir(current):
                self._writable(path)  # Native code may be about to write in it.
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return call(self._writable(path), *args, **options)

    def _chdir(self, call: Any, path: str, /) -> Any:
        current = self._current(path, follows_link=True)
        return call(self._writable(path) if os.path.isdir(current) else current)

    def _remove(self, call: Any, path: str, /, *args: Any, **options: Any) -> None:
        path = self._past_links(path, follows_last=False)
        copy, current = self._tree.place(path), self._current(path)
        if self._is_direct(path, follows_link=False) or not os.path.lexists(current):
            return call(current, *args, **options)  # type: ignore[no-any-return]
        if call.__name__ == "rmdir" and self._names(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        if os.path.lexists(copy):
            call(copy, *args, **options)
        return self._mark_deleted(path)

    def _mark_deleted(self, path: str) -> None:
        if os.path.lexists(path):
            os.makedirs(self._deleted, exist_ok=True)
            open(self._marker(path), "w").close()
            self._add_folder(os.path.dirname(os.path.abspath(path)))
            self._tree.remove_link(path)

    def _rename(self, call: Any, source: str, target: Any, /) -> None:
        source, target = self._past_links(source, follows_last=False), os.fsdecode(target)
        current, is_direct = self._current(source), self._is_direct(source, follows_link=False)
        place = self._writable(target, follows_link=False)
        if is_direct or current != source or not os.path.lexists(source):
            _move(call, current, place)
        else:  # The user's own stays where it is.
            with suppress(FileNotFoundError):
                (os.rmdir if os.path.isdir(place) and not os.path.islink(place) else os.remove)(place)
            if os.path.isdir(source):
                _is_inside.set(False)  # It has the script's own changes too.
                os.makedirs(target, exist_ok=True)
                for name in os.listdir(source):
                    os.rename(os.path.join(source, name), os.path.join(target, name))
                _is_inside.set(True)
                shutil.rmtree(self._tree.place(source), ignore_errors=True)
            elif self._is_direct(self._past_links(target, follows_last=False), follows_link=False):
                shutil.copy2(source, place, follow_symlinks=False)
            else:
                _make_stand_in(source, place)
        if not is_direct:
            self._mark_deleted(source)

    def _link(self, call: Any, source: str, target: Any, /, *args: Any, **options: Any) -> Any:
        source = self._writable(source, keeps_content=True) if call.__name__ == "link" else source
        return call(source, self._writable(os.fsdecode(target), follows_link=False), *args, **options)

    def _listdir(self, _call: Any, path: str, /) -> list[str]:
        return list(self._names(path))

    def _scandir(self, call: Any, path: str, /) -> Any:
        real = self._past_links(path, follows_last=True)
        if real == path and not (os.path.isdir(self._tree.place(path)) or os.path.isdir(self._deleted)):
            return call(path)
        names = self._names(path)
        entries = [one for folder in set(names.values()) for one in call(folder) if names.get(one.name) == folder]
        return _FolderEntries(_FolderEntry(one, path) for one in entries)


class _FolderEntry:
    """An `os.DirEntry` with the path under which the script knows it."""

    def __init__(self, entry: os.DirEntry[str], folder: str) -> None:
        self._entry, self.path = entry, os.path.join(folder, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _FolderEntries:
    """What `os.scandir` returns: an iterator, and its own context manager."""

    def __init__(self, entries: Iterator[_FolderEntry]) -> None:
        self._entries = entries

    def __next__(self) -> _FolderEntry:
        return next(self._entries)

    def __iter__(self) -> "_FolderEntries":
        return self

    def close(self, *_: object) -> None:
        pass

    __enter__, __exit__ = __iter__, close


def _resolved(path: str, follows_last: bool) -> str:
    folder, name = os.path.split(os.path.abspath(path))
    return os.path.realpath(path) if follows_last else os.path.join(os.path.realpath(folder), name)


def _move(rename: Any, source: str, target: str) -> None:
    """The trial's mounts divide what is one file system to the script, and overlayfs cannot rename an old folder."""
    try:
        rename(source, target)
    except OSError as error:
        is_folder = os.path.lexists(target) and stat.S_ISDIR(os.lstat(target).st_mode)
        # A writable folder can be filled, but not replaced.
        if error.errno != errno.EXDEV and not (is_folder and error.errno in (errno.EBUSY, errno.EACCES)):
            raise
        if not is_folder:
            with suppress(FileNotFoundError):
                os.lstat(source)
                os.remove(target)
            shutil.move(source, target)
        elif os.listdir(target):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), target) from None
        else:
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            shutil.rmtree(source)


def _make_stand_in(source: str, place: str) -> None:
    """A link in place of a renamed file of the user's, which may be too large to copy."""
    os.symlink(_STAND_IN + os.path.abspath(source), place)


def _is_stand_in(place: str) -> bool:
    return os.path.islink(place) and os.readlink(place).startswith(_STAND_IN + os.sep)


def _replacement(original: Any, handler: Callable[..., Any]) -> Any:
    def call(*args: Any, **options: Any) -> Any:
        if _is_inside.get():
            return original(*args, **options)
        token = _is_inside.set(True)
        try:
            return handler(original, *args, **options)
        finally:
            _is_inside.reset(token)

    if isinstance(original, type):  # An annotation such as `safe_open | None` needs a class.
        return type(original.__name__, (), {"__new__": lambda _, *args, **options: call(*args, **options)})
    return update_wrapper(call, original)


def _with_paths(handler: Callable[..., Any], original: Any, /, *args: Any, **options: Any) -> Any:
    """Calls `handler` with the paths first, and the first as text. A call by descriptor is left alone."""
    args = (*args, *(options.pop(name) for name in _PATH_KEYWORDS if name in options)) or (".",)
    folders = {name: options.pop(name) for name in list(options) if name.endswith("dir_fd")}
    if not isinstance(args[0], str | bytes | os.PathLike) or set(folders.values()) - {None}:
        return original(*args, **options, **folders)
    if isinstance(args[0], bytes) and original.__name__ in ("listdir", "scandir", "readlink"):  # They answer in bytes.
        return original(*args, **options)
    return handler(original, os.fsdecode(args[0]), *args[1:], **options)
