"""The methods that a traced step calls if it optimizes by hand. Its backward runs, and no optimizer steps."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._compat import lightning
from .._compat.torch import tree_leaves
from .tracker import MemoryTracker


def manual_methods(module: Any, tracker: MemoryTracker) -> dict[str, Callable[..., Any]]:
    trainer: Any = lightning.trainer_of(module)
    if trainer is not None and trainer.optimizers:
        optimizers, schedulers = trainer.optimizers, [config.scheduler for config in trainer.lr_scheduler_configs]
    else:
        configured = tree_leaves(module.configure_optimizers())
        optimizers = [one for one in configured if isinstance(one, Optimizer)]
        schedulers = [one for one in configured if hasattr(one, "step") and not isinstance(one, Optimizer)]

    def backward(loss: Tensor, *args: Any, weight: Any = None, **options: Any) -> None:
        tracker.end_phase()
        if tracker.runs_backward:
            loss.backward(*args, **options)

    without_effect = ("toggle_optimizer", "untoggle_optimizer", "toggled_optimizer", "clip_gradients")
    methods: dict[str, Callable[..., Any]] = {
        "manual_backward": backward,
        "optimizers": lambda *args, **options: _stand_ins(optimizers),
        "lr_schedulers": lambda: _stand_ins(schedulers),
    }
    return methods | dict.fromkeys(without_effect, lambda *args, **options: nullcontext())


def _stand_ins(originals: list[Any]) -> Any:
    stand_ins = [_WithoutSteps(one) for one in originals]
    return stand_ins if len(stand_ins) > 1 else next(iter(stand_ins), None)


class _WithoutSteps:
    """Stands for an optimizer or a scheduler, and leaves it as it is."""

    def __init__(self, original: Any) -> None:
        self._original, self.optimizer = original, self
        self.param_groups = [dict(group) for group in getattr(original, "param_groups", ())]

    def step(self, closure: Any = None, *args: Any, **options: Any) -> Any:
        return closure() if callable(closure) else None

    def get_last_lr(self) -> Any:
        return self._original.get_last_lr()

    def zero_grad(self, *args: Any, **options: Any) -> None:
        pass
