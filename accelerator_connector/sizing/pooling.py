"""Follows a step's operators, to tell how each tensor depends on the samples of the batch.

The batch has a prime number of samples that no other dimension is likely to be a multiple of. So a tensor's shape
shows whether it has values for each sample, or has pooled them.
"""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import TorchDispatchMode, is_in_place, named_arguments, tree_leaves, without_dispatch_modes

_VIEWS = {"_to_copy", "clone", "detach", "alias", "view", "squeeze", "unsqueeze", "expand", "slice"}
_LINEAR = {"neg", "sum", "mean", "stack", "cat", *_VIEWS}
_MIX_ALONG_A_DIMENSION = {"roll", "flip", "cumsum", "sort", "_softmax", "_log_softmax"}
#: Operators' arguments that only repeat a shape. So do all lists of numbers.
_SIZES = {("native_group_norm", "N"), ("arange", "end")}
_MEAN, _SUM = 1, 2  # the values of a loss operator's `reduction`
_DEFAULT_IGNORE_INDEX = -100
_EPSILON = 1e-5


class Pooling(Enum):
    """How a tensor sums up a batch's samples."""

    #: Every sample counts alike.
    MEAN = auto()
    #: A sum over a count that the data decides, such as that of the tokens that have a label.
    RATIO = auto()
    SUM = auto()
    OTHER = auto()


class OperatorWatch(TorchDispatchMode):
    """Notes what the operators do with a batch of `samples`."""

    def __init__(self, samples: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.samples = samples
        #: The storages for which `writes` is noted.
        self.held: set[torch.UntypedStorage] = set()
        self.pooled: dict[Tensor, Pooling] = {}
        #: Each operator's name and numbers. They are the same for any number of samples, unless the step uses that.
        self.record: list[object] = []
        #: The tensors that number the samples. They may serve as indices.
        self._positions: set[Tensor] = set()
        self.draws = self.differentiates = self.writes = self.mixes = self.reads_values = False

    def has_samples(self, tensor: Tensor) -> bool:
        return bool(tensor.numel()) and tensor.numel() % self.samples == 0

    def is_from_batch(self, value: object) -> bool:
        return isinstance(value, Tensor) and (value in self.pooled or self.has_samples(value))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, arguments = func.overloadpacket.__name__, named_arguments(func, args, kwargs or {})
        inputs, outputs = _tensors(arguments), _tensors(result)
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags and arguments.get("dropout_p") != 0
        self.differentiates |= "_backward" in name
        self.reads_values |= isinstance(result, int | float | complex) and any(map(self.is_from_batch, inputs))
        if is_in_place(func):
            self.writes |= any(tensor.untyped_storage() in self.held for tensor in _tensors(args[:1]))
        if not outputs:
            return result
        self.record.append((name, self._numbers(name, arguments)))
        if name.startswith("new_") or name.endswith("_like"):  # These read no values.
            return result
        pooled = [self.pooled[tensor] for tensor in inputs if tensor in self.pooled]
        if any(map(self.has_samples, outputs)):
            has_pairs = any(tensor.numel() and tensor.numel() % self.samples**2 == 0 for tensor in outputs)
            self.mixes |= bool(pooled) or has_pairs or self._mixes(name, arguments)
            is_numbered = not self._positions.isdisjoint(inputs)
            if name == "arange" or (is_numbered and name in _VIEWS):
                self._positions.update(outputs)
            else:
                self.mixes |= is_numbered and not name.startswith("index")
        elif any(map(self.has_samples, inputs)):
            self.pooled.update(dict.fromkeys(outputs, Pooling.OTHER if pooled else self._pooling(name, arguments)))
        elif pooled:
            self.pooled.update(dict.fromkeys(outputs, self._combined(name.rstrip("_"), args, pooled)))
        return result

    def _numbers(self, name: str, arguments: Mapping[str, Any]) -> str:
        """As text, in which a NaN equals itself."""
        if name == "lift_fresh":  # `torch.tensor` has made it of Python's numbers.
            with without_dispatch_modes():
                return repr(arguments["self"].tolist())
        if self._averages(name.rstrip("_"), list(arguments.values())):
            return repr(arguments["other"] // self.samples)
        numbers = (value for key, value in arguments.items() if (name, key) not in _SIZES)
        return repr([value for value in numbers if isinstance(value, int | float | complex)])

    def _averages(self, name: str, args: Sequence[Any]) -> bool:
        """Whether it is the division that makes a sum a mean."""
        by_samples = name == "div" and isinstance(args[1], int | float) and args[1] % self.samples == 0
        return by_samples and self.pooled.get(args[0]) is Pooling.SUM

    def _combined(self, name: str, args: Sequence[Any], kinds: list[Pooling]) -> Pooling:
        """The result of an operator on tensors that are pooled already."""
        first = kinds[0]
        if self._averages(name, args):
            return Pooling.MEAN
        if name == "div" and kinds == [Pooling.SUM, Pooling.SUM]:
            return Pooling.RATIO if args[1].numel() == 1 and not args[1].requires_grad else Pooling.OTHER
        if len(kinds) > 1 and (first is Pooling.RATIO or len(set(kinds)) > 1):  # Two ratios may have two counts.
            return Pooling.OTHER
        if name in ("add", "sub", "rsub"):
            # Anything else that is added to a sum counts once for each batch.
            is_negligible = isinstance(args[1], int | float) and abs(args[1]) <= _EPSILON
            return first if first is not Pooling.SUM or len(kinds) > 1 or is_negligible else Pooling.OTHER
        scales = len(kinds) == 1 and (name == "mul" or (name == "div" and args[0] in self.pooled))
        is_floor = name == "clamp_min" or (name == "clamp" and not any(limit is not None for limit in args[2:]))
        keeps_a_count_above_zero = is_floor and kinds == [Pooling.SUM] and not args[0].requires_grad
        return first if name in _LINEAR or scales or keeps_a_count_above_zero else Pooling.OTHER

    def _mixes(self, name: str, arguments: Mapping[str, Any]) -> bool:
        """For an operator whose result has values for each sample."""
        if name in _MIX_ALONG_A_DIMENSION:
            tensor, dimensions = arguments["self"], tree_leaves(arguments.get("dims", arguments.get("dim")))
            return any(tensor.size(dimension) % self.samples == 0 for dimension in dimensions or [0])
        return name == "randperm" or ("batch_norm" in name and bool(arguments.get("training")))

    def _pooling(self, name: str, arguments: Mapping[str, Any]) -> Pooling:
        """For an operator that takes values for each sample, and whose result has none."""
        if name == "sum" or arguments.get("reduction") == _SUM:
            return Pooling.SUM
        if name.startswith("nll_loss"):
            # It leaves out the labels that are to be ignored, which a class for each sample seldom is.
            is_plain = arguments["weight"] is None and arguments["ignore_index"] == _DEFAULT_IGNORE_INDEX
            return Pooling.MEAN if is_plain and arguments["target"].numel() == self.samples else Pooling.RATIO
        return Pooling.MEAN if name == "mean" or arguments.get("reduction") == _MEAN else Pooling.OTHER


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
