"""Runs the user's `training_step` on one micro-batch with its backward, and steps the optimizers after a window."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._utils.signatures import takes_positional
from ...errors import ConfigurationError
from ...strategies.common.autograd import without_gradient
from ..data.distributor import MicroBatch
from ..steps.closures import mean_loss
from ..steps.gradients import Gradients, run_backward
from ..steps.optimizer_step import OptimizerStep
from ..steps.outside import OutsideOptimizers
from ..steps.plain_backward import PlainBackwardWatch
from ..steps.weights import read_weight
from .context import LoopContext
from .filler import leaving_no_trace, preserving_metric_objects
from .optimizers import due_schedulers, step_schedulers
from .weighting import WindowWeighting

_WHAT_TO_RETURN = 'Return the mean loss, or {"loss": loss, "weight": count}. None, or a weight of 0, skips a batch.'
#: These run on every rank in every round, since they may save, or change weights and gradients.
_BATCH_HOOKS = ("on_train_batch_start", "on_after_backward", "on_train_batch_end")
RETURN_EVERY_OPTIMIZER = "Return every optimizer from configure_optimizers, and step only those of self.optimizers()."


class TrainingStep:
    """One rank's part in a round under automatic optimization: on its batch, on a filler batch, or idle."""

    def __init__(self, context: LoopContext) -> None:
        self._context, self._engine, self._hooks = context, context.engine, context.hooks.by_event
        self._gradients = Gradients(self._engine)
        self._steps = [OptimizerStep(self._gradients, optimizer) for optimizer in self._engine.optimizers]
        self._outside = OutsideOptimizers(self._gradients, RETURN_EVERY_OPTIMIZER)
        engine = self._engine
        is_alone = self._gradients.data_shards == 1 and engine.gradients_are_whole and not engine.scaler
        self._plain = None if is_alone or engine.fuses_backward else PlainBackwardWatch(engine)
        self._weighting = WindowWeighting(self._gradients, context.rank.job)
        self._record_progress = context.rank.job.record_progress
        #: A rank without a batch runs a filler batch in this epoch, and does not stay idle.
        self.runs_fillers = False
        self._takes_index = takes_positional(context.module.training_step, 2)  # type: ignore[arg-type]
        #: For an optimizer that takes a closure: the window's batches, and their losses with what each counts for.
        self._takes_closure = any(step.takes_closure for step in self._steps)
        self._window: list[tuple[Any, MicroBatch]] = []
        self._losses: list[tuple[Tensor, float]] = []
        context.optimization["clip_gradients"] = self._gradients.clip

    @property
    def needs_fillers(self) -> bool:
        return self._engine.trains_in_lockstep or any(self._hooks[event] for event in _BATCH_HOOKS)

    def begin_epoch(self, may_lose_samples: bool) -> None:
        self.runs_fillers, self._weighting.may_lose_samples = self.needs_fillers, may_lose_samples

    def zero_grad(self) -> None:
        self._gradients.zero(*self._engine.optimizers)
        self._window, self._losses = [], []

    def run(self, batch: Any, micro_batch: MicroBatch, opens_window: bool) -> Any:
        """Returns the step's output, or None if this rank stayed idle."""
        if opens_window:  # Here, as under Lightning, so that on_train_batch_end still sees the gradients.
            if hooks := self._hooks["on_before_zero_grad"]:
                self._run_for_each_optimizer(hooks)
            self.zero_grad()
        output = self._accumulate(batch, micro_batch)
        if micro_batch.closes_window:
            self._step_optimizers()
        return output

    def _run_for_each_optimizer(self, hooks: list[Callable[..., Any]]) -> None:
        for hook in hooks:
            for optimizer in self._engine.optimizers:
                hook(optimizer)

    # Forward and backward.

    def _accumulate(self, batch: Any, micro_batch: MicroBatch) -> Any:
        if self._takes_closure:
            self._window.append((batch, micro_batch))
        self._record_progress()
        if micro_batch.closes_window:
            output = self._run_round(batch, micro_batch)
            self._weighting.close_window()
            if self._hooks["on_after_backward"] or self._hooks["on_before_optimizer_step"]:
                self._engine.show_gradients()
        else:
            with self._engine.no_sync():
                output = self._run_round(batch, micro_batch)
        for hook in self._hooks["on_after_backward"]:
            hook()
        return output

    def _run_round(self, batch: Any, micro_batch: MicroBatch) -> Any:
        if micro_batch.size:
            output = self._train(batch, micro_batch)
        elif self.runs_fillers and self._gradients.data_shards > 1:
            with leaving_no_trace(self._engine, self._context.session):
                output = self._train(batch, micro_batch)
        else:
            self._backward(output := None, micro_batch)
        if micro_batch.has_empty_shard:
            self._weighting.copy_step_effects(micro_batch)
        return output

    def _train(self, batch: Any, micro_batch: MicroBatch) -> Any:
        arguments = (batch, micro_batch.index) if self._takes_index else (batch,)
        if self._engine.fuses_backward:
            self._gradients.reopen()
            output = self._engine.train_batch(arguments, lambda part: self._weigh_part(part, micro_batch))
            loss, weight = (output["loss"], output.get("weight")) if isinstance(output, Mapping) else (output, None)
            self._weighting.count_fused(micro_batch, weight)
            if self._takes_closure and weight != 0:
                self._losses.append((loss, micro_batch.size if weight is None else float(weight)))
            return output
        if self._plain:
            self._plain.reached.clear()
        output = self._engine.call("training_step", *arguments)
        if self._context.deferred_logs:
            self._context.log_deferred()
        self._backward(output, micro_batch)
        return output

    def _backward(self, output: Any, micro_batch: MicroBatch) -> None:
        may_wait = self._takes_closure or not self._gradients.takes_pending_weight
        loss, weight = _loss_and_weight(output, not micro_batch.size, may_wait)
        loss, share = self._weighting.weigh(loss, weight, micro_batch)
        if output is not None and self._plain and self._plain.has_left_gradients():
            self._check_plain_backward(float(share))
        if loss is not None and (isinstance(share, Tensor) or share):
            for hook in self._hooks["on_before_backward"]:
                hook(loss)
            if self._takes_closure:
                self._losses.append((loss.detach().reshape(()), micro_batch.size if weight is None else weight))
            if self._outside.losses_to_search:
                self._outside.search(loss, self._engine.owns)
        self._record_progress()
        run_backward(loss, share, (self._gradients,))

    def _check_plain_backward(self, share: float) -> None:
        """Its gradients are averaged as they are, which is right only if the ranks' batches are equal."""
        is_plain = self._engine.gradients_are_whole and not self._engine.scaler
        if not (is_plain and share and math.isclose(share * round(1 / share), 1)):
            site = self._engine.site
            where = (
                "in a round of unequal batches"
                if is_plain
                else f"under {site.plan.strategy!r} in {site.precision.name}"
            )
            raise ConfigurationError(
                f"training_step called backward() itself, which is not weighed or scaled like its loss {where}.",
                "Add that term to the returned loss, or use automatic_optimization = False and self.manual_backward.",
            )

    def _weigh_part(self, output: Any, micro_batch: MicroBatch) -> Tensor:
        """For an engine that runs the backward of each part of a batch itself."""
        loss, weight = _loss_and_weight(output, is_filler=False)
        if loss is None:
            problem = f"training_step skipped a batch without a loss, which {self._engine.site.plan.strategy!r} needs."
            raise ConfigurationError(problem, 'Return {"loss": loss, "weight": count} always, with 0 to skip.')
        for hook in self._hooks["on_before_backward"]:
            hook(loss)
        share = self._weighting.share_of_part(weight, micro_batch)
        return loss * share if share else without_gradient(loss)

    # The step.

    def _step_optimizers(self) -> None:
        context, state, stepped = self._context, self._context.state, False
        if not self._gradients.is_empty:
            self._prepare_gradients()
        for step in self._steps:
            stepped = step.run(self._evaluate_again, [self._mean_loss()]) if step.takes_closure else step.run()
        state.global_step += 1
        if stepped and state.lr_scheduler_configs:
            due = due_schedulers(state.lr_scheduler_configs, "step", state.global_step)
            step_schedulers(due, context.module, context.metrics)

    def _prepare_gradients(self) -> None:
        if hooks := self._hooks["on_before_optimizer_step"]:
            self._run_for_each_optimizer(hooks)
        if limit := self._context.settings.gradient_clip_val:
            self._gradients.clip(list(self._engine.optimizers), self._context.settings.gradient_clip_algorithm, limit)

    def _evaluate_again(self) -> Tensor:
        window, metrics = self._window, self._context.metrics
        self.zero_grad()
        for batch, micro_batch in window:
            metrics.samples = 0  # The step has logged its values, and counted its batch, the first time.
            with preserving_metric_objects(self._context.module):
                self._accumulate(batch, micro_batch)
            metrics.samples = micro_batch.size
        self._prepare_gradients()
        return self._mean_loss()

    def _mean_loss(self) -> Tensor:
        total = sum((loss * count for loss, count in self._losses), torch.zeros((), device=self._engine.site.device))
        return mean_loss(total, sum(count for _, count in self._losses), self._gradients)


def _loss_and_weight(output: Any, is_filler: bool, may_wait: bool = True) -> tuple[Tensor | None, Any]:
    """The loss is None where the step skips its batch and has none to run backward on."""
    is_dict = type(output) is not Tensor and isinstance(output, Mapping)  # The second test alone is slow.
    loss, weight = (output.get("loss"), output.get("weight")) if is_dict else (output, None)
    has_graph = isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad
    if weight is not None:
        weight = 0.0 if is_filler else read_weight(weight, "training_step", may_wait or not has_graph)
    if has_graph:
        return loss, weight
    if output is None or weight == 0:
        return None, 0.0
    raise ConfigurationError(f"training_step returned {_describe(loss, output)}.", _WHAT_TO_RETURN)


def outputs_for_hooks(output: Any) -> dict[str, Any]:
    """A step's output as `on_train_batch_end` gets it."""
    entries = dict(output) if isinstance(output, Mapping) else {} if output is None else {"loss": output}
    return {**entries, "loss": loss.detach()} if isinstance(loss := entries.get("loss"), Tensor) else entries


def _describe(loss: Any, output: Any) -> str:
    if not isinstance(loss, Tensor):
        return f"a dict whose 'loss' is {loss!r}" if isinstance(output, Mapping) else repr(output)
    return f"a loss of shape {tuple(loss.shape)}" if loss.numel() != 1 else "a loss that no trainable weight affects"
