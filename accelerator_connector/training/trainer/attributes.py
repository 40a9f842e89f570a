"""What scripts, hooks and Lightning's callbacks read from a Trainer."""

import math
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._compat import lightning
from ...errors import ConfigurationError
from ...selection.plan import Plan
from ...strategies import Strategy
from ..callbacks import EarlyStopping
from ..loops import foreign_callbacks
from ..loops.context import LoopContext, LoopSettings
from ..loops.fit_data import TRAIN, VALIDATION
from ..loops.optimizers import SchedulerConfig
from ..metrics.collector import set_or_remove
from ..module import defined_by_user
from ..session import Forwarded, Session
from ..settings import listed
from ..state import CallStatus, TrainerState
from ..timing.report import FitTiming
from .arguments import is_saver
from .logged_values import LoggedValues

_ONLY_IN_LIGHTNING = (
    *("validate_loop", "test_loop", "predict_loop", "val_check_batch"),
    *("precision_plugin", "scaler", "profiler", "distributed_sampler_kwargs"),
)


class CallName(str, Enum):
    """The values of `trainer.state.fn`. The members are Lightning's, and equal to them."""

    FITTING = "fit"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class LoopName(str, Enum):
    """The values of `trainer.state.stage`. The members are Lightning's, and equal to them."""

    TRAINING = "train"
    SANITY_CHECKING = "sanity_check"
    VALIDATING = "validate"
    TESTING = "test"
    PREDICTING = "predict"


class CallState(NamedTuple):
    """`trainer.state`: how the call stands, which call it is, and which loop runs."""

    status: CallStatus
    fn: CallName | None
    stage: LoopName | None

    @property
    def finished(self) -> bool:
        return self.status is CallStatus.FINISHED

    @property
    def stopped(self) -> bool:
        return self.status in (CallStatus.FINISHED, CallStatus.INTERRUPTED)


class TrainerAttributes(lightning.TrainerInternals):
    """The base of the Trainer that answers questions, under Lightning's names."""

    _session: Session
    _state: TrainerState
    _running: LoopContext | None
    lightning_module: nn.Module | None
    callbacks: list[Any]
    loggers: list[Any]

    @property
    def _settings(self) -> LoopSettings:
        return self  # type: ignore[return-value]

    # Where it runs. All of this is known right after construction.

    plan = Forwarded[Plan]("_session")
    strategy = Forwarded[Strategy]("_session")
    training_type_plugin = Forwarded[Strategy]("_session", "strategy")
    global_rank = Forwarded[int]("plan")
    local_rank = Forwarded[int]("plan")
    node_rank = Forwarded[int | None]("plan")
    world_size = Forwarded[int]("plan")
    num_nodes = Forwarded[int | None]("plan")
    precision = Forwarded[str]("plan")
    accelerator = Forwarded[str]("plan")

    @property
    def is_global_zero(self) -> bool:
        return self.plan.global_rank == 0

    @property
    def num_devices(self) -> int:
        return len(self.plan.devices)

    @property
    def device_ids(self) -> list[int]:
        """The indices of this node's devices. CPU ranks are counted from 0."""
        indices = (torch.device(name).index for name in self.plan.devices)
        return [position if index is None else index for position, index in enumerate(indices)]

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[None]:
        """Does nothing: the model is built as usual, and a call gives it its device and its precision."""
        return nullcontext()

    # How far it has come. The loops update these, and see what a hook assigns to them.

    current_epoch = Forwarded[int]("_state")
    global_step = Forwarded[int]("_state")
    should_stop = Forwarded[bool]("_state")
    sanity_checking = Forwarded[bool]("_state")
    optimizers = Forwarded[list[torch.optim.Optimizer]]("_state")
    lr_scheduler_configs = Forwarded[list[SchedulerConfig]]("_state")
    fit_timing = Forwarded[FitTiming | None]("_state")

    @property
    def state(self) -> CallState:
        state = self._state
        loop = "validate" if state.phase == "validation" else state.phase
        if state.sanity_checking:
            loop = "sanity_check"
        if loop is None and self._running is not None:
            loop = "train" if state.stage == "fit" else state.stage
        return CallState(state.status, CallName(state.stage) if state.stage else None, LoopName(loop) if loop else None)

    @property
    def training(self) -> bool:
        return self._state.phase == "train"

    @property
    def validating(self) -> bool:
        return self._state.phase == "validation" and not self.sanity_checking

    @property
    def testing(self) -> bool:
        return self._state.phase == "test"

    @property
    def predicting(self) -> bool:
        return self._state.phase == "predict"

    @property
    def evaluating(self) -> bool:
        return self._state.phase in ("validation", "test")

    @property
    def interrupted(self) -> bool:
        return self._state.status is CallStatus.INTERRUPTED

    @property
    def received_sigterm(self) -> bool:
        return self._running is not None and self._running.rank.job.has_stop_signal()

    @property
    def ckpt_path(self) -> str | None:
        return self._state.ckpt_path

    @property
    def model(self) -> nn.Module | None:
        return vars(self).get("model", self.lightning_module)

    @model.setter
    def model(self, model: nn.Module | None) -> None:
        """A subclass may keep its own under this name."""
        vars(self)["model"] = model

    @property
    def is_last_batch(self) -> bool:
        state = self._state
        if state.num_training_batches == math.inf and state.in_batches:
            problem = "trainer.is_last_batch was read, but the training loader has no length."
            raise ConfigurationError(problem, f"Use on_train_epoch_end. {lightning.USE_CONNECT}")
        return state.round >= 0 and state.num_training_batches in (state.round + 1, math.inf)

    def _loop_position(self) -> lightning.LoopPosition:
        state, settings = self._state, self._settings
        step, every = state.global_step, settings.log_every_n_steps
        next_step = step + max(step - state.step_before_round, 1)
        is_validation_epoch = (state.current_epoch + 1) % (settings.check_val_every_n_epoch or 1) == 0
        return lightning.LoopPosition(
            global_step=step,
            batch_idx=max(state.round, 0),
            is_last_batch=state.round + 1 == state.num_training_batches,
            logs_next_step=next_step // every > step // every or state.should_stop,
            validates_in_epoch=is_validation_epoch and any(state.evaluation_batches.get("validation", ())),
            has_validated=state.has_validated,
        )

    # Its data.

    def _with_loader(self, hook: str) -> TrainerState:
        if self._running is not None:
            self._running.require_loader(hook)
        return self._state

    @property
    def train_dataloader(self) -> Any:
        return self._with_loader(TRAIN).train_dataloader

    @train_dataloader.setter
    def train_dataloader(self, loader: Any) -> None:
        self._state.train_dataloader = loader

    @property
    def val_dataloaders(self) -> Any:
        return self._with_loader(VALIDATION).evaluation_loaders.get("validation")

    @val_dataloaders.setter
    def val_dataloaders(self, loaders: Any) -> None:
        self._state.evaluation_loaders["validation"] = loaders

    @property
    def test_dataloaders(self) -> Any:
        return self._state.evaluation_loaders.get("test")

    @property
    def predict_dataloaders(self) -> Any:
        return self._state.evaluation_loaders.get("predict")

    @property
    def enable_validation(self) -> bool:
        if (context := self._running) is None:
            return any(self.num_val_batches)
        has_data = context.call.loaders.get(VALIDATION) is not None or context.loader_owner(VALIDATION) is not None
        return has_data and defined_by_user(context.module, "validation_step") and self._settings.limit_val_batches != 0

    @property
    def num_training_batches(self) -> float:
        """On each rank in an epoch: infinite for a loader with no length."""
        if (batches := self._with_loader(TRAIN).num_training_batches) is None:
            raise ConfigurationError(
                "The number of batches or steps was read from the Trainer before fit had made the training loader.",
                "Read it in configure_optimizers, or in a later hook.",
            )
        return batches

    @property
    def num_val_batches(self) -> list[float]:
        """On each rank, for each loader."""
        return self._with_loader(VALIDATION).evaluation_batches.get("validation", [])

    @property
    def num_sanity_val_batches(self) -> list[float]:
        most = self._settings.num_sanity_val_steps
        return [batches if most < 0 else min(batches, most) for batches in self.num_val_batches]

    @property
    def num_test_batches(self) -> list[float]:
        return self._state.evaluation_batches.get("test", [])

    @property
    def num_predict_batches(self) -> list[float]:
        return self._state.evaluation_batches.get("predict", [])

    @property
    def estimated_stepping_batches(self) -> float:
        """The optimizer steps of the whole fit. Known from `configure_optimizers` on."""
        settings = self._settings
        by_steps = math.inf if settings.max_steps < 0 else settings.max_steps
        if settings.max_epochs is None or settings.max_epochs < 0 or self.num_training_batches == math.inf:
            return by_steps
        steps_an_epoch = math.ceil(self.num_training_batches / settings.accumulate_grad_batches)
        return min(by_steps, steps_an_epoch * settings.max_epochs)

    # Its logs and callbacks.

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest value of everything logged. That of a running step is this rank's own."""
        if self._running is None:
            values = self._state.logged_values
            return LoggedValues(values, partial(set_or_remove, values), in_call=False)
        return LoggedValues(self._running.metrics.latest(), self._running.metrics.assign, in_call=True)

    logged_metrics = callback_metrics

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        state, context = self._state, self._running
        values = state.logged_values if context is None else context.metrics.latest()
        shown = state.names_on_bar if context is None else context.metrics.on_bar
        return {name: value for name, value in values.items() if name in shown}

    @property
    def logger(self) -> Any:
        return self.loggers[0] if self.loggers else None

    @logger.setter
    def logger(self, logger: Any) -> None:
        self.loggers = [] if logger is False else listed(logger)

    @property
    def log_dir(self) -> str:
        folder = getattr(self.logger, "log_dir", None) or self._state.run_folder.path
        return folder or self._settings.default_root_dir

    @property
    def checkpoint_callbacks(self) -> list[Any]:
        return list(filter(is_saver, self.callbacks))

    @property
    def checkpoint_callback(self) -> Any:
        return next(iter(self.checkpoint_callbacks), None)

    @property
    def early_stopping_callbacks(self) -> list[Any]:
        is_lightnings = foreign_callbacks.is_early_stopping
        return [one for one in self.callbacks if isinstance(one, EarlyStopping) or is_lightnings(one)]

    @property
    def early_stopping_callback(self) -> Any:
        return next(iter(self.early_stopping_callbacks), None)

    @property
    def progress_bar_callback(self) -> Any:
        return next(filter(foreign_callbacks.is_progress_bar, self.callbacks), None)

    # Lightning's arguments that only have their default here.

    barebones = False
    overfit_batches = 0
    reload_dataloaders_every_n_epochs = 0

    if not TYPE_CHECKING:  # A type checker would otherwise accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name in _ONLY_IN_LIGHTNING:
                lightning.lacks(f"trainer.{name}")
            return object.__getattribute__(self, name)
