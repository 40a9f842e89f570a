"""Runs a script or a module in a rank as `python` itself would."""

import builtins
import gc
import importlib.machinery
import os
import pkgutil
import re
import signal
import sys
import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ..._compat.cpython import EarlyTeardown, run_module_as_main
from ...errors import ConfigurationError
from ..process import hydra
from ..supervisor.preload import preload
from ..supervisor.rank_process import report_error, reseed
from .independent import reporting_independent_ranks

#: Libraries that must start before torch is imported.
BEFORE_TORCH = ("comet_ml", "coverage", "isaacgym")
# Finds a script that imports one of those, or sets a variable which torch reads as it loads.
_SETS_UP_TORCH = re.compile(
    rb"""(environ\[|setdefault\(|putenv\(|update\(\{?)\s*["']?"""
    rb"""(OMP_|KMP_|MKL_|OPENBLAS_|TORCH_LOGS|TORCH_CPP_|TORCHDYNAMO_|TORCHINDUCTOR_|PYTORCH_\w*ALLOC_CONF"""
    rb"""|FSSPEC_)|\b(import|from)\s+(%b)\b""" % "|".join(BEFORE_TORCH).encode()
)
# Before torch's import, these leave its loggers enabled, and redirect them.
_SETS_UP_LOGGING = re.compile(rb"\b(dictConfig|fileConfig)\(|\bsys\.(stdout|stderr)\s*=[^=]")
_IMPORTS_TORCH = re.compile(rb"^(import|from)\s+(torch|accelerator_connector)\b", re.MULTILINE)
#: The script's module, which exists before torch is preloaded.
_MAIN = ModuleType("__main__")


@dataclass(frozen=True)
class UserScript:
    """The script or module that `run` or `python` was given, with its arguments."""

    target: str
    arguments: tuple[str, ...]
    is_module: bool
    #: The interpreter's, such as -u.
    options: tuple[str, ...] = ()

    def must_import_torch_itself(self) -> bool:
        """Judged by its text, where that can be found without running anything. Refuses a script that is not there."""
        if self.is_module:
            bases = [Path(folder, *self.target.split(".")) for folder in [os.getcwd(), *sys.path]]
            paths = [path for base in bases for path in (base / "__main__.py", Path(f"{base}.py"))]
        elif os.path.exists(self.target):
            paths = [Path(self.target)]
        else:
            problem = f"There is no script {self.target!r} in {os.getcwd()}."
            raise ConfigurationError(problem, "Give its path, or -m and a module's name.")
        source = next((path.read_bytes() for path in paths if path.is_file()), b"")
        before_torch = _IMPORTS_TORCH.split(source, maxsplit=1)[0]
        return bool(_SETS_UP_TORCH.search(source) or _SETS_UP_LOGGING.search(before_torch))

    def preload(self) -> bool:
        """Imports torch, if the script allows that. Returns whether its ranks may now be forked from this process."""
        if self.must_import_torch_itself():
            return False
        own, sys.modules["__main__"] = sys.modules["__main__"], _MAIN  # dill keeps the one that it finds.
        try:
            return preload()
        finally:
            sys.modules["__main__"] = own

    def __call__(self, _local_rank: int) -> None:
        hydra.name_folder_by_launchers_start()
        sys.orig_argv = [sys.executable, *(["-m"] if self.is_module else []), self.target, *self.arguments]
        self.run_as_main(reporting_independent_ranks())

    def run_as_main(self, around: AbstractContextManager[None] | None = None) -> None:
        """In a process that has done nothing but import. `around` surrounds the script, and sees its exception."""
        reseed()
        tempfile.tempdir = None  # An import has chosen it, and the script may yet set TMPDIR.
        try:
            with around or nullcontext():
                self._run()
        except SystemExit:
            raise
        except BaseException as error:
            hidden = (__name__, run_module_as_main.__module__)
            while error.__traceback__ and error.__traceback__.tb_frame.f_globals.get("__name__") in hidden:
                error.__traceback__ = error.__traceback__.tb_next
            sys.excepthook(type(error), error, error.__traceback__)
            report_error(error)
            sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)

    def _run(self) -> None:
        main = sys.modules["__main__"] = _MAIN
        if "__mp_main__" in sys.modules:  # The name under which a spawned worker pickles the script's classes.
            sys.modules["__mp_main__"] = main
        if gc.get_freeze_count():
            EarlyTeardown(main)
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        path = os.path.join(os.getcwd(), self.target)
        if self.is_module:
            _put_first_on_path(os.getcwd())
            run_module_as_main(self.target)
        elif pkgutil.get_importer(path):  # A folder or a zip file.
            _put_first_on_path(path, even_if_safe=True)
            run_module_as_main("__main__", alter_argv=False)
        else:
            _put_first_on_path(os.path.dirname(os.path.realpath(path)))
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _put_first_on_path(folder: str, even_if_safe: bool = False) -> None:
    """Puts `folder` in place of the launcher's own folder, which -P and -I leave out."""
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder
    elif even_if_safe:
        sys.path.insert(0, folder)
