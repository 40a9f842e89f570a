"""The functions that scripts commonly give a path, and that open it in native code, which the overlay cannot see."""

import os
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

Access = Literal["read", "write", "database"]


class NativeOpener(NamedTuple):
    """A row of the table. The path is the argument at `position`, or the one named `keyword`."""

    module: str
    name: str
    position: int
    keyword: str
    access: Access

    def call(self, place: Callable[[str], str], original: Any, /, *args: Any, **options: Any) -> Any:
        """With the path that `place` gives. An open file is passed on."""

        def placed(key: int | str, value: Any) -> Any:
            is_path = key in (self.position, self.keyword) and isinstance(value, str | os.PathLike)
            return place(os.fsdecode(value)) if is_path else value

        options = {name: placed(name, value) for name, value in options.items()}
        return original(*(placed(*each) for each in enumerate(args)), **options)


_OPENERS = (
    NativeOpener("torch", "save", 1, "f", "write"),
    NativeOpener("torch", "load", 0, "f", "read"),
    NativeOpener("safetensors.torch", "save_file", 1, "filename", "write"),
    NativeOpener("safetensors", "safe_open", 0, "filename", "read"),
    NativeOpener("_sqlite3", "connect", 0, "database", "database"),
)


def native_openers() -> Iterator[tuple[Any, NativeOpener]]:
    """Each installed function, with its row."""
    for opener in _OPENERS:
        if find_spec(opener.module):
            yield getattr(import_module(opener.module), opener.name), opener
