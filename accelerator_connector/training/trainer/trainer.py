"""The Trainer: its arguments and its calls."""

import os
import sys
import warnings
from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from ..._compat.lightning import USE_CONNECT
from ...connector import AcceleratorConnector, FlagKeywords, shows_keywords
from ...distributed.collectives import Collectives, SingleProcessCollectives
from ...errors import ConfigurationError
from ...launchers.process.output import output_guard
from ...launchers.start import caller_is_rank, run_once
from ...selection.machine import Machine
from ...strategies.common.checks import is_sharded
from .. import settings as check
from ..callbacks.foreign import monitors_among
from ..checkpoints import finite, paths
from ..checkpoints.fail_together import FailTogether
from ..checkpoints.left_out import frozen_weights
from ..checkpoints.lightning.reading import set_aside
from ..checkpoints.saver import saver
from ..checkpoints.state import gather_weights
from ..loggers import FolderLogger, SilentLogger
from ..loops.context import LoopContext, TrainerCall
from ..loops.foreign_callbacks import is_time_limit
from ..loops.hooks import Hooks
from ..loops.progress import printable
from ..module import attach_trainer, defined_by_user
from ..session import Session
from ..state import CallStatus, TrainerState
from ..steps.agreement import refuse_drift
from . import arguments, assignments
from .attributes import TrainerAttributes
from .calls import checkpoint_tree, run_call
from .results import CallOutput, CallSummary, FinishedCall, copy_weights_back
from .torch_switches import set_torch_switches

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Path = str | os.PathLike[str]
_EPOCHS_WITHOUT_A_LIMIT = 1000


class Trainer(TrainerAttributes):
    """Trains a model under the strategy that its flags and the environment resolve to. See docs/training.md."""

    # The arguments, as `assignments.READERS` leaves them.
    max_epochs: int | None
    max_steps: int
    min_epochs: int | None
    min_steps: int | None
    max_time: timedelta | None
    accumulate_grad_batches: int
    global_batch_size: int | None
    gradient_clip_val: float | None
    gradient_clip_algorithm: str
    limit_train_batches: int | float
    limit_val_batches: int | float
    limit_test_batches: int | float
    limit_predict_batches: int | float
    check_val_every_n_epoch: int | None
    val_check_interval: int | float
    num_sanity_val_steps: int
    fast_dev_run: int
    use_distributed_sampler: bool
    enable_progress_bar: bool
    enable_model_summary: bool
    inference_mode: bool
    deterministic: bool | str | None
    benchmark: bool | None
    log_every_n_steps: int
    default_root_dir: str

    @shows_keywords(FlagKeywords)
    def __init__(
        self,
        *,
        max_epochs: int | None = None,
        max_steps: int | None = -1,
        accumulate_grad_batches: int | None = None,
        global_batch_size: int | None = None,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = "norm",
        callbacks: Any = None,
        logger: Any = True,
        log_every_n_steps: int | None = 50,
        enable_checkpointing: bool | None = True,
        enable_progress_bar: bool | None = True,
        default_root_dir: str | os.PathLike[str] | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        check_val_every_n_epoch: int | None = 1,
        val_check_interval: int | float | None = None,
        num_sanity_val_steps: int | None = 0,
        fast_dev_run: bool | int = False,
        use_distributed_sampler: bool = True,
        min_epochs: int | None = None,
        min_steps: int | None = None,
        max_time: str | timedelta | Mapping[str, float] | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = False,
        enable_model_summary: bool | None = False,
        machine: Machine | None = None,
        **flags: "Unpack[FlagKeywords]",
    ) -> None:
        given = dict(locals())
        for name in assignments.READERS:
            if name in given:
                setattr(self, name, given[name])
        self.loggers = arguments.read_loggers(logger)
        self.callbacks = arguments.read_callbacks(callbacks, check.switch("enable_checkpointing", enable_checkpointing))
        has_time_limit = self.max_time is not None or any(map(is_time_limit, self.callbacks))
        if self.max_epochs is None and self.max_steps < 0 and not has_time_limit:
            self.max_epochs = _EPOCHS_WITHOUT_A_LIMIT
        if self.fast_dev_run:
            self.max_epochs, self.max_steps, self.check_val_every_n_epoch = 1, -1, 1
            self.limit_train_batches = self.limit_val_batches = self.fast_dev_run
            self.limit_test_batches = self.limit_predict_batches = self.fast_dev_run
            self.val_check_interval, self.num_sanity_val_steps, self.max_time = 1.0, 0, None
            self.loggers = [SilentLogger()] if self.loggers else []

        connector_flags = arguments.connector_flags(flags, known=Trainer.__init__.__annotations__)
        self._session = Session(AcceleratorConnector(machine=machine, **connector_flags), skips_steps=True)
        self.lightning_module: nn.Module | None = None
        self.datamodule: Any = None
        self._running: LoopContext | None = None
        self._finished: FinishedCall | None = None
        self._model_that_added_callbacks: nn.Module | None = None
        self._plan_was_printed = False
        accumulation = None if accumulate_grad_batches is None else self.accumulate_grad_batches
        self._state = TrainerState(paths.RunFolder(self.default_root_dir), accumulation)
        self._share_run_folder()
        set_torch_switches(self.deterministic, self.benchmark)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in assignments.READERS:
            value = assignments.READERS[name](name, value)
        if "_state" not in vars(self):  # It is being built.
            return super().__setattr__(name, value)
        assignments.refuse_if_ignored(self, name, value, self._running)
        super().__setattr__(name, value)
        if name == "accumulate_grad_batches":
            self._state.requested_accumulation = value
        if name == "default_root_dir" and value != self._state.run_folder.root:
            self._state.run_folder.root, self._state.run_folder.path = value, None
        if name == "loggers":
            self._share_run_folder()
        return None

    def _share_run_folder(self) -> None:
        for each in self.loggers:
            if isinstance(each, FolderLogger):
                each.run_folder = self._state.run_folder

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": None, "_finished": None, "lightning_module": None}

    # The calls. Each is made on every rank. Whatever `weights_only` says, no checkpoint's pickled code is ever run.

    def fit(
        self,
        model: nn.Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: _Path | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Trains from the model's present weights with a new optimizer, or resumes from `ckpt_path`."""
        loaders = {"train_dataloader": train_dataloaders, "val_dataloader": val_dataloaders}
        self._run(TrainerCall("fit", self._model_for("fit", model, ckpt_path), loaders, datamodule, ckpt_path))

    def validate(
        self,
        model: nn.Module | None = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """What `validation_step` logged, over all samples: a dict for each loader."""
        model, loaders = self._model_for("validate", model, ckpt_path), {"val_dataloader": dataloaders}
        return self._evaluate(TrainerCall("validate", model, loaders, datamodule, ckpt_path), verbose)

    def test(
        self,
        model: nn.Module | None = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """What `test_step` logged, over all samples: a dict for each loader."""
        model, loaders = self._model_for("test", model, ckpt_path), {"test_dataloader": dataloaders}
        return self._evaluate(TrainerCall("test", model, loaders, datamodule, ckpt_path), verbose)

    def predict(
        self,
        model: nn.Module | None = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        return_predictions: bool | None = True,
        ckpt_path: _Path | None = None,
        weights_only: bool | None = None,
    ) -> list[Any]:
        """The output of `predict_step`, or else of `forward`, for each batch in the loader's order, on every rank."""
        model, loaders = self._model_for("predict", model, ckpt_path), {"predict_dataloader": dataloaders}
        keeps_outputs = check.switch("return_predictions", return_predictions)
        return self._run(TrainerCall("predict", model, loaders, datamodule, ckpt_path, keeps_outputs))

    def save_checkpoint(
        self, path: _Path, weights_only: bool = False, *, background: bool = False, exclude_pretrained: bool = False
    ) -> None:
        """Writes a checkpoint, during or after a call. With `background`, a running call goes on meanwhile.

        `exclude_pretrained` leaves out the frozen weights that are still as `load_pretrained` read them.
        """
        excludes = check.switch("exclude_pretrained", exclude_pretrained, default=False)
        background = check.switch("background", background, default=False)
        if (context := self._running) is None:
            run_once(self.plan, partial(self._save_finished_call, path, weights_only, excludes))
            return
        engine = context.engine_for("save_checkpoint")
        refuse_drift(engine)
        entries = None if weights_only else context.resume_entries()
        tree = checkpoint_tree(self._hooks(context.call), self._state, self.plan, engine, entries)
        weights, rank = finite.weight_paths("model", engine.module), context.rank
        if self._state.follows_lightning:
            FailTogether(rank.collectives, f"save the checkpoint {path}").on_rank_zero(partial(set_aside, path))
        frozen = frozen_weights("model", engine.module) if excludes else None
        saver().save(path, tree(rank.collectives), weights, rank.collectives, rank.job if background else None, frozen)
        self._state.note_saved(str(path))

    def full_state_dict(self) -> dict[str, Any]:
        """Plain CPU weights under the model's own keys on rank 0, and an empty dict elsewhere."""
        if (context := self._running) is None:
            return self._finished_call("full_state_dict").full_state_dict(self._session)
        return gather_weights(context.engine_for("full_state_dict"), context.rank.collectives, self.is_global_zero)

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on rank 0 alone."""
        if self.is_global_zero:
            print(*args, **kwargs)

    # A call's way to the ranks and back: `_run` in the script, `_launch` once for it, `_run_on_rank` on each rank.

    @output_guard.active()
    def _run(self, call: TrainerCall) -> list[Any]:
        call = arguments.checked_call(call, last_datamodule=self.datamodule)
        module: Any = call.module
        if (call.stage == "fit" or module is not self.lightning_module) and not is_sharded(module):
            self._session.connector.forget_layout()
        self._session.connector.prepare_launch()
        self._session.connector.check_degrees(module, is_complete=not defined_by_user(module, "configure_model"))
        self.lightning_module, self.datamodule = module, call.datamodule
        if defined_by_user(module, "configure_callbacks") and self._model_that_added_callbacks is not module:
            self._model_that_added_callbacks = module
            self.callbacks = arguments.merge_callbacks(self.callbacks, module.configure_callbacks())
        arguments.check_callbacks_and_loggers(self.callbacks, self.loggers, self.enable_progress_bar)
        self._share_run_folder()
        attach_trainer(self, module)
        finite.note_infinities(module)
        if call.stage == "fit":
            self._state.begin_fit()
            for monitor in monitors_among(self.callbacks):
                monitor.begin_fit()
        earlier = self._finished
        self._state.stage, self._state.status = call.stage, CallStatus.RUNNING
        launch = partial(self._launch, call)
        try:
            # Predictions may be too big to keep for the script's other processes, and making them writes nothing.
            summary = launch() if call.stage == "predict" else run_once(self.plan, launch)
        except BaseException:
            self._state.status, self._state.sanity_checking = CallStatus.INTERRUPTED, False
            raise
        self._state.status = CallStatus.FINISHED
        self._session.connector.apply_memory_decision(summary.memory)
        if self._finished is earlier:  # Another process made the call.
            summary.apply_to(self, self._state)
            self._finished = FinishedCall(call)
        return summary.result

    def _launch(self, call: TrainerCall) -> CallSummary:
        if self.is_global_zero and not self._plan_was_printed:
            print(self.plan.summary(), file=sys.stderr, flush=True)
        self._plan_was_printed = True
        in_caller = caller_is_rank(self.plan)
        for each in self.loggers:
            if isinstance(each, FolderLogger) and not in_caller:
                each.hand_over()
        holders = [*call.module.modules(), call.datamodule, *self.callbacks, *self.loggers]
        output = self._session.run(partial(self._run_on_rank, call, in_caller), call.stage == "fit", holders)
        assert output is not None
        if not in_caller:
            output.summary.apply_to(self, self._state)
            if output.weights is not None:
                copy_weights_back(call, output.weights, output.unsaved)
            self._finished = FinishedCall(call, output.weights is not None, output.entries).after(self._finished)
        return output.summary

    def _run_on_rank(self, call: TrainerCall, in_caller: bool) -> CallOutput | None:
        """With `in_caller` this rank has the script's own objects. Otherwise it has copies, and must send results."""
        if not in_caller:
            set_torch_switches(self.deterministic, self.benchmark)
        hooks = self._hooks(call)
        context = LoopContext(call, self, self._state, self._session, hooks, self.save_checkpoint, self.print)
        self.lightning_module, self._running = call.module, context
        try:
            result, finished = run_call(context)
        finally:
            self._state.logged_values, self._state.names_on_bar = context.metrics.values, context.metrics.on_bar
            self._running = None
        summary = CallSummary.of(context, result)
        if not in_caller:
            return finished.output_for_caller(summary, context.rank)
        self._finished = finished.after(self._finished)
        return CallOutput(summary)

    @output_guard.active()
    def _evaluate(self, call: TrainerCall, verbose: bool) -> list[dict[str, float]]:
        results = self._run(call)
        if verbose:
            for name, value in {name: value for values in results for name, value in values.items()}.items():
                self.print(f"{printable(name)}: {value:.6g}", file=sys.stderr)
        return results

    def _save_finished_call(self, path: _Path, weights_only: bool, excludes: bool) -> None:
        finished = self._finished_call("save_checkpoint")
        engine, entries = finished.engine(self.plan), None if weights_only else finished.entries
        tree = checkpoint_tree(self._hooks(finished.call), self._state, self.plan, engine, entries)
        weights = finite.weight_paths("model", engine.module)
        frozen = frozen_weights("model", engine.module) if excludes else None

        def save(collectives: Collectives) -> None:
            saver().save(path, tree(collectives), weights, collectives, frozen=frozen)

        if caller_is_rank(self.plan) and self.world_size > 1:
            self._session.run_collective("save_checkpoint", save)
        elif self.is_global_zero:
            save(SingleProcessCollectives())

    def _model_for(self, stage: str, model: nn.Module | None, ckpt_path: _Path | None) -> nn.Module:
        if self._running is not None:
            outer = self._running.call.stage
            raise ConfigurationError(f"{stage}() was called inside {outer}().", f"Call it afterwards. {USE_CONNECT}")
        if model is not None:
            return model
        call = self._finished_call(f"{stage}() without a model").call
        if ckpt_path is None and stage != "fit":
            self._warn_of_better_checkpoint(stage)
        return call.module if call.compiled is None else call.compiled

    def _warn_of_better_checkpoint(self, stage: str) -> None:
        """Lightning would load it."""
        watcher = next((one for one in self.checkpoint_callbacks if one.monitor and one.best_model_path), None)
        if watcher is None or self._state.latest_checkpoints.get(watcher.best_model_path) == self.global_step:
            return
        if self.is_global_zero:
            best = f"{watcher.best_model_path} has the best {watcher.monitor}"
            fix = "Pass ckpt_path='best' to load that, or pass the model to keep these."
            warnings.warn(f"{stage}() uses the present weights, but {best}. {fix}", stacklevel=4)

    def _finished_call(self, needed_by: str) -> FinishedCall:
        if self._finished is None:
            raise ConfigurationError(f"{needed_by} needs a model, and this Trainer has not run one.", "Call fit first.")
        return self._finished

    def _hooks(self, call: TrainerCall) -> Hooks:
        return Hooks(self, call.module, call.datamodule)
