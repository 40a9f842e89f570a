"""Keeps a trial from changing the user's files, or reporting to an experiment tracker."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .landlock import allow_writes_only_in
from .overlay import FileOverlay

#: Devices, shared memory and the process's own settings.
_SYSTEM = ("/dev", "/proc", "/sys", "/run/shm")
#: Downloads and compiled kernels are worth keeping for the next trial. A cache's variable -> its default folder.
_CACHES = {
    "XDG_CACHE_HOME": "~/.cache",
    "TRITON_CACHE_DIR": "~/.triton/cache",
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
    **dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"), ""),
    "TORCHINDUCTOR_CACHE_DIR": "",
}
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
}


def isolate(scratch: str, writable: Sequence[str]) -> None:
    """From now on this process and its children write only in `scratch`, in caches and in the `writable` folders.

    Call it before any thread starts.
    """
    temporary = os.path.join(scratch, "tmp")
    os.makedirs(temporary, exist_ok=True)
    tempfile.tempdir = temporary
    os.environ.update(_TRACKERS_OFF, TMPDIR=temporary, MLFLOW_TRACKING_URI=f"sqlite:///{temporary}/mlflow.db")
    sys.dont_write_bytecode = True
    folders = [os.path.realpath(folder) for folder in (scratch, *_SYSTEM, *_caches(temporary), *writable)]
    FileOverlay(os.path.join(scratch, "files"), folders).install()
    allow_writes_only_in(folders)


def _caches(temporary: str) -> list[str]:
    """Those that exist, and do not hold the user's project. Another is moved into `temporary`."""
    kept = []
    for variable, default in _CACHES.items():
        if not (folder := os.path.expanduser(os.environ.get(variable) or default)):
            continue
        if not os.path.isdir(folder):
            os.environ[variable] = os.path.join(temporary, variable.lower())
        elif not Path.cwd().is_relative_to(os.path.realpath(folder)):
            kept.append(folder)
    return kept
