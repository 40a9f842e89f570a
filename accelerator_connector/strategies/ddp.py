"""torch's DistributedDataParallel: every rank holds the whole model, and gradients are averaged."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..errors import ConfigurationError
from ..selection.plan import Plan
from .base import ParallelStrategy
from .engine import Engine, Site, Steps

_ARGUMENTS = inspect.signature(DistributedDataParallel.__init__).parameters
_OURS_TO_SET = {"self", "module", "device_ids", "output_device", "process_group", "device_mesh", "init_sync"}
# Buffers are shared before evaluation rather than in every step. The argument's name depends on torch's version.
_BUFFER_SWITCH = "forward_sync_buffers" if "forward_sync_buffers" in _ARGUMENTS else "broadcast_buffers"
_NO_BATCH = ""


class DDPStrategy(ParallelStrategy):
    """Other keyword arguments, such as `find_unused_parameters`, go to DistributedDataParallel."""

    family = name = "ddp"
    option_names = frozenset(_ARGUMENTS) - _OURS_TO_SET

    def setup(self, module: nn.Module, optimizer: Optimizer | None, site: Site) -> Engine:
        engine = DDPEngine(module, optimizer, site)
        engine.place_module()
        engine.wrap(Steps(module), self.options)
        return engine


class DDPSpawnStrategy(DDPStrategy):
    start_method = "spawn"


class DDPEngine(Engine):
    _ddp: DistributedDataParallel | None = None

    def wrap(self, steps: Steps, options: dict[str, Any]) -> None:
        self._steps, self._options = steps, options
        self._parameters = list(self.module.parameters())
        self._trainable = [parameter.requires_grad for parameter in self._parameters]
        self._unwrap()
        if not any(self._trainable):
            return
        quiet_buffers = {} if "broadcast_buffers" in options else {_BUFFER_SWITCH: False}
        settings: dict[str, Any] = {**quiet_buffers, **options}
        self._ddp = DistributedDataParallel(_StepsOrNothing(steps), init_sync=False, **settings)
        # A loss of zero over all weights cannot stand in where it matters which weights a step touches, or how.
        sparse = any(getattr(layer, "sparse", False) is True for layer in self.module.modules())
        self.trains_in_lockstep |= sparse or self._ddp.find_unused_parameters or self._ddp.static_graph

    def forward(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        # Without gradients there is nothing to reduce, so ranks may evaluate different numbers of batches.
        ddp = self._current_wrapper() if torch.is_grad_enabled() else None
        return self._steps(method, *args, **kwargs) if ddp is None else ddp(method, args, kwargs)

    def _current_wrapper(self) -> DistributedDataParallel | None:
        # DDP only averages the parameters that were trainable when it was built.
        if [parameter.requires_grad for parameter in self._parameters] != self._trainable:
            self.wrap(self._steps, self._options)
        return self._ddp

    def no_sync(self) -> AbstractContextManager[Any]:
        ddp = self._current_wrapper()
        return super().no_sync() if ddp is None else ddp.no_sync()

    def idle(self) -> None:
        self.forward(_NO_BATCH).backward()

    def finish_backward(self) -> None:
        if self._ddp is None:
            return
        try:
            self._ddp._check_reducer_finalized()
        except RuntimeError:
            # torch would only notice in the next step, after this one had used gradients that were never averaged.
            raise _unused_parameters(self.module, self.site.plan) from None

    def abandon(self) -> None:
        self._unwrap()
        super().abandon()

    def _unwrap(self) -> None:
        if self._ddp is not None:
            self._ddp.reducer._remove_autograd_hooks()
            self._ddp = None


class _StepsOrNothing(nn.Module):
    def __init__(self, steps: Steps) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method == _NO_BATCH:
            return _loss_of_zero(self.steps)
        return self.steps.forward(method, *args, **kwargs)


def _loss_of_zero(module: nn.Module) -> Tensor:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return torch.stack([parameter.flatten()[:0].sum().real.float() for parameter in trained]).sum()


def _unused_parameters(module: nn.Module, plan: Plan) -> ConfigurationError:
    unused = [name for name, weight in module.named_parameters() if weight.requires_grad and weight.grad is None]
    which = ", ".join(unused[:5]) + (f" and {len(unused) - 5} more" if len(unused) > 5 else "")
    return ConfigurationError(
        f"Some parameters got no gradient on rank {plan.global_rank}{f' ({which})' if which else ''}, "
        f"so the strategy {plan.strategy!r} cannot average this step.",
        "Use strategy='ddp_find_unused_parameters_true' (on a strategy object: find_unused_parameters=True), "
        "or freeze them with requires_grad_(False).",
    )
