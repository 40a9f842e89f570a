"""The folders in which libraries keep downloads and compiled kernels, which are worth keeping for the next trial."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LibraryCache:
    """A variable may name a folder that holds the user's files too, so there the entries must be the library's."""

    #: Where the library looks, in its order. The last is its default.
    places: tuple[str, ...]
    #: Matches the names that the library gives its entries.
    entries: str

    def folder(self) -> str:
        """The first place whose variable is set."""
        place = next(one for one in self.places if all(map(os.environ.get, re.findall(r"\$(\w+)", one))))
        return os.path.realpath(os.path.expanduser(os.path.expandvars(place)))

    def is_separate(self) -> bool:
        """Whether the folder is the library's alone."""
        folder, names = self.folder(), []
        if folder != os.path.realpath(os.path.expanduser(self.places[-1])):
            with suppress(OSError):
                names = os.listdir(folder)
        return not Path.cwd().is_relative_to(folder) and all(re.fullmatch(self.entries, name) for name in names)


def _in_cache(path: str) -> tuple[str, str]:
    return f"$XDG_CACHE_HOME/{path}", f"~/.cache/{path}"


def _hugging_face(variable: str, name: str, entries: str) -> LibraryCache:
    return LibraryCache((f"${variable}", f"$HF_HOME/{name}", *_in_cache(f"huggingface/{name}")), entries)


DOWNLOADS = (
    _hugging_face("HF_HUB_CACHE", "hub", r"(models|datasets|spaces|kernels)--.+|\.locks|version.*\.txt|CACHEDIR\.TAG"),
    _hugging_face("HF_XET_CACHE", "xet", r"https?_.+|logs"),
    _hugging_face("HF_DATASETS_CACHE", "datasets", r".+\.lock|.+___.+|downloads|csv|generator|json|parquet|text"),
    _hugging_face("HF_MODULES_CACHE", "modules", r"__\w+__(\.py)?|\w+_modules"),
    LibraryCache(("$TORCH_HOME/hub", *_in_cache("torch/hub")), r"checkpoints|trusted_list|.+_.+_.+"),
)
#: By the variable that moves each.
COMPILED = {
    "TRITON_CACHE_DIR": LibraryCache(("$TRITON_CACHE_DIR", "~/.triton/cache"), r"[\w-]{32,}"),
    "CUDA_CACHE_PATH": LibraryCache(("$CUDA_CACHE_PATH", "~/.nv/ComputeCache"), r"[0-9a-f]|index"),
    "TORCH_EXTENSIONS_DIR": LibraryCache(("$TORCH_EXTENSIONS_DIR", *_in_cache("torch_extensions")), r"py\d+_\w+"),
    "TORCHINDUCTOR_CACHE_DIR": LibraryCache(
        (
            "$TORCHINDUCTOR_CACHE_DIR",
            "$TMPDIR/torchinductor_$USER",
            "/tmp/torchinductor_$USER",
            "/tmp/torchinductor_root",
        ),
        r"[a-z2-7]{2}|aotautograd|cache|fxgraph|locks|precompiled_headers|triton",
    ),
}
