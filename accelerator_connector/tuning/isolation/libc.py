"""Calls the C library, for what Python's `os` lacks."""

import ctypes
import os


def call(name: str, *arguments: object) -> int:
    words = [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    if (result := function(*words)) < 0:
        raise OSError(ctypes.get_errno(), f"{name} failed: {os.strerror(ctypes.get_errno())}")
    return int(result)
