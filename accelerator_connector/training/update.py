"""Makes each optimizer step that of one process, taking all of the step's samples as one batch."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import ConfigurationError
from ..strategies.engine import Engine


class Update:
    """One engine's gradients between two steps.

    Sample counts are known before a step starts, so `by_share` needs no collective. Weights such as token counts
    are known only at its end: `by_weight` divides by a typical weight, and `settle` corrects that.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._shards = engine.site.shard[1]
        self._typical_weight: float | None = None
        self._weight = 0.0
        self._weighted = False

    def by_share(self, loss: Tensor, samples: int, of: int) -> Tensor:
        share = samples * self._shards
        if share == of:
            return loss
        return loss * (share / of) if share else _without_gradient(loss)

    def by_weight(self, loss: Tensor, weight: float) -> Tensor:
        self.count(weight)
        assert self._typical_weight is not None
        return loss * (weight / self._typical_weight) if weight else _without_gradient(loss)

    def count(self, weight: float) -> None:
        if self._typical_weight is None:
            # A power of two changes no digit of a gradient, so a resumed run may pick another and stay bit-equal.
            self._typical_weight = 2.0 ** math.frexp(self._sum_over_shards(weight) / self._shards)[1]
        self._weight += weight
        self._weighted = True

    def settle(self) -> None:
        """Leaves the true gradient in the engine. Comes once before each step, and before any clipping."""
        factor = 1.0
        if self._weighted:
            assert self._typical_weight is not None
            if total := self._sum_over_shards(self._weight):
                factor = self._typical_weight * self._shards / total
            self.forget()
        self._engine.settle_gradients(factor)

    def forget(self) -> None:
        self._weight, self._weighted = 0.0, False

    def _sum_over_shards(self, value: float) -> float:
        if self._shards == 1:
            return value
        return float(self._engine.site.collectives.all_reduce(torch.tensor([value], dtype=torch.float64)))


def checked_weight(weight: Any, source: str) -> float:
    try:
        number = float(weight)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ConfigurationError(
            f"The weight {weight!r} from {source} is not one finite number of 0 or more.",
            "Give the number of items that the loss is a mean of, such as the batch's token count.",
        )
    return number


def _without_gradient(loss: Tensor) -> Tensor:
    # A mean over nothing is 0/0, and multiplying by zero would not get the NaN out of its gradient.
    if loss.grad_fn is not None:
        loss.grad_fn.register_hook(lambda grads, _: tuple(g if g is None else torch.zeros_like(g) for g in grads))
    return loss * 0
