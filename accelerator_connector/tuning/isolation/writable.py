"""The folders in which trials really write. One that is missing is made, since only what exists can be let through."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

from ..._compat.cpython_functions import replace_everywhere
from ...errors import ConfigurationError
from .caches import DOWNLOADS


@contextmanager
def writable_folders(folders: Sequence[str]) -> Iterator[list[str]]:
    """Gives those of the `folders` and their parents that had to be made. It removes what is still empty at the end."""
    with ExitStack() as cleanup:

        def make(folder: str) -> list[str]:
            path = Path(os.path.realpath(folder))
            missing = [str(one) for one in (*reversed(path.parents), path) if not one.is_dir()]
            for one in missing:
                os.mkdir(one)
                cleanup.callback(_remove_if_empty, one)
            return missing

        made = []
        for folder in folders:
            if Path.cwd().is_relative_to(os.path.realpath(folder)):
                problem = (
                    f"--writable {folder!r} holds the working folder, so each trial could change all of your project."
                )
                raise ConfigurationError(
                    problem, "Name a folder that has only what the script prepares, such as its data."
                )
            try:
                made += make(folder)
            except OSError as error:
                problem = f"--writable {folder!r} is not a folder, and cannot be made: {error.strerror}."
                raise ConfigurationError(problem, "Name a folder in which you may write.") from None
        for cache in DOWNLOADS:
            with suppress(OSError):
                make(cache.folder())
        yield made


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def hide_until_made(folders: Sequence[str], markers: str, real_path: Callable[[str], str]) -> None:
    """To Python code these folders are missing until it makes or fills them, as they are without `tune`."""
    access, listdir, names = os.access, os.listdir, {os.path.basename(folder) for folder in folders}

    def marker(folder: str) -> str:
        return os.path.join(markers, f"made-{folders.index(folder)}")

    def is_hidden(folder: str) -> bool:
        if folder not in folders or access(marker(folder), os.F_OK) or not access(folder, os.F_OK):
            return False
        return all(is_hidden(os.path.join(folder, name)) for name in listdir(folder))

    def hiding(original: Any) -> Any:
        @wraps(original)
        def call(path: Any, *args: Any, **options: Any) -> Any:
            if not isinstance(path, int) and options.get("dir_fd") is None:
                parent, name = os.path.split(os.path.abspath(real_path(os.fsdecode(path))))
                if name in names and is_hidden(folder := os.path.join(os.path.realpath(parent), name)):
                    if original.__name__ == "mkdir":
                        return Path(marker(folder)).touch()
                    raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            return original(path, *args, **options)

        return call

    replace_everywhere({id(one): hiding(one) for one in (os.stat, os.mkdir)})
