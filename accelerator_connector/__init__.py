"""Picks a PyTorch training strategy from decision tables, says why, and trains with it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .connector import AcceleratorConnector as AcceleratorConnector
    from .environments.detection.rank_zero import rank_zero_only as rank_zero_only
    from .errors import ConfigurationError as ConfigurationError
    from .errors import MisconfigurationException as MisconfigurationException
    from .launchers.run.function import launch as launch
    from .planning import estimate_memory as estimate_memory
    from .planning import estimate_speed as estimate_speed
    from .planning import resolve as resolve
    from .selection.machine import Machine as Machine
    from .selection.model_size import ModelSize as ModelSize
    from .selection.plan import Plan as Plan
    from .training.module import TrainModule as TrainModule
    from .training.pretrained.loading import load_pretrained as load_pretrained
    from .training.randomness import seed_everything as seed_everything
    from .training.runtime.runtime import Runtime as Runtime
    from .training.trainer.trainer import Trainer as Trainer

# Names load on first use, so that resolving never pays for importing torch.
_MODULES = {
    "AcceleratorConnector": "connector",
    "ConfigurationError": "errors",
    "Machine": "selection.machine",
    "MisconfigurationException": "errors",
    "ModelSize": "selection.model_size",
    "Plan": "selection.plan",
    "Runtime": "training.runtime",
    "TrainModule": "training.module",
    "Trainer": "training.trainer",
    "estimate_memory": "planning",
    "estimate_speed": "planning",
    "launch": "launchers.run.function",
    "load_pretrained": "training.pretrained.loading",
    "rank_zero_only": "environments.detection.rank_zero",
    "resolve": "planning",
    "seed_everything": "training.randomness",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f".{_MODULES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
