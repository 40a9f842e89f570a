"""A mount namespace in which overlayfs covers the user's folders, so that the kernel copies on write for any program.

Nothing outside the namespace sees these mounts. See the kernel's Documentation/filesystems/overlayfs.rst.
"""

import ctypes
import os
import re
import shutil
import signal
import struct
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .libc import call

# From linux/sched.h, mount.h, fcntl.h and capability.h.
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _RECEIVE_ONLY, _DETACH = 0x1000, 0x4000, 0x80000, 2
_MOUNT_SETATTR, _READ_ONLY, _AT_CWD, _NO_AUTOMOUNT = 442, 1, -100, 0x800
_CAPABILITY_VERSION = 0x20080522
#: Services listen on sockets in these, and a socket cannot be reached through overlayfs.
_SYSTEM = ("/boot", "/etc", "/run", "/snap", "/usr", "/var")
#: A network file system that does not answer would hold up the trial for ever.
_CHECK_SECONDS = 30
_OPEN = "/proc/self/fd"


def is_in(path: str, folders: Iterable[str]) -> bool:
    return os.path.join(path, "").startswith(tuple(os.path.join(folder, "") for folder in folders))


class OverlayMounts:
    """The `real` folders stay as they are. The `used` ones, such as the working folder, are covered wherever they lie.

    Changes go to `scratch`, which is among the real folders. No path has a link in it.
    """

    def __init__(self, scratch: str, real: Sequence[str], used: Sequence[str]) -> None:
        self._scratch, self._real, self._used = scratch, real, used
        self.covered: list[str] = []
        #: In a user namespace, the only user and group that it knows.
        self._owner: tuple[int, int] | None = None

    def obstacle(self) -> str | None:
        """Why `enter` would fail. A child tries it, since a process cannot leave a namespace that proves useless."""
        if sys.platform != "linux":
            return "only Linux has overlayfs"
        reading, writing = os.pipe()
        if not (child := os.fork()):
            try:
                signal.alarm(_CHECK_SECONDS)
                self.enter()
                os._exit(0)
            except OSError as error:
                os.write(writing, str(error.strerror).encode())
            finally:
                os._exit(1)
        os.close(writing)
        with open(reading) as pipe:
            reason = pipe.read() or f"mounting did not end within {_CHECK_SECONDS} s"
        return reason if os.waitpid(child, 0)[1] else None

    def enter(self) -> None:
        """For this process, which must have one thread, and for all that it starts."""
        self._unshare()
        # The system's later mounts, such as an automounter's, still arrive. None of ours goes back.
        _mount("none", "/", "", _RECURSIVE | _RECEIVE_ONLY)
        self._check_scratch()
        working, points = os.getcwd(), _mount_points()
        real = {folder: os.open(folder, os.O_PATH) for folder in sorted(self._real) if os.path.isdir(folder)}
        layers = os.open(self._scratch, os.O_PATH)
        for folder in list(self._folders_to_cover("/", points)):
            with suppress(OSError):  # Some file systems cannot be a layer.
                self._cover(folder, f"{_OPEN}/{layers}")
                self.covered.append(folder)
        os.close(layers)
        for folder, descriptor in real.items():
            if folder not in points or is_in(folder, self.covered):
                _mount(f"{_OPEN}/{descriptor}", folder, "", _BIND | _RECURSIVE)
            os.close(descriptor)
        for point in points:  # Landlock alone would let a program change a file's mode or times.
            if not is_in(point, [*real, *self.covered]):
                with suppress(OSError):
                    flags = struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
                    call("syscall", _MOUNT_SETATTR, _AT_CWD, os.fsencode(point), _NO_AUTOMOUNT, flags, len(flags))
        os.chdir(working)

    def can_write(self, path: str) -> bool:
        """Whether overlayfs can take a write there. It cannot copy what belongs to an unknown user or group."""
        if not is_in(path, self.covered):
            return False
        for step in (Path(path), *Path(path).parents) if self._owner else ():
            with suppress(OSError):
                if is_in(str(step), self.covered) and ((info := os.lstat(step)).st_uid, info.st_gid) != self._owner:
                    return False
        return True

    def drop_privileges(self) -> None:
        """A user namespace's maker may ignore the modes of its own files, and the script must not."""
        if self._owner and os.geteuid():
            call("capset", ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION, 0)), bytes(24))

    def release_scratch(self) -> None:
        """A folder cannot be removed while something is mounted on it."""
        if self.covered:
            with suppress(OSError):
                call("umount2", os.fsencode(self._scratch), _DETACH)

    def _unshare(self) -> None:
        with suppress(OSError):
            call("unshare", _NEW_MOUNTS)
            return
        user, group = os.geteuid(), os.getegid()
        try:
            call("unshare", _NEW_USER | _NEW_MOUNTS)
            settings = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
            for name, text in settings.items():
                Path("/proc/self", name).write_text(text)
        except OSError as error:
            raise OSError(error.errno, "this system allows no user namespaces") from error
        self._owner = user, group

    def _check_scratch(self) -> None:
        """Without extended attributes overlayfs still mounts, but cannot replace a folder."""
        folder = tempfile.mkdtemp(dir=self._scratch)
        os.makedirs(inner := f"{folder}/old/inner")
        try:
            self._cover(folder, self._scratch)
            shutil.rmtree(f"{folder}/old")
            os.makedirs(inner)
            call("umount2", os.fsencode(folder), _DETACH)
        except OSError as error:
            place = os.path.dirname(self._scratch)
            raise OSError(error.errno, f"overlayfs cannot keep its changes in {place}, the TMPDIR") from error

    def _folders_to_cover(self, folder: str, points: dict[str, str]) -> Iterator[str]:
        """The largest that hold no other mount, which overlayfs would hide."""
        used = [one for one in self._used if is_in(one, [folder])]
        if is_in(folder, self._real) or (is_in(folder, _SYSTEM) and not used):
            return
        below = [point for point in points if point != folder and is_in(point, [folder])]
        is_plain = points.get(folder) != "autofs" and folder not in _SYSTEM
        is_plain &= folder in used or not is_in(folder, _SYSTEM)
        if is_plain and not below:
            yield folder
            return
        children = {os.path.join(folder, Path(one).relative_to(folder).parts[0]) for one in {*below, *used} - {folder}}
        with suppress(OSError):
            entries = [one.path for one in os.scandir(folder) if one.is_dir(follow_symlinks=False)] if is_plain else []
            children.update(one for one in entries if folder == "/" or os.access(one, os.W_OK))
        for child in sorted(children):
            yield from self._folders_to_cover(child, points)

    def _cover(self, folder: str, scratch: str) -> None:
        layer = os.path.join(scratch, os.path.basename(tempfile.mkdtemp(dir=scratch)))
        os.mkdir(f"{layer}/work")
        # With these in the upper layer from the start, it does not matter who owns them.
        leading = {one for used in map(Path, (folder, *self._used)) for one in (used, *used.parents)}
        for one in sorted(one for one in leading if one.is_relative_to(folder)):
            (upper := Path(layer, "upper", one.relative_to(folder))).mkdir()
            upper.chmod(one.stat().st_mode | 0o700)
        lower = os.open(folder, os.O_PATH | os.O_DIRECTORY)  # A path's commas and colons would split the options.
        changes = os.open(layer, os.O_PATH)
        try:
            options = f"lowerdir={_OPEN}/{lower},upperdir={_OPEN}/{changes}/upper,workdir={_OPEN}/{changes}/work"
            _mount("overlay", folder, "overlay", 0, options + ",userxattr" * _is_in_user_namespace())
        finally:
            os.close(lower)
            os.close(changes)


def _is_in_user_namespace() -> bool:
    """Ours or a container's. There even root may set only the extended attributes that start with `user.`."""
    return Path("/proc/self/uid_map").read_text().split() != ["0", "0", str(2**32 - 1)]


def _mount_points() -> dict[str, str]:
    """Each with its file system's type."""
    points = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        point = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), line.split(b" ")[4])
        points[os.fsdecode(point)] = line.partition(b" - ")[2].split()[0].decode()
    return points


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())
