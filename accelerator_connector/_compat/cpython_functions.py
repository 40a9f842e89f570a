"""Replaces functions of the standard library in every place that has kept one."""

import os
import pathlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

#: The import system calls these modules' functions, and so cannot run a replacement that imports.
_BUILT_IN = ("posix", "_io")


def replace_everywhere(replacements: Mapping[int, Any]) -> None:
    """`replacements` has the new function for each old one's `id`."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name not in _BUILT_IN:
            found = {key: replacements[id(value)] for key, value in vars(module).items() if id(value) in replacements}
            vars(module).update(found)
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([replacements[id(one)] for one in supported if id(one) in replacements])
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10's pathlib keeps its own.
        kept = vars(type(accessor)).items()
        vars(accessor).update({key: replacements[id(value)] for key, value in kept if id(value) in replacements})
