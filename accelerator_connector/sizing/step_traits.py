"""Looks for evidence that a step computes the same in batches of another size, or split over a group of ranks.

The step runs forward on fake tensors, with two numbers of samples.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import lightning
from .._compat.torch import buffer_slots, plain_attributes, tree_leaves
from .._utils.signatures import takes_positional
from .._utils.trees import map_tensors, tensors_in
from ..errors import ConfigurationError
from .pooling import OperatorWatch, Pooling
from .side_effects import container_lengths
from .tracing import trace

_SAMPLES = (211, 223)  # primes
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and")
_OTHER_USES = ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "int", "float", "neg")
#: The Trainer's attributes that mean the same to a step under any layout.
_STEADY = {
    *("current_epoch", "global_step", "max_epochs", "max_steps", "estimated_stepping_batches", "num_training_batches"),
    *("accumulate_grad_batches", "optimizers", "lr_scheduler_configs", "datamodule", "precision", "state"),
    *("training", "validating", "testing", "predicting", "evaluating", "sanity_checking"),
}


@dataclass
class StepTraits:
    """What a step did. All but `fails` are known only as far as it came."""

    #: It cannot run on fake tensors with another number of samples.
    fails: bool = False
    reads_index: bool = False
    #: An attribute of the Trainer that it read, and that may depend on the layout.
    trainer_attribute: str | None = None
    #: It took a value of the batch into Python, where what becomes of it cannot be followed.
    reads_values: bool = False
    #: One sample's values may depend on the batch's other samples, or on its place among them.
    mixes_samples: bool = False
    #: Its operators or their numbers differ with the number of samples.
    uses_batch_size: bool = False
    #: It writes to the module's tensors or attributes.
    keeps_state: bool = False
    draws: bool = False
    differentiates: bool = False
    loss: Pooling = Pooling.OTHER
    #: The step's `weight`, or the lack of one, is the kind of count that the loss is a mean over.
    loss_averages: bool = False
    #: A value that it logs, or a metric that it updates, whose result may depend on the batches.
    uneven_log: str | None = None


def _samples_in(batch: object) -> int | None:
    """The first dimension that most of a batch's tensors have."""
    lengths = Counter(len(tensor) for tensor in tensors_in(batch) if tensor.dim() and not tensor.is_nested)
    return max(lengths, key=lengths.__getitem__, default=None)


def traits_of(module: nn.Module, batch: object, precision: str | None, metrics: Sequence[nn.Module]) -> StepTraits:
    """`metrics` are the module's torchmetrics objects, which are meant to count what the step gives them."""
    own_samples, traits = _samples_in(batch), StepTraits()

    def resized(samples: int, tensor: Tensor) -> Tensor:
        has_samples = tensor.dim() and not tensor.is_nested and len(tensor) == own_samples
        return torch.empty(samples, *tensor.shape[1:], dtype=tensor.dtype, device="meta") if has_samples else tensor

    watches = [OperatorWatch(samples) for samples in _SAMPLES]
    try:
        for watch in watches:
            step = _WatchedStep(module, metrics, traits, watch)
            trace(step, map_tensors(batch, partial(resized, watch.samples)), precision, "cpu", {}, [], None)
    except ConfigurationError:
        traits.fails = True
    else:
        traits.uses_batch_size = watches[0].record != watches[1].record
    return traits


class _WatchedStep(nn.Module):
    """Runs a module's step for `trace`, and returns no loss, so that there is no backward pass."""

    def __init__(
        self, module: nn.Module, metrics: Sequence[nn.Module], traits: StepTraits, watch: OperatorWatch
    ) -> None:
        super().__init__()
        self.module, self._traits, self._watch = module, traits, watch
        self._metrics = tuple(metrics)
        self._layers = tuple(layer for layer in module.modules() if not self._is_metric(layer))

    def training_step(self, batch: Any) -> None:
        step: Any = self.module.training_step
        traits, before, lengths = self._traits, self._state(), container_lengths(self._layers)
        held = [value for value in (*before.values(), *self.module.parameters()) if isinstance(value, Tensor)]
        watch = self._watch
        watch.held = {tensor.untyped_storage() for tensor in held if tensor.layout == torch.strided}
        self._intercept_calls()
        with watch:
            output = step(batch, _watched_index(traits)) if takes_positional(step, 2) else step(batch)
        loss, weight = (output.get("loss"), output.get("weight")) if isinstance(output, Mapping) else (output, None)
        traits.loss = watch.pooled.get(loss, Pooling.OTHER) if isinstance(loss, Tensor) else Pooling.OTHER
        traits.loss_averages = self._averages(loss, weight)
        traits.keeps_state |= any(value is not before.get(key) for key, value in self._state().items())
        traits.keeps_state |= watch.writes or lengths != container_lengths(self._layers)
        traits.draws, traits.differentiates = watch.draws, watch.differentiates
        traits.mixes_samples, traits.reads_values = watch.mixes, watch.reads_values

    def _state(self) -> dict[tuple[nn.Module, str], Any]:
        return {
            (layer, name): value
            for layer in self._layers
            for name, value in {**plain_attributes(layer), **buffer_slots(layer)}.items()
            if isinstance(value, Tensor | int | float)
        }

    def _is_metric(self, value: object) -> bool:
        return any(value is metric for metric in self._metrics)  # Their `==` builds another metric.

    def _averages(self, value: Any, weight: Any) -> bool:
        """Whether the mean of batches' `value`, each counting for its `weight`, is that of one batch of them all."""
        kind = self._watch.pooled.get(value)
        if isinstance(weight, Tensor):
            return kind is Pooling.RATIO and self._watch.pooled.get(weight) is Pooling.SUM
        if weight is not None:
            self._watch.record.append(weight / self._watch.samples)
        return kind is Pooling.MEAN

    def _intercept_calls(self) -> None:
        for layer in self._layers:
            if layer is self.module or lightning.takes_trainer(layer):
                vars(layer).update(log=self._log, log_dict=self._log_dict)
            if (trainer := lightning.trainer_of(layer)) is not None:
                lightning.set_trainer(layer, _WatchedTrainer(trainer, self._traits))
        for metric in self._metrics:
            vars(metric).update(dict.fromkeys(("update", "forward", "compute"), partial(self._call_metric, metric)))

    def _log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        options.update(zip(("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx"), args, strict=False))
        if self._is_metric(value):  # Its value for one batch need not be a mean.
            is_even = options.get("on_step") is False
        elif options.get("reduce_fx", "mean") not in ("mean", torch.mean):
            is_even = False
        elif self._watch.is_from_batch(value):
            is_even = self._averages(value, options.get("batch_size"))
        else:
            is_even = True
            self._watch.record.append(None if isinstance(value, Tensor) else repr(float(value)))
        if not is_even:
            self._traits.uneven_log = self._traits.uneven_log or repr(name)

    def _log_dict(self, dictionary: Mapping[str, Any], *args: Any, **options: Any) -> None:
        for name, value in dictionary.items():
            self._log(name, value, *args, **options)

    def _call_metric(self, metric: nn.Module, *args: Any, **options: Any) -> Tensor:
        """A metric counts the same in any batches if it is given values for each sample."""
        numbers = [one for one in tree_leaves((args, options)) if isinstance(one, Tensor) or type(one) in (int, float)]
        if not all(isinstance(one, Tensor) and self._watch.has_samples(one) for one in numbers):
            self._traits.uneven_log = self._traits.uneven_log or type(metric).__name__
        self._watch.pooled[result := torch.zeros(())] = Pooling.OTHER
        return result


class _WatchedTrainer:
    """Stands for the Trainer, and notes what is read of it."""

    def __init__(self, trainer: object, traits: StepTraits) -> None:
        self._trainer, self._traits = trainer, traits

    def __getattr__(self, name: str) -> Any:
        if name not in _STEADY:
            self._traits.trainer_attribute = name
        return getattr(self._trainer, name)


def _watched_index(traits: StepTraits) -> int:
    """A `batch_idx` of 0 that notes when it is computed with. Many steps only pass it on."""

    def noting(name: str) -> Callable[..., Any]:
        def method(*arguments: Any) -> Any:
            traits.reads_index = True
            return getattr(int, name)(*arguments)

        return method

    names = [f"__{name}__" for name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_USES)]
    return type("BatchIndex", (int,), {name: noting(name) for name in names})(0)  # type: ignore[no-any-return]
