"""Backward and steps for a loop that calls them itself: a Runtime's, or a training step with manual optimization."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...errors import ConfigurationError
from ...launchers.job import Job
from ...strategies.engine import Engine
from .agreement import refuse_different_settings
from .closures import mean_loss
from .gradients import Gradients, run_backward
from .optimizer_step import OptimizerStep
from .outside import OutsideOptimizers
from .plain_backward import PlainBackwardWatch
from .weights import read_weight

USE_SAVE = "Use runtime.save(path, {...}) and runtime.load(path, {...}), on every rank."


class LoopWords(NamedTuple):
    """How errors name the loop's own calls."""

    backward: str
    #: The fix for an optimizer that the strategy does not run.
    hand_over: str


class ModelByHand:
    """A model whose loop calls backward, clips and steps. After each backward that averages, `.grad` is final."""

    def __init__(self, engine: Engine, job: Job, words: LoopWords) -> None:
        self.engine, self.job, self.words = engine, job, words
        self.gradients = Gradients(engine)
        self.optimizers = [PreparedOptimizer(self, optimizer) for optimizer in engine.optimizers]
        self.outside = OutsideOptimizers(self.gradients, words.hand_over, self._refuse_plain_backward)
        #: The optimizers that have not stepped, or cleared their gradients, since the last backward.
        self.awaiting_step: set[Optimizer] = set()
        #: While a closure runs: each loss, its samples or its weight, and its share if it has no weight.
        self.closure_losses: list[tuple[Tensor, float, float | None]] | None = None
        #: Compared between the ranks at each optimizer's first step.
        self.settings: dict[str, Any] = {"the number of backward calls": 0}
        self.has_had_weight = False
        self.plain = PlainBackwardWatch(engine)

    @property
    def trains_alone(self) -> bool:
        """Whether the gradients of a plain `backward()`, or those that the user assigns, are right as they are."""
        engine = self.engine
        return self.gradients.data_shards == 1 and engine.gradients_are_whole and not engine.scaler

    def before_backward(self, share: float) -> None:
        if self.plain.reached:  # They are averaged with this backward's, but not weighed or scaled like them.
            if share != 1 or self.engine.scaler or not self.engine.gradients_are_whole:
                self._refuse_plain_backward()
            self.plain.reached.clear()
        self.settings["the number of backward calls"] += 1
        self.awaiting_step.update(self.engine.optimizers)

    def _refuse_plain_backward(self) -> None:
        if self.plain.has_left_gradients() and not self.trains_alone:
            raise self.no_backward()

    def check_ready(self, optimizers: Sequence[Optimizer]) -> None:
        """Called before they clip or step."""
        if not self.plain.reached and self.awaiting_step.issuperset(optimizers):
            return
        self._refuse_plain_backward()
        # A Runtime's loop is meant to run on any number of ranks, so it is refused on one as well.
        is_allowed = self.trains_alone and (self.engine.site.loop or not self.plain.has_left_gradients())
        if not is_allowed and not self.awaiting_step.issuperset(optimizers):
            raise self.no_backward()

    def no_backward(self) -> ConfigurationError:
        return ConfigurationError(
            f"The optimizer was stepped, or its gradients clipped, on gradients that did not come from "
            f"{self.words.backward}. They would not be those of all ranks.",
            f"Call the model that was set up, and replace loss.backward() with {self.words.backward}(loss).",
        )

    def clip(self, optimizers: Sequence[Optimizer], algorithm: str, limit: float, order: float = 2.0) -> Tensor | None:
        self.check_ready(optimizers)
        self.settings["the clipping"] = (algorithm, limit, order)
        return self.gradients.clip(optimizers, algorithm, limit, order)

    def zero_grad(self, *optimizers: Optimizer) -> None:
        self.gradients.zero(*optimizers)
        self.awaiting_step.difference_update(optimizers or self.engine.optimizers)
        self.plain.reached.clear()


def backward_by_hand(
    loss: Tensor, models: Sequence[ModelByHand], samples: int, total: int, weight: Any, **options: Any
) -> None:
    """Runs backward from the mean loss of this rank's `samples`, out of all ranks' `total`. A filler has 0 samples."""
    first, all_gradients = models[0], []
    has_graph = isinstance(loss, Tensor) and loss.requires_grad
    if weight is not None:
        is_simple = has_graph and len(models) == 1 and first.closure_losses is None and not first.plain.reached
        may_wait = not (is_simple and first.gradients.takes_pending_weight)
        weight = read_weight(weight, first.words.backward, may_wait) if samples else 0.0
    if not has_graph and (weight == 0 or not samples):
        _check_may_idle(models)
    share: Any
    if weight is None:
        share = samples * first.gradients.data_shards / total if samples else 0.0
    else:
        share = _share_of_weight(weight, models)
    first.job.record_progress()
    for model in models:
        all_gradients.append(gradients := model.gradients)
        if weight is None:
            gradients.end_weighting()
            gradients.has_samples |= total > 0
        model.before_backward(share)
        model.plain.is_paused = True
        if model.closure_losses is not None:
            value = torch.as_tensor(loss).detach()
            model.closure_losses.append((value, samples, share) if weight is None else (value, weight, None))
    try:
        run_backward(loss if has_graph or share else None, share, all_gradients, **options)
    finally:
        for model in models:
            model.plain.is_paused = False
    for gradients in all_gradients:
        if gradients.engine.syncing:
            gradients.finish()


def _check_may_idle(models: Sequence[ModelByHand]) -> None:
    first = models[0]
    needs_graph = any(model.engine.trains_in_lockstep for model in models) and first.gradients.data_shards > 1
    if needs_graph and not first.job.all_ranks_reach(f"{first.words.backward} on a constant"):
        strategy = first.engine.site.plan.strategy
        problem = f"{first.words.backward} got a constant on some ranks only, and under {strategy!r} all need a loss."
        raise ConfigurationError(problem, "Pass the model's loss with weight=0, even if it is NaN.")


def _share_of_weight(weight: Any, models: Sequence[ModelByHand]) -> float | Tensor:
    first, name = models[0], models[0].words.backward
    if (
        not first.has_had_weight
        and first.gradients.data_shards > 1
        and not first.job.all_ranks_reach(f"{name}(weight=)")
    ):
        problem = f"{name} got a weight on some ranks and not on others."
        raise ConfigurationError(problem, "Give every loss a weight, such as len(batch), and 0 to skip it.")
    first.has_had_weight = True
    for model in models:
        model.engine.check_weight(weight)
    if len(shares := {model.gradients.share_of(weight) for model in models}) > 1:
        problem = "A loss with a weight trains several models, whose optimizers last stepped at different times."
        raise ConfigurationError(problem, "Step them together, or leave out the weight.")
    return shares.pop()


class PreparedOptimizer(Optimizer):
    """A wrapper that steps the user's optimizer through the strategy. Schedulers work on either object."""

    def __init__(self, model: ModelByHand, optimizer: Optimizer) -> None:
        # Optimizer.__init__ is left out: every attribute is the user's optimizer's.
        self._model, self.optimizer = model, optimizer
        self._step = OptimizerStep(model.gradients, optimizer)
        self._has_stepped = False
        #: The Trainer's work around each step, and around each call of a closure.
        self.around_step: Callable[[Optimizer], Any] | None = None
        self.around_closure: Callable[[], Any] = nullcontext
        #: Whether the last step was skipped, for an overflow or for lack of samples. A scheduler should then wait.
        self.step_was_skipped = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["optimizer"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        # As in `optimizer.state = defaultdict(dict)`. A scheduler replaces `step`, and means this object's.
        if name not in vars(self) and name != "step" and name in vars(vars(self).get("optimizer", self)):
            setattr(self.optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        model, optimizer, loss = self._model, self.optimizer, []
        passes_closure = closure is not None and self._step.takes_closure
        # An optimizer such as SAM starts from the gradients that are there, and calls the closure for others.
        if closure is not None and not (passes_closure and optimizer in model.awaiting_step):
            loss.append(self._evaluate(closure))
        model.check_ready([optimizer])
        if not self._has_stepped:
            self._compare_ranks()
        evaluate = partial(self._evaluate, closure) if passes_closure else None
        if self.around_step is None:
            stepped = self._step.run(evaluate, loss)
        else:
            with self.around_step(optimizer):
                stepped = self._step.run(evaluate, loss)
        vars(self)["step_was_skipped"] = not stepped  # `__setattr__` is slow.
        model.awaiting_step.discard(optimizer)
        return loss[0] if loss else None

    def _evaluate(self, closure: Any) -> Any:
        model = self._model
        losses = model.closure_losses = []
        try:
            with torch.enable_grad(), self.around_closure():
                loss = closure()
        finally:
            model.closure_losses = None
        if loss is None or not self._step.takes_closure or model.gradients.data_shards == 1:
            return loss
        local = torch.as_tensor(loss).detach()
        if len(losses) > 1 and all(share is not None for *_, share in losses):
            # The closure adds up losses, each of which counts by its share, as its gradient does.
            local = local + sum((share - 1) * one for one, _, share in losses if share is not None)
            return mean_loss(local, 1, model.gradients)
        count = sum(count for _, count, _ in losses) if losses else 1
        return mean_loss(local * count if count else torch.zeros_like(local), count, model.gradients)

    def _compare_ranks(self) -> None:
        model, self._has_stepped = self._model, True
        if not model.job.all_ranks_reach("the first optimizer step"):
            problem = "The ranks take their first optimizer step after different numbers of batches."
            raise ConfigurationError(problem, "Accumulate the same number of batches on every rank.")
        refuse_different_settings(model.engine, model.settings)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._model.zero_grad(self.optimizer)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._model.engine.follow_groups()

    def state_dict(self) -> dict[str, Any]:
        return self._unsharded("state_dict").state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._unsharded("load_state_dict").load_state_dict(state_dict)

    def _unsharded(self, method: str) -> Optimizer:
        if not (engine := self._model.engine).optimizer_is_whole:
            problem = f"Under {engine.site.plan.strategy!r}, optimizer.{method}() has only one rank's share."
            raise ConfigurationError(problem, "Use the Trainer's checkpoints." if engine.site.loop else USE_SAVE)
        return self.optimizer


def plain_optimizer(optimizer: Any) -> Any:
    """The user's own object."""
    return optimizer.optimizer if isinstance(optimizer, PreparedOptimizer) else optimizer
