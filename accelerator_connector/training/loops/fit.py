"""The training loop."""

import sys
import warnings
from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from time import monotonic
from typing import Any, NoReturn

from torch import Tensor, nn

from ..._compat.lightning import USE_CONNECT
from ..._utils.text import abridged
from ..._utils.trees import map_leaves
from ...distributed.shards import TensorShard
from ...errors import ConfigurationError
from ...strategies.common.layers import NORMS
from ...strategies.common.names import named_parameters
from .. import randomness
from ..callbacks.base import MonitoredValues
from ..callbacks.foreign import monitors_among
from ..checkpoints import storage
from ..checkpoints.saver import saver
from ..data.collating import transform_counting
from ..data.distributor import DataCutOff, MicroBatch
from ..metrics.collector import EpochLog
from ..module import device_of_weights, lend_methods
from ..steps.agreement import refuse_different_settings, refuse_drift, scheduler_settings
from ..timing.reporter import TimingReporter
from .context import LoopContext
from .filler import preserving_metric_objects
from .fit_data import FitData, SettingsForEngine
from .foreign_callbacks import summary_depth
from .limits import FitLimits
from .manual_step import ManualStep, check_manual_settings
from .optimizers import due_schedulers, read_optimizers, step_schedulers
from .resume import OpenCheckpoint, ResumePoint
from .summary import model_summary
from .training_step import TrainingStep, outputs_for_hooks

_SETTINGS_FOR_BACK_ENDS = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
_SAME_ON_ALL_RANKS = (
    *_SETTINGS_FOR_BACK_ENDS,
    *("max_epochs", "max_steps", "limit_train_batches", "limit_val_batches", "num_sanity_val_steps"),
    *("check_val_every_n_epoch", "val_check_interval", "min_epochs", "min_steps", "max_time"),
)
_KEEP_THE_OPTIMIZER = "Change the optimizer's param_groups, or call fit again for the new one."
_SHOULD_STOP = "trainer.should_stop, which every rank must set in the same step"


class FitLoop:
    """One rank's part in a fit: its epochs, and the validation, logging and callbacks between their steps."""

    def __init__(self, context: LoopContext, data: FitData) -> None:
        self._context, self._settings, self._state, self._data = context, context.settings, context.state, data
        self._find_monitors()
        context.hooks.listeners.append(self._follow_callbacks)
        self._has_late_loaders = data.make_early()
        self._stop_checks = 0
        self._limits = FitLimits(context, data)
        self._resume_point = ResumePoint(context, data)
        context.resume_entries = self._resume_point.entries

    def _follow_callbacks(self, added: list[Any]) -> None:
        self._find_monitors()
        if self._state.in_batches and self._context.rank.shard[1] > 1:
            step = self._training_step
            if step.needs_fillers and not step.runs_fillers:
                problem = "A callback with batch hooks was added within an epoch, in which a rank may have no batch."
                raise ConfigurationError(problem, f"Add it in on_train_epoch_start, or earlier. {USE_CONNECT}")

    def _find_monitors(self) -> None:
        self._monitors = [] if self._settings.fast_dev_run else monitors_among(self._settings.callbacks)
        if self._context.rank.collectives.size > 1 and any(one.save_on_exception for one in self._monitors):
            problem = "save_on_exception=True on several ranks: a save needs them all, and one may fail alone."
            raise ConfigurationError(problem, f"Use every_n_train_steps or train_time_interval. {USE_CONNECT}")

    def run(self, checkpoint: OpenCheckpoint | None) -> dict[str, Any]:
        """Trains, and returns the checkpoint entries that the finished fit could be resumed from."""
        context, state, hooks = self._context, self._state, self._context.hooks
        module: Any = context.module
        self._is_automatic = automatic = bool(getattr(module, "automatic_optimization", True))
        if not automatic:
            check_manual_settings(self._settings)
        with device_of_weights(module):
            configured = module.configure_optimizers()
        self._data.serve_other_ranks()
        state.optimizers, state.lr_scheduler_configs = read_optimizers(configured, not automatic)
        if depth := summary_depth(self._settings.callbacks, default=int(self._settings.enable_model_summary)):
            context.print(model_summary(module, depth), file=sys.stderr)
        known = {name: getattr(self._settings, name) for name in _SETTINGS_FOR_BACK_ENDS}
        loop = SettingsForEngine({**known, "automatic_optimization": automatic}, self._data.batch_size)
        with context.running_engine(state.optimizers, loop), state.in_phase("train"):
            self._training_step: TrainingStep | ManualStep = (TrainingStep if automatic else ManualStep)(context)
            # Lightning's ModelCheckpoint deletes through the strategy.
            removal = {"remove_checkpoint": partial(_remove_checkpoint, context.rank.is_global_zero)}
            context.cleanup.enter_context(lend_methods(context.session.strategy, removal))
            log = context.metrics.epoch_log = EpochLog(per_step_by_default=True, closed=True)
            self._start(checkpoint)
            log.closed = False
            self._train()
            saver().join()  # A signal that comes meanwhile still gets its save, even if this one fails.
            context.rank.job.named_barrier("the end of fit")
            self._exit_on_stop_signal()
            saver().wait()
            self._resume_point.freeze()
            log.closed = True
            hooks.run("on_train_end")
            hooks.run("on_fit_end")
            return self._entries_on_host()

    def _start(self, checkpoint: OpenCheckpoint | None) -> None:
        """All that comes between the strategy's set-up and `on_train_start`."""
        context, rank, is_late = self._context, self._context.rank, self._has_late_loaders
        # A loader hook may split its data at random, so it needs the state that all ranks have, in every run.
        shared_state = randomness.capture(rank.device) if is_late else None
        if checkpoint:
            self._resume_point.load(checkpoint)
            for monitor in self._monitors:
                monitor.after_resume(context)
        resumed_state = randomness.capture(rank.device) if is_late and checkpoint else None
        if shared_state:
            randomness.restore(shared_state, rank.device)
        else:
            rank.reseed()
        context.engine.select()
        context.engine.zero_grad()
        context.hooks.run("on_fit_start")
        self._data.serve_other_ranks()
        self._refuse_different_settings()
        if not checkpoint:
            self._run_sanity_check()
        self._data.read_limits()
        self._resume_point.align_skipped_rounds(self._data.original_rounds, self._settings.accumulate_grad_batches)
        if resumed_state:
            randomness.restore(resumed_state, rank.device)
        if is_late:
            rank.reseed()

    def _train(self) -> None:
        context = self._context
        self._state.training_began = monotonic() - self._resume_point.earlier_seconds
        try:
            context.hooks.run("on_train_start")
            _warn_of_eval_mode(context.module)
            for monitor in self._monitors:
                monitor.before_training(context)
            self._timing = TimingReporter(context)
            with self._timing.timing_waits():
                while self._limits.allow_another_epoch():
                    self._run_epoch()
            self._timing.report_fit()
        except (Exception, KeyboardInterrupt) as failure:
            for monitor in self._monitors:
                if monitor.save_on_exception:
                    monitor.after_failure(context, self._monitored_values(validated=False), failure)
            raise

    def _entries_on_host(self) -> dict[str, Any]:
        """The Trainer keeps these and its optimizers, so neither may hold the device's memory."""
        if self._context.rank.device.type == "cuda":
            self._context.engine.move_optimizer_state_to_host()
            return map_leaves(self._resume_point.entries(), (TensorShard, Tensor), lambda values: values.cpu())  # type: ignore[no-any-return]
        return self._resume_point.entries()

    def _refuse_different_settings(self) -> None:
        settings = {name: getattr(self._settings, name) for name in _SAME_ON_ALL_RANKS}
        for number, config in enumerate(self._state.lr_scheduler_configs, start=1):
            settings[f"scheduler {number}"] = {**vars(config), **scheduler_settings(config.scheduler)}
        parameters = named_parameters(self._context.module)
        settings["requires_grad"] = {name: parameter.requires_grad for name, parameter in parameters.items()}
        refuse_different_settings(self._context.engine, settings)

    def _run_epoch(self) -> None:
        context, state, metrics = self._context, self._state, self._context.metrics
        with self._resume_point.starting_epoch():
            context.hooks.run("on_train_epoch_start")
        context.engine.refuse_replaced_parameters()
        self._data.read_limits()
        self._refuse_writes_to_strategy()
        context.progress.begin(f"epoch {state.current_epoch}", self._data.rounds)
        state.in_batches = True
        try:
            completed = self._run_batches()
        except DataCutOff:
            self._save_and_exit()
        finally:
            state.in_batches = False
        self._refuse_writes_to_strategy()
        if not completed:
            self._resume_point.freeze()
        last_step_values = metrics.take_step_values()
        wants_validation = self._data.validation_interval is None and (not completed or self._is_validation_epoch())
        validated = wants_validation and self._validate()

        values = metrics.reduce_epoch()
        configs = state.lr_scheduler_configs if completed and self._is_automatic else []
        due = due_schedulers(configs, "epoch", state.current_epoch + 1)
        step_schedulers([config for config in due if not config.reduce_on_plateau], context.module, metrics)
        self._resume_point.epoch_is_done = completed
        context.hooks.run("on_train_epoch_end")
        values.update(metrics.end_epoch())
        step_schedulers([config for config in due if config.reduce_on_plateau], context.module, metrics)
        context.write_epoch_values(last_step_values, values)
        refuse_drift(context.engine)
        context.progress.end(leave_line=True)
        for monitor in self._monitors:
            monitor.after_epoch(context, self._monitored_values(validated), completed)
        self._agree_on_stopping()
        if completed:
            self._resume_point.next_epoch()

    def _refuse_writes_to_strategy(self) -> None:
        """Lightning keeps these on its strategy."""
        for name in {"optimizers", "lr_scheduler_configs"} & vars(self._context.rank.strategy).keys():
            problem = f"trainer.strategy.{name} was assigned, which is not honoured."
            raise ConfigurationError(
                problem, f"{_KEEP_THE_OPTIMIZER} Schedulers go in trainer.lr_scheduler_configs. {USE_CONNECT}"
            )

    def _run_batches(self) -> bool:
        """Trains on the epoch's batches. False if the fit must end before they do."""
        context, state, resume_point, data = self._context, self._state, self._resume_point, self._data
        if resume_point.validation_is_due and data.validation:  # The checkpoint is from just before it, or during it.
            self._run_monitors(self._validate_within_epoch())
            if self._limits.must_end():
                return False
        self._place = context.hooks.with_transfer_hooks(context.engine.place, context.rank.device)
        self._training_step.begin_epoch(data.loader.may_lose_samples or context.hooks.has_transfer_hooks)
        data.loader.fillers = self._training_step.runs_fillers
        window, micro_batch = data.accumulation, None
        with closing(data.loader.epoch(state.current_epoch, window=window, limit=data.batch_limit)) as micro_batches:
            for micro_batch in self._timing.rounds(micro_batches):
                if resume_point.rounds_to_skip and data.as_original(micro_batch.index) < resume_point.rounds_to_skip:
                    continue
                resume_point.rounds_to_skip = 0
                self._run_round(micro_batch)
                if not micro_batch.closes_window:
                    continue
                self._after_optimizer_step()
                if self._limits.must_end() and micro_batch.index + 1 != data.rounds:
                    if state.should_stop:
                        context.rank.job.named_barrier(_SHOULD_STOP)
                    return False
        resume_point.rounds_to_skip = 0
        if micro_batch is None and not resume_point.resumed_mid_epoch and data.batch_limit != 0:
            raise ConfigurationError("The training loader gave no batch.", "Check the dataset, and drop_last.")
        if refusal := data.interval_refusal(resume_point.rounds_done):
            warnings.warn(str(refusal), stacklevel=1)  # A stream's length shows only now, after an epoch's work.
        return True

    def _run_round(self, micro_batch: MicroBatch) -> None:
        """Trains on one micro-batch between its hooks, and steps the optimizer if it is its window's last."""
        context, resume_point, index = self._context, self._resume_point, micro_batch.index
        state, metrics, hooks = self._state, context.metrics, context.hooks.by_event
        opens_window = not resume_point.in_window
        done = self._data.as_original(index + 1)
        resume_point.in_window, state.round = True, done - 1
        if self._settings.callbacks != context.hooks.callbacks:
            context.hooks.follow_callbacks()
        if opens_window:
            metrics.step += 1
        metrics.samples = micro_batch.size
        batch, micro_batch = self._placed(micro_batch)
        metrics.samples = micro_batch.size
        if (start_hooks := hooks["on_train_batch_start"]) and -1 in self._run_batch_hooks(start_hooks, batch, index):
            problem = "on_train_batch_start returned -1, which is not honoured."
            raise ConfigurationError(problem, f"Use limit_train_batches. {USE_CONNECT}")
        if state.optimizers != list(context.engine.optimizers):
            problem = "trainer.optimizers was changed during the fit, which would go on with the old ones."
            raise ConfigurationError(problem, f"{_KEEP_THE_OPTIMIZER} {USE_CONNECT}")
        state.step_before_round = state.global_step
        output = self._training_step.run(batch, micro_batch, opens_window)
        if micro_batch.closes_window:
            interval = self._data.validation_interval
            resume_point.validation_is_due = self._completes_interval(interval, done) if interval else False
            resume_point.in_window, resume_point.rounds_done = False, done
        if end_hooks := hooks["on_train_batch_end"]:
            for monitor in self._monitors:
                monitor.before_batch_end(context)
            self._run_batch_hooks(end_hooks, outputs_for_hooks(output), batch, index)
        metrics.samples = None
        self._timing.end_round(micro_batch)
        context.progress.advance(index + 1, output)

    def _placed(self, micro_batch: MicroBatch) -> tuple[Any, MicroBatch]:
        """The batch on the device, and what it counts for: a transfer hook may have dropped samples."""
        size = micro_batch.size
        if not (size or self._training_step.runs_fillers):
            return None, micro_batch
        if not (size and self._context.hooks.has_transfer_hooks):
            return self._place(micro_batch.batch), micro_batch
        batch, rows = transform_counting(self._place, micro_batch.batch, size)
        return batch, micro_batch._replace(size=rows, lost=micro_batch.lost + size - rows)

    def _run_batch_hooks(self, hooks: list[Callable[..., Any]], *arguments: Any) -> list[Any]:
        is_filler = not self._context.metrics.samples
        with preserving_metric_objects(self._context.module) if is_filler else nullcontext():
            return [hook(*arguments) for hook in hooks]

    def _after_optimizer_step(self) -> None:
        self._context.metrics.finish_earlier_step()
        if self._settings.loggers and self._state.passed_multiple_of(self._settings.log_every_n_steps):
            self._context.write_step_values()
        validated = self._resume_point.validation_is_due and self._validate_within_epoch()
        if self._monitors:
            self._run_monitors(validated)
        if self._settings.max_time is not None:
            self._limits.stop_if_out_of_time(at_once=validated)
        # A step that optimizes by hand may be accumulating gradients, which no checkpoint holds.
        if self._state.global_step > self._state.step_before_round:
            self._exit_on_stop_signal()

    def _run_monitors(self, validated: bool) -> None:
        for monitor in self._monitors:
            if monitor.is_due_after_step(self._context, validated):
                self._context.metrics.reduce_step()
                monitor.check(self._context, self._monitored_values(validated))

    def _monitored_values(self, validated: bool) -> MonitoredValues:
        has_validation = self._data.validation is not None
        awaits_validation = has_validation and not self._state.has_validated
        return MonitoredValues(
            self._context.metrics.values, validated or not has_validation, awaits_validation, validated
        )

    # Validation.

    def _run_sanity_check(self) -> None:
        context, batches = self._context, self._settings.num_sanity_val_steps
        if not batches or not self._data.may_validate:
            return
        random_state, values = randomness.capture(context.rank.device), dict(context.metrics.values)
        self._state.sanity_checking = True
        context.hooks.run("on_sanity_check_start")
        self._data.serve_other_ranks()
        if validation := self._data.validation:
            validation.run(at_most=None if batches < 0 else batches)
        context.hooks.run("on_sanity_check_end")
        self._state.sanity_checking, context.metrics.values, context.metrics.assigned = False, values, {}
        randomness.restore(random_state, context.rank.device)

    def _validate(self) -> bool:
        """Runs the validation, and returns whether this fit has one."""
        if (validation := self._data.validation) is None:
            return False
        self._training_step.zero_grad()  # frees the gradients' memory
        with self._resume_point.frozen_for_validation():
            validation.run(self._exit_on_stop_signal)
        self._state.has_validated = True
        return True

    def _validate_within_epoch(self) -> bool:
        validated = self._validate()
        self._agree_on_stopping()
        return validated

    def _is_validation_epoch(self) -> bool:
        return (self._state.current_epoch + 1) % (self._settings.check_val_every_n_epoch or 1) == 0

    def _completes_interval(self, interval: int, rounds: int) -> bool:
        """Whether the optimizer step that ends after `rounds` of this epoch is one to validate after."""
        offset = self._resume_point.rounds_before if self._settings.check_val_every_n_epoch is None else 0
        step_start, step_end = offset + self._resume_point.rounds_done, offset + rounds
        return step_start // interval != step_end // interval and self._is_validation_epoch()

    # Stopping.

    def _agree_on_stopping(self) -> None:
        """The ranks' timings travel in the same message."""
        own = bool(self._state.should_stop), self._timing.own_figures()
        wishes, figures = zip(*self._context.rank.collectives.all_gather_object(own), strict=True)
        self._state.should_stop = any(wishes)
        self._timing.update(figures)

    def _exit_on_stop_signal(self) -> None:
        """After a signal such as SIGTERM, all ranks save `last.ckpt` at the same check, and exit."""
        self._stop_checks += 1
        if self._context.rank.job.must_stop(self._stop_checks):
            self._save_and_exit()
        saver().step()

    def _save_and_exit(self) -> NoReturn:
        context = self._context
        context.metrics.finish_earlier_step()
        context.progress.close()
        saver().wait_or_warn()
        excludes = any(getattr(callback, "exclude_pretrained", False) for callback in context.settings.callbacks)
        context.save_unless_diverged(context.last_checkpoint_path, exclude_pretrained=excludes)
        context.rank.job.exit_stopped()


def _warn_of_eval_mode(module: nn.Module) -> None:
    """`from_pretrained` returns a model in eval mode. A frozen layer, or a norm layer alone, is usually meant to be."""

    def topmost(layer: nn.Module, path: str) -> list[str]:
        if layer.training:
            return [one for name, child in layer.named_children() for one in topmost(child, f"{path}.{name}")]
        trains = not isinstance(layer, NORMS) and any(parameter.requires_grad for parameter in layer.parameters())
        return [path] if trains else []

    if paths := topmost(module, type(module).__name__):
        warnings.warn(f"{abridged(paths, 3)} is in eval mode and trains so; call its train() first.", stacklevel=1)


def _remove_checkpoint(is_global_zero: bool, path: str) -> None:
    if is_global_zero:
        storage.remove(path)
