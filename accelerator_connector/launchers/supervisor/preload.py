"""Imports torch once, for ranks to be forked from: in `run`, in a script's first child, or in spawn's fork server."""

import gc
import importlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable

from ..._compat.cpython import interpreter_options
from ..._utils.values import parse_bool
from ...environments.detection.variables import malformed, text
from ..process import signals
from ..process.connection import close_in_forks
from ..process.lifetime import skip_native_destructors, tied_to_this_thread
from ..process.variables import cuda_has_started, setting

#: Has a script's ranks start as new interpreters, under `run` and under `python`.
_NO_PRELOAD = "ACCELERATOR_CONNECTOR_NO_PRELOAD"
#: Variables that are read as the interpreter starts or as torch loads, by the start of their names.
_READ_AT_IMPORT = (
    *("PYTHON", "LD_", "DYLD_", "LANG", "LC_", "TZ", "TMP", "MALLOC_", "COVERAGE_"),
    *("TORCH", "PYTORCH_", "ATEN_", "TRITON_", "CUDA_", "HIP_", "ROCR_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_", "NPY_", "FSSPEC_"),
)
#: Any optimizer imports `_dynamo`. Ours are given by name, since they are in a higher layer.
_NEEDED_BY_EVERY_RANK = (
    *("torch", "torch._dynamo"),
    *("accelerator_connector.training.trainer.trainer", "accelerator_connector.training.runtime.runtime"),
)


def preloading_is_wanted() -> bool:
    if (is_off := parse_bool(text(os.environ, _NO_PRELOAD) or "0")) is None:
        raise malformed(os.environ, _NO_PRELOAD, "1 or 0")
    return not is_off


def preload() -> bool:
    """Imports what every rank needs. Returns whether this process is now safe to fork."""
    if sys.platform != "linux":  # macOS's system libraries do not survive a fork.
        return False
    # Asked in the usual way, `torch.cuda.is_available()` would start the driver.
    with setting({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}):
        import_without_gc(*_NEEDED_BY_EVERY_RANK)
    gc.freeze()  # No user code has run. The forks' collections, those at exit too, now skip torch's objects.
    skip_native_destructors()
    # A fork would lack the threads that a debugger or a start-up hook has started.
    return threading.active_count() == 1 and not cuda_has_started()


def import_without_gc(*names: str) -> None:
    """Imports with the collector off. It would pass over the new objects again and again, and find nothing."""
    collecting = gc.isenabled()
    if collecting:
        gc.collect(1)  # The user's newest objects get the pass that the import would have caused.
    gc.disable()
    try:
        for name in names:
            importlib.import_module(name)
    finally:
        if not gc.get_freeze_count():  # This moves them to the oldest generation, without a pass.
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()


def python_calling(function: Callable[[], object], descriptor: int) -> list[str]:
    """A command that calls `function` in an interpreter like this one, with `descriptor` in `sys.argv[1]`."""
    code = (
        "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
        f"from {function.__module__} import {function.__name__} as main; main()"
    )
    path = json.dumps([str(entry) for entry in sys.path])
    return [sys.executable, *interpreter_options(), "-c", code, str(descriptor), path]


class ForkServer:
    """A preloaded process that forks supervisors. It starts on first use, and again if a variable it read changes."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def start_supervisor(self, main: Callable[[], object], variables: dict[str, str], caller: socket.socket) -> None:
        """The supervisor gets `caller` and this process's standard streams as they are now. The server runs `main`."""
        read = {name: value for name, value in variables.items() if name.startswith(_READ_AT_IMPORT)}
        read["stop signals"] = str(signals.stop_signals())  # It passes an ignored SIGHUP on to the ranks.
        with self._lock:
            if self.process is None or self.process.poll() is not None or self._read != read:
                self.stop()
                ours, theirs = socket.socketpair()
                self._requests = close_in_forks(ours)
                with theirs:
                    command = python_calling(main, fd := theirs.fileno())
                    if signals.in_main_thread():  # Otherwise it ends when it finds its socket closed, after importing.
                        command = tied_to_this_thread(command)
                    self.process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, pass_fds=[fd])
                self._read: dict[str, str] = read
            socket.send_fds(self._requests, [b"."], [caller.fileno(), 1, 2])

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            self._requests.close()
            process.kill()
            process.wait()
