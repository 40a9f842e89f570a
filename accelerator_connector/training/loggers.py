"""Loggers. Any object with `log_metrics(metrics, step)` is one; it is called on rank 0 alone."""

import csv
import io
import json
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from fsspec.core import url_to_fs

from ..errors import ConfigurationError
from ..strategies.collectives import Collectives
from . import folders

__all__ = ["CSVLogger", "TensorBoardLogger"]

# A spreadsheet runs a cell that starts with one of these, and takes a leading quote to mean text.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


class FolderLogger:
    """Writes in `save_dir/name/version_N`, or with no arguments in the Trainer's run folder."""

    def __init__(
        self,
        save_dir: str | os.PathLike[str] | None = None,
        name: str | None = None,
        version: int | str | None = None,
    ) -> None:
        self.save_dir, self.name, self.version = save_dir, name, version
        self.log_dir: str | None = None
        self._writes = True

    def open(self, run_folder: Callable[[], str], collectives: Collectives) -> None:
        self._writes = collectives.rank == 0
        if self.log_dir is None and (self.save_dir, self.name, self.version) == (None, None, None):
            self.log_dir = run_folder()
        elif self.log_dir is None:
            self.log_dir = collectives.share(self._own_folder() if self._writes else None)

    def _own_folder(self) -> str:
        parent = folders.join(os.fspath(self.save_dir or "."), folders.RUNS if self.name is None else self.name)
        if self.version is None:
            return folders.new_version(parent)
        return folders.join(parent, f"version_{self.version}" if isinstance(self.version, int) else self.version)

    def _file(self, name: str) -> tuple[Any, str]:
        self.log_dir = self.log_dir or self._own_folder()
        files, folder = url_to_fs(self.log_dir)
        files.makedirs(folder, exist_ok=True)
        return files, folders.join(folder, name)

    def log_hyperparams(self, params: Any) -> None:
        if self._writes:
            settings = params if isinstance(params, Mapping) else vars(params)
            files, path = self._file("hparams.json")
            files.write_text(path, json.dumps(dict(settings), indent=1, default=repr, skipkeys=True))


class CSVLogger(FolderLogger):
    """Appends to `metrics.csv`, a row for each step or epoch that was logged."""

    _columns: list[str] | None = None

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not self._writes:
            return
        files, path = self._file("metrics.csv")
        row = {"step": step, **{_as_text(name): _plain(value) for name, value in metrics.items()}}
        if self._columns is not None and row.keys() <= set(self._columns):
            with files.open(path, "ab") as file:
                file.write(_csv(self._columns, [row], header=False))
            return
        earlier = csv.DictReader(io.StringIO(files.cat_file(path).decode("utf-8-sig") if files.exists(path) else ""))
        self._columns = list(dict.fromkeys([*(earlier.fieldnames or ()), *row]))
        # A new column means a new header. The old file stays whole until its replacement is.
        files.pipe_file(f"{path}.new", _csv(self._columns, [*earlier, row], header=True))
        files.mv(f"{path}.new", path)

    def finalize(self, status: str) -> None:
        self._columns = None


class TensorBoardLogger(FolderLogger):
    _writer: Any = None

    def __init__(
        self,
        save_dir: str | os.PathLike[str] | None = None,
        name: str | None = None,
        version: int | str | None = None,
    ) -> None:
        if find_spec("tensorboard") is None:
            raise ConfigurationError("TensorBoardLogger needs the package 'tensorboard'.", "pip install tensorboard")
        super().__init__(save_dir, name, version)

    @property
    def experiment(self) -> Any:
        """torch's SummaryWriter. On other ranks than 0, its methods do nothing."""
        if not self._writes:
            return _Silent()
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._file("")
            self._writer = SummaryWriter(self.log_dir)
        return self._writer

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self.experiment.add_scalar(name, value, step)

    def finalize(self, status: str) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_writer": None}


class _Silent:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


def _as_text(name: str) -> str:
    return f"'{name}" if name.startswith(_FORMULA_STARTS) or name.lstrip().startswith(_FORMULA_STARTS) else name


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return _as_text(value)
    return value.item() if hasattr(value, "item") else value


def _csv(columns: list[str], rows: list[dict[str, Any]], header: bool) -> bytes:
    text = io.StringIO()
    # Quoting the names keeps a semicolon in one from starting a new cell where that is the separator.
    if header:
        needs_quotes = any(";" in name or "\t" in name for name in columns)
        csv.writer(text, quoting=csv.QUOTE_ALL if needs_quotes else csv.QUOTE_MINIMAL).writerow(columns)
    csv.DictWriter(text, columns).writerows(rows)
    return text.getvalue().encode()
