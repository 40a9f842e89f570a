"""Lightning's private API. Lightning is never imported: its objects are recognised by their attributes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from ..errors import ConfigurationError

#: Ends the fix of each refusal of something that Lightning's own Trainer does.
USE_CONNECT = (
    "Or keep Lightning's own Trainer: lightning.Trainer(**connect(strategy=..., devices=...)), "
    "with connect from accelerator_connector.integrations.lightning."
)

_PACKAGES = ("lightning.pytorch.", "lightning.fabric.", "pytorch_lightning.", "lightning_fabric.")
_BASE_MODULES = (".core.", ".callbacks.callback.", ".callbacks.base.", ".callbacks.checkpoint.", ".utilities.")


def set_device(layer: nn.Module, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """Updates a LightningModule's `device` and `dtype`, which only its own `to` would. Other layers have neither."""
    attributes = vars(layer)
    if "_device" in attributes and "_dtype" in attributes:
        attributes.update(_device=device, _dtype=dtype or attributes["_dtype"])


def takes_trainer(layer: nn.Module) -> bool:
    """True for a LightningModule, and for TrainModule, which keeps its trainer under the same name."""
    return hasattr(layer, "_trainer")


def trainer_of(layer: nn.Module) -> object | None:
    return vars(layer).get("_trainer")


def set_trainer(layer: nn.Module, trainer: object) -> None:
    vars(layer)["_trainer"] = trainer


def hparams_name(owner: object) -> str:
    """The constructor's argument that takes all saved hyperparameters, or "kwargs" where each is one."""
    return str(getattr(owner, "_hparams_name", None) or "kwargs")


def logs_hyperparameters(owner: object) -> bool:
    """False for a LightningModule or data module that has not asked for it with `save_hyperparameters`."""
    return bool(getattr(owner, "_log_hyperparams", True))


def is_base_class(cls: type) -> bool:
    """Whether `cls` is one of Lightning's classes that only supply empty hooks for users to override."""
    module = f"{cls.__module__}."
    return module.startswith(_PACKAGES) and any(part in module for part in _BASE_MODULES)


def classes_of(thing: object) -> list[type]:
    """Lightning's classes among those of `thing`, the most derived first."""
    return [cls for cls in type(thing).__mro__ if f"{cls.__module__}.".startswith(_PACKAGES)]


def is_a(thing: object, class_name: str) -> bool:
    return any(cls.__name__ == class_name for cls in classes_of(thing))


def uploads_checkpoints(logger: object) -> bool:
    """Whether one of Lightning's loggers was given `log_model`."""
    return bool(classes_of(logger) and vars(logger).get("_log_model"))


def summary_depth(summary: Any) -> int:
    return int(summary._max_depth)


def checkpoint_folder(saver: Any, trainer: object) -> str:
    """The folder that a ModelCheckpoint would choose in its `setup`."""
    return str(saver._ModelCheckpoint__resolve_ckpt_dir(trainer))


def checkpoint_intervals(saver: Any) -> tuple[int, bool]:
    """A ModelCheckpoint's `every_n_train_steps`, and whether it saves by the clock."""
    return saver._every_n_train_steps, saver._train_time_interval is not None


def forget_saved_step(saver: Any) -> None:
    """A ModelCheckpoint never saves twice at one `global_step`, which a second fit of ours comes to again."""
    saver._last_global_step_saved = 0


class LoopPosition(NamedTuple):
    """What Lightning's callbacks ask of its loops."""

    global_step: int
    batch_idx: int
    is_last_batch: bool
    #: The values of the coming step will be written to the loggers.
    logs_next_step: bool
    validates_in_epoch: bool
    has_validated: bool


class TrainerInternals:
    """A base for our Trainer, with the inner parts of Lightning's that its callbacks use."""

    def _loop_position(self) -> LoopPosition:
        raise NotImplementedError

    @property
    def _logger_connector(self) -> Any:
        return _LoopView(self, "_logger_connector", should_update_logs=self._loop_position().logs_next_step)

    @property
    def fit_loop(self) -> Any:
        at, path = self._loop_position(), "fit_loop.epoch_loop"
        epoch_loop = _LoopView(
            self,
            path,
            global_step=at.global_step,
            batch_idx=at.batch_idx,
            _batches_that_stepped=at.global_step,
            _should_check_val_epoch=lambda: at.validates_in_epoch,
            batch_progress=_LoopView(self, f"{path}.batch_progress", is_last_batch=at.is_last_batch),
            val_loop=_LoopView(self, f"{path}.val_loop", _has_run=at.has_validated),
        )
        return _LoopView(self, "fit_loop", epoch_loop=epoch_loop, batch_idx=at.batch_idx)


class _LoopView:
    """Stands for one of Lightning's loops. It has `values` and the Trainer's limits, and refuses all else."""

    limits = ("min_epochs", "max_epochs", "min_steps", "max_steps")

    def __init__(self, trainer: object, path: str, **values: Any) -> None:
        vars(self).update(values, owner=trainer, path=f"trainer.{path}")

    def __getattr__(self, name: str) -> Any:
        if name in self.limits:
            return getattr(self.owner, name)
        return lacks(f"{vars(self).get('path')}.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.limits:
            problem = f"{self.path}.{name} was assigned, which is not honoured."
            raise ConfigurationError(problem, f"Assign the Trainer's own attributes. {USE_CONNECT}")
        setattr(self.owner, name, value)


def lacks(path: str) -> NoReturn:
    raise AttributeError(f"Only Lightning has {path}. Use the attributes in docs/training.md. {USE_CONNECT}")


@contextmanager
def as_rank(rank: int) -> Iterator[None]:
    """Gives Lightning's `rank_zero_only` its rank. It read the variables at import, before our launcher set them."""
    decorator: Any = getattr(sys.modules.get("lightning_utilities.core.rank_zero"), "rank_zero_only", None)
    if not hasattr(decorator, "rank"):
        yield
        return
    earlier, decorator.rank = decorator.rank, rank
    try:
        yield
    finally:
        decorator.rank = earlier
