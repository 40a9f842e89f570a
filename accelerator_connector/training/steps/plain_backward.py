"""Notices a `loss.backward()` of the user's own, whose gradients are neither weighed nor scaled."""

from torch import Tensor
from torch.nn.parameter import is_lazy

from ...strategies.engine import Engine


class PlainBackwardWatch:
    """Hooks on a model's first and last trained parameter. A hook on each would slow a step down."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        #: Set around the backward calls that the loop makes itself.
        self.is_paused = False
        self.reached: set[Tensor] = set()
        trained = [one for one in engine.module.parameters() if one.requires_grad and not is_lazy(one)]
        for parameter in {*trained[-1:], *trained[: engine.site.shard[1] > 1]}:
            engine.cleanup.enter_context(parameter.register_post_accumulate_grad_hook(self._on_gradient))

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self.is_paused:
            self.reached.add(parameter)

    def has_left_gradients(self) -> bool:
        if self._engine.shards_weights and not self._engine.gradients_are_whole:  # ZeRO 3 takes them off at once.
            return bool(self.reached)
        return bool(self.reached) and any(parameter.grad is not None for parameter in self.reached)
