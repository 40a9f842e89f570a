"""Fork servers that have also imported the libraries on which each of a test's spawned ranks would spend seconds.

A library reads its variables as it loads, so a test that sets one, such as HF_ENDPOINT, must not preload it.
"""

import atexit
import contextlib
import os
from functools import cache
from unittest import mock

from accelerator_connector.launchers.process.state import this_process
from accelerator_connector.launchers.process.variables import setting
from accelerator_connector.launchers.supervisor import remote
from accelerator_connector.launchers.supervisor.preload import ForkServer, import_without_gc, preload

MODULES = {
    # Lightning reads the rank as it loads, so it is left to the ranks. Most of its time goes to torchmetrics.
    "transformers": [
        *(f"transformers.models.{name}.modeling_{name}" for name in ("auto", "llama", "qwen3", "mistral", "gpt2")),
        *("peft", "torchmetrics"),
    ],
    # DeepSpeed imports the second as an engine starts, and with it torch's compiler.
    "deepspeed": ["accelerator_connector.strategies.deepspeed.engine", "deepspeed.runtime.zero.muon.muon_optimizer"],
}


def preloading(libraries):
    """Within it, spawned ranks are forks of a process that has imported `libraries`, which are keys of `MODULES`."""
    return mock.patch.object(this_process, "fork_server", _server(" ".join(sorted(libraries))))


class LibraryServer(ForkServer):
    def __init__(self, libraries):
        super().__init__()
        self._libraries = libraries
        atexit.register(self.stop)

    def start_supervisor(self, main, variables, caller):
        super().start_supervisor(serve, {**variables, "PRELOADED_LIBRARIES": self._libraries}, caller)


#: Each starts with its first ranks, and ends with this process.
_server = cache(LibraryServer)


def serve():
    libraries = os.environ["PRELOADED_LIBRARIES"].split()
    modules = [name for library in libraries for name in MODULES[library]]
    preload()
    device = {"DS_ACCELERATOR": "cpu"} if "deepspeed" in libraries else {}
    with setting({"PYTORCH_NVML_BASED_CUDA_CHECK": "1", **device}):
        for name in ["pytest", "accelerator_connector.strategies.fully_sharded.engine", *modules]:
            with contextlib.suppress(ModuleNotFoundError):  # The tests that need it are skipped.
                import_without_gc(name)
    remote.serve()
