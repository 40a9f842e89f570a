"""The conditions under which `auto` only advises another micro-batch or other degrees, and does not take them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from torch.nn.parameter import is_lazy

from ..._compat.torch import BatchNorm
from ..._compat.torch_parallel import forward_hooks
from ...selection.speed.layouts import Batching
from ...sizing.pooling import Pooling
from ...sizing.step_traits import StepTraits, traits_of
from ...strategies.common.layers import sparse_weights
from ..data.loader import DistributedLoader
from ..metrics.metric_objects import metric_objects_in
from .context import LoopContext
from .hooks import BATCH_EVENTS, EVENTS

BATCH, DEGREES = "the batch_size", "the degrees"
BOTH = (BATCH, DEGREES)
_EVENTS_WITHOUT_AN_ENGINE = ("setup", "teardown", "on_load_checkpoint", "on_exception")


class Condition(NamedTuple):
    """A row of the table. `fact` names an attribute of `_FitFacts`, whose value fills in the reason."""

    fact: str
    holds: tuple[str, ...]
    reason: str


#: A row is asked only while it could hold something more. Those that run the user's step come last.
CONDITIONS = (
    Condition("names_accumulation", BOTH, "accumulate_grad_batches was given"),
    Condition("optimizes_by_hand", BOTH, "the model optimizes by hand"),
    Condition(
        "has_fixed_batches", BOTH, "only a plain DataLoader that every rank has whole can be read in other batches"
    ),
    Condition("batch_norm", BOTH, "{} takes its statistics from each batch"),
    Condition("batch_hook", BOTH, "{} runs for each batch"),
    Condition("named_degree", (DEGREES,), "{} was given"),
    Condition("hook", (DEGREES,), "{} may need whole weights on one rank"),
    Condition("unsplittable_layer", (DEGREES,), "{} is sparse or lazy, or has a forward hook"),
    Condition("evaluation_limit", (DEGREES,), "{} counts each data shard's batches"),
    Condition(
        "has_fixed_validation", (DEGREES,), "a validation loader is no plain DataLoader that every rank has whole"
    ),
    Condition("data_draws", (DEGREES,), "the data has a random generator that may differ within a group of ranks"),
    Condition("has_own_batching", (BATCH,), "a collate_fn or other code of yours makes each batch"),
    Condition("has_other_shapes", (BATCH,), "the samples could not be shown to have the shapes of example_batch"),
    Condition("step_fails", BOTH, "training_step does not run on fake tensors with another number of samples"),
    Condition("step_reads_index", BOTH, "training_step uses batch_idx"),
    Condition("step_reads_trainer", BOTH, "training_step reads trainer.{}"),
    Condition("step_keeps_state", BOTH, "training_step changes the model's tensors or attributes"),
    Condition("step_reads_values", (BATCH,), "training_step reads a tensor's value into Python, as with item() or if"),
    Condition("step_mixes_samples", (BATCH,), "training_step could not be shown to treat each sample on its own"),
    Condition("loss_is_no_mean", (BATCH,), "the loss could not be shown to be a mean"),
    Condition("loss_needs_weight", (BATCH,), "the loss may be a mean over another count than the step's `weight`"),
    Condition("step_uses_batch_size", (BATCH,), "training_step computes with other numbers for another batch size"),
    Condition("uneven_log", (BATCH,), "what is logged as {} could not be shown to be the same in other batches"),
    Condition(
        "step_draws", (DEGREES,), "training_step draws random numbers, and dropout would repeat its mask in a group"
    ),
    Condition("step_differentiates", (DEGREES,), "training_step has a loss on a gradient"),
)


def with_freedoms(
    batching: Batching, context: LoopContext, loader: DistributedLoader, validation: Sequence[DistributedLoader]
) -> Batching:
    """Says what `auto` may vary in a fit that has a `global_batch_size`, and a model with an `example_batch`."""
    fit, held, reasons = _FitFacts(context, loader, validation), set[str](), []
    for fact, holds, reason in CONDITIONS:
        if (newly := [one for one in holds if one not in held]) and (value := getattr(fit, fact)):
            held.update(newly)
            reasons.append(f"auto keeps {' and '.join(newly)}, since {reason.format(value)}.")
    reason = " ".join(reasons)
    return batching._replace(varies_degrees=DEGREES not in held, varies_batch=BATCH not in held, reason=reason)


class _FitFacts:
    """The facts that the table asks about. Each is false, or else true or the name of its cause."""

    def __init__(
        self, context: LoopContext, loader: DistributedLoader, validation: Sequence[DistributedLoader]
    ) -> None:
        self._context, self._loader = context, loader
        module, settings, hooks = context.module, context.settings, context.hooks
        layers = {layer: path or type(layer).__name__ for path, layer in module.named_modules()}
        self.names_accumulation = context.state.requested_accumulation is not None
        self.optimizes_by_hand = not getattr(module, "automatic_optimization", True)
        self.has_fixed_batches = not loader.can_rebatch
        self.batch_norm = next((type(layer).__name__ for layer in layers if isinstance(layer, BatchNorm)), None)
        self.batch_hook = hooks.users_own(BATCH_EVENTS)
        self.named_degree = " and ".join(sorted(context.rank.plan.given & {"tensor_parallel", "context_parallel"}))
        self.hook = hooks.users_own(event for event in EVENTS if event not in _EVENTS_WITHOUT_AN_ENGINE)
        unsplittable = [path for layer, path in layers.items() if forward_hooks(layer)]
        unsplittable += [name for name, weight in module.named_parameters() if is_lazy(weight)]
        self.unsplittable_layer = next(iter([*unsplittable, *sparse_weights(module).values()]), None)
        limits = {
            name: getattr(settings, name) for name in (f"limit_{one}_batches" for one in ("val", "test", "predict"))
        }
        counting = (name for name, limit in limits.items() if limit and not (isinstance(limit, float) and limit == 1))
        self.evaluation_limit = next(counting, None)
        self.has_fixed_validation = not all(one.can_rebatch for one in validation)
        self.data_draws = any(one.data_has_generator() for one in (loader, *validation))

    @property
    def has_own_batching(self) -> bool:
        return self._loader.has_own_batching() or self._context.hooks.has_transfer_hooks

    @property
    def has_other_shapes(self) -> bool:
        return not self._loader.has_samples_like(self._context.module.example_batch)

    @cached_property
    def _step(self) -> StepTraits:
        module, plan = self._context.module, self._context.rank.plan
        precision = plan.precision if "precision" in plan.given else None
        return traits_of(module, module.example_batch, precision, list(metric_objects_in(module).values()))

    step_fails = property(lambda self: self._step.fails)
    step_reads_index = property(lambda self: self._step.reads_index)
    step_keeps_state = property(lambda self: self._step.keeps_state)
    step_mixes_samples = property(lambda self: self._step.mixes_samples)
    step_reads_trainer = property(lambda self: self._step.trainer_attribute)
    step_reads_values = property(lambda self: self._step.reads_values)
    step_uses_batch_size = property(lambda self: self._step.uses_batch_size)
    step_draws = property(lambda self: self._step.draws)
    step_differentiates = property(lambda self: self._step.differentiates)
    loss_is_no_mean = property(lambda self: self._step.loss not in (Pooling.MEAN, Pooling.RATIO))
    loss_needs_weight = property(lambda self: not self._step.loss_averages)
    uneven_log = property(lambda self: self._step.uneven_log)
