"""Finds out whether a step would compute the same in batches of another size, or split over a group of ranks.

The step runs forward on fake tensors, with a number of samples that no other dimension is likely to be a multiple of.
So a tensor's shape shows whether it has values for each sample, or has pooled them.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.torch import TorchDispatchMode, buffer_slots, is_in_place, named_arguments, plain_attributes, tree_leaves
from .._utils.signatures import takes_positional
from .._utils.trees import map_tensors, tensors_in
from ..errors import ConfigurationError
from .tracing import trace

_SAMPLES = 211  # a prime
_KEEP_THE_KIND = {"neg", "_to_copy", "clone", "detach", "alias", "view", "squeeze", "unsqueeze", "sum", "mean"}
_MIX_ALONG_A_DIMENSION = {"roll", "flip", "cumsum", "sort", "_softmax", "_log_softmax"}
_MEAN, _SUM = 1, 2  # the values of a loss operator's `reduction`
_DEFAULT_IGNORE_INDEX = -100
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and")
_OTHER_USES = ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "int", "float", "neg")


class Pooling(Enum):
    """How a tensor sums up a batch's samples."""

    #: Every sample counts alike.
    MEAN = auto()
    #: A sum over a count that the data decides, such as that of the tokens that have a label.
    RATIO = auto()
    SUM = auto()
    OTHER = auto()


@dataclass
class StepTraits:
    """What a step did. All but `fails` are known only as far as it came."""

    #: It cannot run on fake tensors with another number of samples.
    fails: bool = False
    reads_index: bool = False
    #: One sample's values depend on the batch's other samples.
    mixes_samples: bool = False
    #: It writes to the module's tensors or attributes.
    keeps_state: bool = False
    draws: bool = False
    differentiates: bool = False
    returns_weight: bool = False
    loss: Pooling = Pooling.OTHER


def _samples_in(batch: object) -> int | None:
    """The first dimension that most of a batch's tensors have."""
    lengths = Counter(len(tensor) for tensor in tensors_in(batch) if tensor.dim() and not tensor.is_nested)
    return max(lengths, key=lengths.__getitem__, default=None)


def traits_of(module: nn.Module, batch: object, precision: str | None, own_state: Sequence[nn.Module]) -> StepTraits:
    """`own_state` are the layers that are meant to count what the step gives them, such as metrics."""
    samples, traits = _samples_in(batch), StepTraits()

    def resized(tensor: Tensor) -> Tensor:
        has_samples = tensor.dim() and not tensor.is_nested and len(tensor) == samples
        return torch.empty(_SAMPLES, *tensor.shape[1:], dtype=tensor.dtype, device="meta") if has_samples else tensor

    try:
        trace(_WatchedStep(module, own_state, traits), map_tensors(batch, resized), precision, "cpu", {}, [], None)
    except ConfigurationError:
        traits.fails = True
    return traits


class _WatchedStep(nn.Module):
    """Runs a module's step for `trace`, and returns no loss, so that there is no backward pass."""

    def __init__(self, module: nn.Module, own_state: Sequence[nn.Module], traits: StepTraits) -> None:
        super().__init__()
        self.module, self._traits = module, traits
        self._layers = tuple(layer for layer in module.modules() if layer not in set(own_state))

    def training_step(self, batch: Any) -> None:
        step: Any = self.module.training_step
        traits, before = self._traits, self._state()
        held = [value for value in (*before.values(), *self.module.parameters()) if isinstance(value, Tensor)]
        with _OperatorWatch(traits, held) as watch:
            output = step(batch, _watched_index(traits)) if takes_positional(step, 2) else step(batch)
        loss, weight = (output.get("loss"), output.get("weight")) if isinstance(output, Mapping) else (output, None)
        traits.loss, traits.returns_weight = watch.pooled.get(loss, Pooling.OTHER), weight is not None
        traits.keeps_state |= any(value is not before.get(key) for key, value in self._state().items())

    def _state(self) -> dict[tuple[nn.Module, str], Any]:
        return {
            (layer, name): value
            for layer in self._layers
            for name, value in {**plain_attributes(layer), **buffer_slots(layer)}.items()
            if isinstance(value, Tensor | int | float)
        }


def _watched_index(traits: StepTraits) -> int:
    """A `batch_idx` of 0 that notes when it is computed with. Many steps only pass it on."""

    def noting(name: str) -> Callable[..., Any]:
        def method(*arguments: Any) -> Any:
            traits.reads_index = True
            return getattr(int, name)(*arguments)

        return method

    names = [f"__{name}__" for name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHER_USES)]
    return type("BatchIndex", (int,), {name: noting(name) for name in names})(0)  # type: ignore[no-any-return]


class _OperatorWatch(TorchDispatchMode):
    """Notes a step's traits, and how each tensor that has pooled the samples did so."""

    def __init__(self, traits: StepTraits, held: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._traits = traits
        self._held = {tensor.untyped_storage() for tensor in held if tensor.layout == torch.strided}
        self.pooled: dict[Tensor, Pooling] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, arguments, traits = func.overloadpacket.__name__, named_arguments(func, args, kwargs or {}), self._traits
        inputs, outputs = _tensors(arguments), _tensors(result)
        traits.draws |= torch.Tag.nondeterministic_seeded in func.tags and arguments.get("dropout_p") != 0
        traits.differentiates |= "_backward" in name
        if is_in_place(func):
            traits.keeps_state |= any(tensor.untyped_storage() in self._held for tensor in _tensors(args[:1]))
        if not outputs or name.startswith("new_") or name.endswith("_like"):  # These read no values.
            return result
        pooled = [self.pooled[tensor] for tensor in inputs if tensor in self.pooled]
        if any(map(_has_samples, outputs)):
            has_pairs = any(tensor.numel() and tensor.numel() % _SAMPLES**2 == 0 for tensor in outputs)
            traits.mixes_samples |= bool(pooled) or has_pairs or _mixes(name, arguments)
        elif any(map(_has_samples, inputs)):
            self.pooled.update(dict.fromkeys(outputs, Pooling.OTHER if pooled else _pooling(name, arguments)))
        elif pooled:
            self.pooled.update(dict.fromkeys(outputs, self._combined(name.rstrip("_"), args, pooled)))
        return result

    def _combined(self, name: str, args: Sequence[Any], kinds: list[Pooling]) -> Pooling:
        """The result of an operator on tensors that are pooled already."""
        first, distinct = kinds[0], set(kinds)
        if name in ("add", "sub", "rsub", "stack", "cat") and distinct == {Pooling.MEAN, Pooling.RATIO}:
            return Pooling.RATIO
        if name in ("add", "sub", "rsub", "stack", "cat", *_KEEP_THE_KIND) and len(distinct) == 1:
            return first
        if name == "div" and kinds == [Pooling.SUM, Pooling.SUM]:
            return Pooling.RATIO
        if name == "div" and len(kinds) == 1 and args[0] in self.pooled:
            by_samples = isinstance(args[1], int | float) and args[1] % _SAMPLES == 0
            return first if not by_samples else Pooling.MEAN if first is Pooling.SUM else Pooling.OTHER
        keeps_a_count_above_zero = name in ("clamp", "clamp_min") and first is Pooling.SUM
        return first if len(kinds) == 1 and (name == "mul" or keeps_a_count_above_zero) else Pooling.OTHER


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _has_samples(tensor: Tensor) -> bool:
    return bool(tensor.numel()) and tensor.numel() % _SAMPLES == 0


def _mixes(name: str, arguments: Mapping[str, Any]) -> bool:
    """For an operator whose result has values for each sample."""
    if name in _MIX_ALONG_A_DIMENSION:
        tensor, dimensions = arguments["self"], tree_leaves(arguments.get("dims", arguments.get("dim")))
        return any(tensor.size(dimension) % _SAMPLES == 0 for dimension in dimensions or [0])
    return name == "randperm" or ("batch_norm" in name and bool(arguments.get("training")))


def _pooling(name: str, arguments: Mapping[str, Any]) -> Pooling:
    """For an operator that takes values for each sample, and whose result has none."""
    if name == "sum" or arguments.get("reduction") == _SUM:
        return Pooling.SUM
    if name.startswith("nll_loss"):
        # It leaves out the labels that are to be ignored, which a class for each sample seldom is.
        is_plain = arguments["weight"] is None and arguments["ignore_index"] == _DEFAULT_IGNORE_INDEX
        return Pooling.MEAN if is_plain and arguments["target"].numel() == _SAMPLES else Pooling.RATIO
    return Pooling.MEAN if name == "mean" or arguments.get("reduction") == _MEAN else Pooling.OTHER
