"""Linux's Landlock, with which any process may give up its right to write. It binds native code and children too."""

import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from .libc import call

# From linux/landlock.h. The system calls have the same numbers on every architecture that torch runs on.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38
#: Each version's further rights: to write, remove and make files; to move them between folders; to truncate them.
_WRITE_RIGHTS = (1 << 1 | 0x1FF << 4, 1 << 13, 1 << 14)
_FILE_RIGHTS = 1 << 1 | 1 << 14


def has_landlock() -> bool:
    return _version() > 0


def allow_writes_only_in(folders: Iterable[str]) -> None:
    """For this thread, and the threads and processes that it starts. It does nothing unless `has_landlock()`."""
    if not (rights := sum(_WRITE_RIGHTS[: _version()])):
        return
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in folders:
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_PATH)
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    with suppress(OSError):  # A script may open /dev/stdout, which leads to a file.
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights & _FILE_RIGHTS, 2), 0)
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _version() -> int:
    with suppress(OSError):
        return call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    return 0
