"""Collectives on Horovod, which this starts unless the script already has."""

import contextlib
import io
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...distributed.collectives import Collectives, Reduction
from ...distributed.shards import as_bytes
from ...errors import ConfigurationError, RankError
from ...launchers.horovod import own_rendezvous, timeout_variables, under_horovodrun
from ...launchers.job import Job
from ...launchers.process.variables import setting
from ...launchers.watchdog.stall_timer import StallTimer

INSTALL = "Build it against the installed torch: scripts/build-horovod.sh python, from accelerator-connector's source."
# Horovod reduces none of these dtypes, so they are sent as others.
_SMALL_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16)
_SENT_AS = {torch.bfloat16: torch.float32, **dict.fromkeys(_SMALL_INTEGERS, torch.int32)}
# Horovod counts a message's elements in 32 bits.
_LARGEST_MESSAGE = 2**30
# The watchdog names the rank that stalled, so it must time out first.
_EXTRA_SECONDS = 2


class HorovodCollectives(Collectives):
    """The job's collectives, run by Horovod.

    Each operation is given a name. Horovod's default names count all calls, which ranks may make in other orders.
    """

    waiting_methods = ("wait",)

    def __init__(self, job: Job) -> None:
        plan = job.plan
        self.hvd = _import_horovod()
        self._timeout = plan.timeout
        self._owns_horovod = False
        if not self.hvd.is_initialized():
            self._init_horovod(job)
        self.rank, self.size = self.hvd.rank(), self.hvd.size()
        if (self.rank, self.size) != (plan.global_rank, plan.world_size):
            raise ConfigurationError(
                f"This process is rank {self.rank} of {self.size} for Horovod, "
                f"but the plan makes it rank {plan.global_rank} of {plan.world_size}.",
                "Start the job with horovodrun and leave out environment, or remove the script's own hvd.init().",
            )
        on_gpu = plan.accelerator == "cuda" and (self.hvd.cuda_built() or self.hvd.rocm_built())
        self._device = torch.device(plan.device if on_gpu else "cpu")

    def _init_horovod(self, job: Job) -> None:
        plan = job.plan
        by_launcher = under_horovodrun(plan) or (plan.environment == "mpi" and self.hvd.mpi_built())
        if not by_launcher and plan.world_size > (plan.local_world_size or 1):
            problem = f"Horovod's ranks on several nodes cannot connect under {plan.environment} with this build of it."
            fix = "Start the job with horovodrun --gloo, or build Horovod with HOROVOD_WITH_MPI=1 for mpirun."
            raise ConfigurationError(problem, fix)
        with setting(timeout_variables(plan)), contextlib.nullcontext() if by_launcher else own_rendezvous(job):
            self.hvd.init()
        self._owns_horovod = not by_launcher

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        buffer = self.to_wire(tensor, copy=True)
        if buffer.numel():
            operation = getattr(self.hvd, reduction.capitalize())
            self.wait(self.call(self.hvd.allreduce_async_, buffer, op=operation, name=reduction))
        return from_wire(buffer, tensor).to(tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        local = self._as_bytes(tensor)
        if not local.numel():
            return tensor.new_empty((self.size, *tensor.shape))
        gathered: Tensor = self.wait(self.call(self.hvd.allgather_async, local, name="gather"))
        return gathered.view(tensor.dtype).view(self.size, *tensor.shape).to(tensor.device)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if not tensor.numel():
            return
        buffer = self._as_bytes(tensor)
        for part in buffer.split(_LARGEST_MESSAGE):
            self.wait(self.call(self.hvd.broadcast_async_, part, source, name="broadcast"))
        if buffer.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(buffer.view(tensor.dtype).view(tensor.shape))

    def close(self) -> None:
        # A Horovod that a launcher set up is kept for the next call, and for the script's own use.
        if self._owns_horovod:
            self.hvd.shutdown()

    def to_wire(self, tensor: Tensor, compress: bool = False, copy: bool = False) -> Tensor:
        """`tensor` in a form that Horovod reduces. It is the same memory where that already has such a form."""
        real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
        return real.to(self._device, wire_dtype(tensor.dtype, compress), copy=copy).contiguous()

    def call(self, operation: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Calls one of Horovod's functions. An asynchronous one returns the handle to `wait` for."""
        try:
            return operation(*args, **options)
        except (self.hvd.HorovodInternalError, ValueError) as error:
            raise RankError(f"Horovod could not finish a collective: {error}") from None

    def wait(self, handle: int) -> Any:
        # Horovod's own wait spins on a core, ignores signals, and never times out.
        timer = StallTimer()
        while not self.hvd.poll(handle):
            waited = timer.seconds()
            if waited > self._timeout + _EXTRA_SECONDS:
                raise RankError(f"Horovod timed out waiting for the other ranks (timeout={self._timeout:g} s).")
            time.sleep(min(waited / 200, 0.01))
        return self.call(self.hvd.synchronize, handle)

    def _as_bytes(self, tensor: Tensor) -> Tensor:
        return as_bytes(tensor.detach().to(self._device).contiguous())


def wire_dtype(dtype: torch.dtype, compress: bool) -> torch.dtype:
    return torch.float16 if compress else _SENT_AS.get(dtype, dtype.to_real())


def from_wire(buffer: Tensor, like: Tensor) -> Tensor:
    return torch.view_as_complex(buffer.to(like.dtype.to_real())) if like.is_complex() else buffer


def _import_horovod() -> Any:
    """Where its torch extension is missing, Horovod only prints why and leaves its functions out."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            import horovod.torch as hvd
        if hasattr(hvd, "init"):
            return hvd
        reason = printed.getvalue()
    except Exception as error:
        reason = str(error)
    first_line = reason.strip().partition("\n")[0]
    problem = f"The installed Horovod does not work with torch {torch.__version__}: {first_line}"
    raise ConfigurationError(problem, INSTALL)
