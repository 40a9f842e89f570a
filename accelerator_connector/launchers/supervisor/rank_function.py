"""Work that is sent to spawned or forked ranks, with the caller's random states and torch settings."""

import contextlib
import gc
import importlib
import io
import random
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter

import cloudpickle
import torch

from ..._utils.rng import from_bytes, to_bytes
from ...errors import ConfigurationError
from ..process import pickling
from ..process.state import this_process
from ..process.variables import chosen_threads
from .rank_process import report_error, reseed

#: Attributes of `torch.backends`.
_BACKEND_SWITCHES = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled"),
    *(f"{owner}fp32_precision" for owner in ("", "cuda.matmul.", "cudnn.", "cudnn.conv.", "cudnn.rnn.")),
)


class RankFunction:
    """A function to call in each rank, which sends its result or its error to the supervisor."""

    def __init__(self, function: Callable[[int], object], forked: bool, devices: Sequence[str] = ()) -> None:
        """With several `devices`, one for each local rank, the CUDA tensors in `function` arrive on the rank's own."""
        self._devices = devices if len(devices) > 1 else ()
        self._function: Callable[[int], object] | bytes = (
            function if forked else _pickled(function, "What was given", bool(self._devices))
        )
        self._settings = _CallerSettings()
        self._forked = forked

    def __call__(self, local_rank: int) -> None:
        try:
            self._settings.apply(self._forked)
            if self._devices:
                pickling.own_device.set(torch.device(self._devices[local_rank]))
            function = cloudpickle.loads(self._function) if isinstance(self._function, bytes) else self._function
            this_process.tell_supervisor("result", _pickled(function(local_rank), "The result"))
            # A script's globals live through a collection at exit, which is how Python learns to close a file before
            # the one that it wraps. The function's globals and arguments get the same.
            gc.collect()
        except SystemExit:
            raise
        except BaseException as error:
            report_error(error)
            sys.exit(1)


def _pickled(value: object, what: str, to_own_device: bool = False) -> bytes:
    """Unlike multiprocessing's pickler, this one copies tensors, and leaves the caller's out of shared memory."""
    try:
        pickling.dump(value, buffer := io.BytesIO(), to_own_device)
        return buffer.getvalue()
    except Exception as error:
        raise ConfigurationError(
            f"{what} cannot be sent to another process: {type(error).__name__}: {error}.",
            "Open files, locks, generators and the like inside the rank, and return plain data. "
            "The strategies 'ddp' and 'ddp_fork' send nothing to their ranks.",
        ) from error


class _CallerSettings:
    """The caller's random states and global torch settings."""

    def __init__(self) -> None:
        self._python = random.getstate()
        numpy = sys.modules.get("numpy.random")
        self._numpy = numpy.get_state() if numpy else None
        self._seed, self._torch = torch.initial_seed(), to_bytes(torch.get_rng_state())
        self._dtype, self._threads = torch.get_default_dtype(), chosen_threads()
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self._switches = {name: attrgetter(name)(torch.backends) for name in _BACKEND_SWITCHES}
        self._matmul, self._cudnn_tf32 = "highest", True
        # These two raise once the newer `fp32_precision` switches disagree with them.
        with contextlib.suppress(RuntimeError):
            self._matmul = torch.get_float32_matmul_precision()
        with contextlib.suppress(RuntimeError):
            self._cudnn_tf32 = torch.backends.cudnn.allow_tf32

    def apply(self, forked: bool) -> None:
        random.setstate(self._python)
        if forked:  # OpenMP's threads did not survive the fork, and a rank would wait for them for ever.
            torch.set_num_threads(1)
            return
        reseed()
        if self._numpy:
            importlib.import_module("numpy.random").set_state(self._numpy)
        torch.manual_seed(self._seed)  # GPUs start from the seed.
        torch.set_rng_state(from_bytes(self._torch))
        torch.set_default_dtype(self._dtype)
        if self._threads:  # Otherwise the variables decide, also one that was set too late for the caller's torch.
            torch.set_num_threads(self._threads)
        if self._deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self._warn_only)
        if self._matmul != "highest":
            torch.set_float32_matmul_precision(self._matmul)
        if not self._cudnn_tf32:
            torch.backends.cudnn.allow_tf32 = False
        for name, value in self._switches.items():
            if attrgetter(name)(torch.backends) != value:
                owner, _, attribute = f"backends.{name}".rpartition(".")
                setattr(attrgetter(owner)(torch), attribute, value)
