"""Describes an nn.Module for the memory arithmetic."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat.torch import sparse_nbytes
from .._utils.trees import first_input
from ..errors import ConfigurationError
from ..selection.degrees import Degrees, Splittable
from ..selection.memory.model import OUTSIDE, ModelDescription, StepPhase, Weight
from ..selection.memory.optimizers import NO_COST, OptimizerCost, cost_of, default_cost, kind_of, needs_of, notes_on
from ..selection.speed.work import ModelWork
from ..strategies.common.blocks import find_blocks, select
from ..strategies.common.layers import sparse_weights

if TYPE_CHECKING:
    from .splitting import SplitPlans
    from .tracker import MemoryTracker

_MIXED = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
_PRECISIONS = {torch.float64: "64-true", torch.float16: "16-true", torch.bfloat16: "bf16-true"}
_LAZY = "Lazy layers are left out, since they have no shape before their first batch."


class ModuleDescription(ModelDescription):
    """A module's weights, and its step's phases if there is a batch. The strategy's `options` may name the blocks."""

    def __init__(
        self, module: nn.Module, optimizer: Any, batch: object, options: Mapping[str, Any], others: Sequence[Any] = ()
    ) -> None:
        self._module, self._batch, self._options = module, batch, options
        self._traces: dict[tuple[object, ...], MemoryTracker | ConfigurationError] = {}
        parameters = [parameter for parameter in module.parameters() if not is_lazy(parameter)]
        has_lazy = any(map(is_lazy, module.parameters()))
        self._blocks = [] if has_lazy else find_blocks(module, options.get("auto_wrap_policy"))
        # A parameter belongs to the smallest block that has it.
        members = sorted((list(block.parameters()) for block in self._blocks), key=len, reverse=True)
        self._block_of: dict[Tensor, int] = {each: at for at, block in enumerate(members) for each in block}
        costs = _costs(optimizer, parameters)
        for other in others:  # the model's further optimizers
            costs |= _costs(other, parameters)
        order = {parameter: at for at, parameter in enumerate(costs)}

        def weight(parameter: nn.Parameter) -> Weight:
            shape = getattr(parameter, "ds_shape", parameter.shape)  # DeepSpeed empties a parameter that it shards.
            sizes = (prod(shape), tuple(shape), parameter.element_size())
            cost, place = costs.get(parameter, NO_COST), order.get(parameter, len(order))
            block = self._block_of.get(parameter, OUTSIDE)
            stays = None if parameter.requires_grad else _MIXED.get(parameter.dtype)
            return Weight(*sizes, parameter.is_floating_point(), parameter.requires_grad, cost, block, place, stays)

        notes = (*notes_on(optimizer), _LAZY) if has_lazy else notes_on(optimizer)
        super().__init__([weight(parameter) for parameter in parameters], notes, name=type(module).__name__)
        self._parameters = parameters
        self._ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
        self.optimizer_needs = tuple(need for each in (optimizer, *others) for need in needs_of(each))
        self.samples = None if batch is None or (first := first_input(batch)) is None else len(first)
        self.can_shard = not (has_lazy or sparse_weights(module) or any(each.is_complex() for each in parameters))
        self.own_precision = _own_precision(parameters)
        self.can_checkpoint = batch is not None and bool(self._blocks)
        # Hugging Face's models do it themselves, and are traced as they are.
        self._recomputes = any(vars(layer).get("gradient_checkpointing") is True for layer in module.modules())
        self.checkpoints = self._recomputes
        buffers = [buffer for buffer in module.buffers() if not is_lazy(buffer)]
        self.buffers = sum(sparse_nbytes(each) if each.is_sparse else each.numel() * each.itemsize for each in buffers)

    @cached_property
    def _plans(self) -> "SplitPlans":
        from .splitting import SplitPlans

        return SplitPlans(self._module, self._options)

    def splittable(self, is_complete: bool = True, counts_tokens: bool = True) -> Splittable:
        tokens = None
        if self._ids is not None and not hasattr(self._module, "training_step"):
            tokens = self._ids.size(-1)
        elif self._batch is not None and counts_tokens:
            # A step may shift or cut its batch. One that cannot be traced is refused with the estimate.
            with suppress(ConfigurationError):
                tokens = self._trace(None, "cpu", False, is_split=True).tokens
        return self._plans.splittable(is_complete)._replace(tokens=tokens)

    def tensor_part(self, ranks: int) -> list[Weight]:
        dimensions = map(self._plans.dimensions().get, self._parameters)
        return [weight.split(dimension, ranks) for weight, dimension in zip(self.weights, dimensions, strict=True)]

    def phases(
        self, precision: str | None, accelerator: str, checkpointing: bool, degrees: Degrees
    ) -> tuple[StepPhase, ...] | None:
        if self._batch is None:
            return None
        return self._trace(precision, accelerator, checkpointing, is_split=degrees.ranks > 1).phases(degrees)

    def work(self) -> ModelWork:
        return self._work

    @cached_property
    def _work(self) -> ModelWork:
        from .flops import work_of_batch

        return super().work() if self._batch is None else work_of_batch(self._module, self.weights, self._batch)

    def _trace(self, precision: str | None, accelerator: str, checkpointing: bool, is_split: bool) -> "MemoryTracker":
        checkpointing = checkpointing or (self.checkpoints and not self._recomputes)
        kind = (precision, accelerator == "cuda" and torch.cuda.is_initialized(), checkpointing)
        # A trace that follows the splits also serves a job without any.
        serves_both = (*kind, True) in self._traces and not isinstance(self._traces[(*kind, True)], ConfigurationError)
        key = (*kind, is_split or serves_both)
        if key not in self._traces:
            from .tracing import trace

            policy = checkpointing and (self._options.get("activation_checkpointing") or True)
            recomputed = self._blocks if checkpointing else []
            if not isinstance(policy, bool):
                recomputed = select(self._module, "activation_checkpointing", policy)
            step = (self._module, self._batch, precision, accelerator)
            try:
                self._traces[key] = trace(*step, self._block_of, recomputed, self._plans if is_split else None)
            except ConfigurationError as failure:
                self._traces[key] = failure
        if isinstance(found := self._traces[key], ConfigurationError):
            raise found
        if found.changed_twice and not (self.checkpoints or self._options.get("activation_checkpointing")):
            problem = f"Activation checkpointing may change {found.changed_twice} twice in a step."
            raise ConfigurationError(problem, "Keep such state in a buffer, and draw from the global generators.")
        return found


def _own_precision(parameters: list[nn.Parameter]) -> str:
    """The precision of a module that nothing casts: that of most of its weights."""
    elements = Counter[str]()
    for parameter in parameters:
        elements[_PRECISIONS.get(parameter.dtype, "32-true")] += parameter.numel() * parameter.is_floating_point()
    return max(elements, key=elements.__getitem__, default="32-true")


def _costs(optimizer: Any, parameters: list[nn.Parameter]) -> dict[Tensor, OptimizerCost]:
    """Each parameter's cost, in the optimizer's order. An optimizer of other parameters gives only its kind."""
    kind = kind_of(optimizer)
    groups = [] if isinstance(optimizer, type) else getattr(optimizer, "param_groups", [])
    costs = {member: cost_of(kind, group) for group in groups for member in group["params"]}
    if any(parameter in costs for parameter in parameters):
        return costs
    return dict.fromkeys(parameters, default_cost(optimizer))
