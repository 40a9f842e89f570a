"""Weighs losses and runs their backward, so that a model's gradient is that of one process on all ranks' samples."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...errors import ConfigurationError
from ...strategies.common.autograd import dropping_nans, masked_by, without_gradient
from ...strategies.engine import Engine
from .parameter_hooks import ParameterHooks
from .weights import PendingWeight


class Gradients:
    """One model's gradients, from a step's first backward until they are cleared.

    An engine averages over the data shards, so each loss is multiplied by its share of the step. Where the step's
    total is not known yet, the share is provisional. `finish` corrects that, and undoes loss scaling; a later backward
    in the same step first goes back to the provisional scale.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.data_shards = engine.site.shard[1]
        self.hooks = ParameterHooks(engine)
        #: Some rank has had samples in this step that count without a weight.
        self.has_samples = False
        #: Every rank skipped every batch of the latest step, so no optimizer may step on it.
        self.is_empty = False
        #: This rank's weights in this step, or None if no loss had one; all ranks' total, while that is known.
        self._weight_sum: float | None = None
        self._total: float | None = None
        self._divisor = self._typical_weight = 0.0
        #: What `finish` multiplied by. None while the gradients are provisional.
        self._applied: float | None = 1.0
        self._is_reduced = True
        self._pending: list[PendingWeight] = []
        #: No backward has run since all gradients were cleared.
        self._is_cleared = all(parameter.grad is None for parameter in engine.module.parameters())
        # Loss scaling makes the host wait in each step anyway.
        site = engine.site
        self._runs_ahead = site.device.type == "cuda" and not (site.precision.scales_loss or engine.splits_steps)

    @property
    def _total_can_wait(self) -> bool:
        """Whether the next loss's share may be provisional. Equal on all ranks, and whatever the device's timing."""
        return self._weight_sum is not None or not self.engine.syncing or (self._runs_ahead and self._is_cleared)

    @property
    def takes_pending_weight(self) -> bool:
        """Whether the next loss's weight is needed on the host only after its backward."""
        return self._runs_ahead and self._typical_weight > 0 and self._total_can_wait

    def share_of(self, weight: float | PendingWeight) -> float | Tensor:
        """What to multiply a loss of that weight by. Every data shard calls it for each loss, with 0 if it has none."""
        if isinstance(weight, PendingWeight):
            self._add_weight(0.0)
            self._pending.append(weight)
            return weight.on_device / self._divisor
        self._add_weight(weight)
        return weight / self._divisor

    def _add_weight(self, weight: float) -> None:
        if self._weight_sum is not None:
            self._weight_sum, self._total = self._weight_sum + weight, None
            return
        is_final = not self._total_can_wait
        self._weight_sum, self._total, self._pending = weight, None, []
        if is_final or not self._typical_weight:
            [total] = self.sum_over_shards(weight)
            # A power of two changes no digit of a gradient, so a resumed run may pick another and stay bit-equal.
            self._typical_weight = 2.0 ** math.frexp(total / self.data_shards)[1]
            self._total = total if is_final else None
        self._divisor = self._total / self.data_shards if self._total else self._typical_weight

    def end_weighting(self) -> None:
        """Before a loss without a weight: it is added to the weighted mean of those before it."""
        if self._weight_sum is not None:
            self.finish()
            self._weight_sum, self._applied = None, 1.0

    def reopen(self) -> None:
        """Called before each backward."""
        engine = self.engine
        engine.follow_groups()
        if self._applied is not None:
            self.hooks.undo()
            if (factor := (engine.scaler.scale if engine.scaler else 1) / self._applied) != 1:
                engine.select()
                engine.scale_gradients(factor)
            self._applied = None
        self._is_reduced, self._is_cleared = engine.syncing, False

    def finish(self, correction: float = 1.0) -> None:
        """Leaves the true gradients in the engine. `correction` is for samples that were expected and did not come."""
        if self._applied is not None:
            return
        engine = self.engine
        if not self._is_reduced:  # The last backward was told that more would follow.
            syncing, self._is_reduced = engine.syncing, True
            engine.set_syncing(True)
            engine.idle()
            engine.set_syncing(syncing)
        while self._pending and self._weight_sum is not None:
            self._weight_sum += self._pending.pop(0).read()
        self._applied = correction if self._weight_sum is None else self._weight_correction(self._weight_sum)
        self.is_empty = not (self.has_samples or (self._weight_sum is not None and self._total))
        engine.select()
        engine.settle_gradients(self._applied)
        self.hooks.run()

    def _weight_correction(self, own_sum: float) -> float:
        if self._total is not None:
            return 1.0
        if self.has_samples:
            problem = "A loss without a weight came before several losses with one, in the same optimizer step."
            raise ConfigurationError(problem, "Run its backward last, or give every loss a weight.")
        [self._total] = self.sum_over_shards(own_sum)
        return self._divisor * self.data_shards / self._total if self._total else 1.0

    def clip(self, optimizers: Sequence[Optimizer], algorithm: str, limit: float, order: float = 2.0) -> Tensor | None:
        """Clips the gradients of those optimizers' parameters by "value", or by their joint "norm", and returns it."""
        self.finish()
        self.engine.select(*optimizers)
        if algorithm == "norm":
            return self.engine.clip_by_norm(limit, order)
        self.engine.clip_by_value(limit)
        return None

    def end_step(self) -> None:
        """What is left in `.grad` is final, and later losses count from here."""
        self._weight_sum, self._applied, self.has_samples, self._is_reduced = None, 1.0, False, True

    def zero(self, *optimizers: Optimizer) -> None:
        """Clears the gradients of those optimizers' parameters, or with none, all of the model's."""
        engine = self.engine
        if optimizers and len(optimizers) < len(engine.optimizers):
            self.finish()
        else:
            self._is_cleared = True
        engine.select(*optimizers)
        engine.zero_grad()
        self.end_step()

    def sum_over_shards(self, *values: float) -> Sequence[float]:
        if self.data_shards == 1:
            return values
        collectives = self.engine.site.collectives
        over_ranks = collectives.all_reduce(torch.tensor(values, dtype=torch.float64))
        return (over_ranks / (collectives.size // self.data_shards)).tolist()  # A shard's ranks have equal values.


def run_backward(loss: Tensor | None, share: float | Tensor, models: Sequence[Gradients], **options: Any) -> None:
    """Runs backward from `share` times `loss`. With no loss, or a share of 0, the rank only joins the collectives."""
    for model in models:
        model.reopen()
    if not models[0].hooks.are_needed:
        _backward_or_idle(loss, share, models, options)
        return
    with ExitStack() as contexts:
        for model in models:
            contexts.enter_context(model.hooks.during_backward())
        _backward_or_idle(loss, share, models, options)


def _backward_or_idle(
    loss: Tensor | None, share: float | Tensor, models: Sequence[Gradients], options: dict[str, Any]
) -> None:
    if loss is None:
        for model in models:
            model.engine.idle()
    elif isinstance(share, Tensor):
        with masked_by(share != 0, loss):
            _backward(loss * share.to(torch.promote_types(loss.dtype, torch.float32)), models, options)
    elif share:
        _backward(loss if share == 1 else loss * share, models, options)
    else:
        with dropping_nans(loss):
            _backward(without_gradient(loss), models, options)


def _backward(loss: Tensor, models: Sequence[Gradients], options: dict[str, Any]) -> None:
    for model in models:
        loss = model.engine.prepare_backward(loss)
    engine = models[0].engine
    if engine.site.precision.default is None:
        engine.backward(loss, **options)
    else:
        with engine.site.precision.defaults():
            engine.backward(loss, **options)
    for model in models:
        model.engine.finish_backward()
