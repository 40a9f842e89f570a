"""Records when each tensor of a step is made and freed, and which groups of ranks would divide it."""

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from math import lcm
from typing import Any

import torch
from torch import Tensor

from .._compat.torch import GROUPED_MM_OPERATOR, ITEM_OPERATOR, TorchDispatchMode, is_in_place, tree_leaves
from ..selection.degrees import Degrees
from ..selection.memory.model import OUTSIDE, StepPhase

# The real kernels leave their one number in a storage of the input's size.
_REDUCE_IN_PLACE = (torch.ops.aten.mse_loss.default, torch.ops.aten.smooth_l1_loss.default)
_BATCH = frozenset({"batch"})
# Given two arguments that grow with the batch, these sum over it: they give a weight's gradient from this result on.
_WEIGHT_GRADIENTS = {
    torch.ops.aten.mm.default: 0,
    torch.ops.aten.embedding_dense_backward.default: 0,
    torch.ops.aten.convolution_backward.default: 1,
}


@dataclass(eq=False)
class Allocation:
    """One storage, at its size in a process that runs the whole model."""

    size: int
    #: The axes, "tensor" and "context", whose ranks would each have a part of it; and "batch" if it grows with that.
    axes: frozenset[str] = frozenset()
    #: For attention's output: the key/value heads, and the bytes of the keys and values.
    attention: tuple[int, int] | None = None
    #: For a rank's copy of its own tokens: the tensor that stands in its place without context parallel.
    whole: "Allocation | None" = None

    def on_a_rank(self, degrees: Degrees) -> float:
        tensor = degrees.tensor if "tensor" in self.axes else 1
        context = degrees.context if "context" in self.axes else 1
        size = self.size
        if self.attention and context > 1:
            # The output is kept by heads and by tokens, and too few key/value heads are repeated.
            heads = max(self.attention[0] // tensor, 1)
            size += size + (lcm(heads, context) // heads - 1) * self.attention[1]
        return size / (tensor * context)


@dataclass
class _Phase:
    """The forward pass, or the time until the next gradient."""

    #: Each allocation with 1 as it is made, and with -1 as it is freed.
    events: list[tuple[Allocation, int]] = field(default_factory=list)
    #: The block whose gradient it computes, and that gradient's elements.
    block: int | None = None
    gradient: Allocation = field(default_factory=partial(Allocation, 0))


class MemoryTracker(TorchDispatchMode):
    """A dispatch mode that follows each new storage until it is freed, or has become a parameter's gradient.

    An operation's result is divided along every axis that divides one of its arguments.
    """

    runs_backward = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._phases = [_Phase()]
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, Allocation] = weakref.WeakKeyDictionary()
        self._trained: list[Allocation] = []
        self._by_degrees: dict[Degrees, tuple[StepPhase, ...]] = {}
        #: The length of the sequence, if context parallel would cut one.
        self.tokens: int | None = None
        self.written = weakref.WeakSet[torch.UntypedStorage]()
        #: What a recomputed block changes, and its recomputation would change again.
        self.changed_twice: str | None = None

    def watch(self, fakes: Mapping[Tensor, Tensor], block_of: Mapping[Tensor, int]) -> None:
        """`fakes` are the module's own tensors, whose bytes are not counted."""
        self._known.update({fake.untyped_storage(): Allocation(0) for fake in fakes.values()})
        for real, fake in fakes.items():
            if fake.requires_grad:
                self._trained.append(elements := Allocation(fake.numel()))
                fake.register_post_accumulate_grad_hook(
                    partial(self._on_gradient, block_of.get(real, OUTSIDE), elements)
                )

    def add(self, tensor: Tensor, at_least: int = 0, axes: frozenset[str] = frozenset()) -> None:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in self._known:
            allocation = self._known[storage] = Allocation(max(storage.nbytes(), at_least), axes)
            self._record(allocation, 1)
            weakref.finalize(storage, self._record, allocation, -1).atexit = False

    def add_input(self, tensor: Tensor) -> None:
        self.add(tensor, axes=_BATCH)

    def divide(self, axis: str, tensor: Tensor) -> None:
        self._allocation(tensor).axes |= {axis}

    def cut_tokens(self, whole: Tensor) -> Tensor:
        part = whole.clone()
        self.divide("context", part)
        self._allocation(part).whole = self._allocation(whole)
        return part

    def is_divided(self, axis: str, tensor: Tensor) -> bool:
        return axis in self._allocation(tensor).axes

    def keep_whole(self, axis: str, tensor: Tensor) -> None:
        self._allocation(tensor).axes -= {axis}

    def end_phase(self) -> None:
        self._phases.append(_Phase())

    def phases(self, degrees: Degrees) -> tuple[StepPhase, ...]:
        """What a rank holds in each phase that has ended, the forward pass's first."""
        if degrees not in self._by_degrees:
            self._by_degrees[degrees] = self._replay(degrees)
        return self._by_degrees[degrees]

    def _replay(self, degrees: Degrees) -> tuple[StepPhase, ...]:
        trained = sum(each.on_a_rank(degrees) for each in self._trained) or 1
        found, current, follows_gradient, holders = [], OUTSIDE, False, Counter[Allocation]()
        # The bytes, and then the elements of the gradients so far: all, those in no block, and the current block's.
        live = by_sample = computed = in_no_block = in_block = 0.0
        for phase in self._phases[:-1]:
            # A gradient is freed as the next phase starts: the strategy decides how much of it stays.
            peak, sample_peak = (0.0, 0.0) if follows_gradient else (live, by_sample)
            for made, sign in phase.events:
                allocation = made.whole if made.whole and degrees.context == 1 else made
                holders[allocation] += sign
                change = sign * allocation.on_a_rank(degrees) if holders[allocation] == (sign > 0) else 0
                live += change
                by_sample += change * ("batch" in allocation.axes)
                if sign > 0:
                    peak, sample_peak = max(peak, live), max(sample_peak, by_sample)
            if phase.block != current:
                current, in_block = OUTSIDE if phase.block is None else phase.block, 0
            # The phase before the first gradient has its peak at the loss, which is in no block.
            in_a_block = current != OUTSIDE and computed > 0
            found.append(StepPhase(peak, computed / trained, in_no_block + in_block, in_a_block, sample_peak))
            elements, follows_gradient = phase.gradient.on_a_rank(degrees), phase.block is not None
            computed += elements
            in_no_block += elements * (current == OUTSIDE)
            in_block += elements * (current != OUTSIDE)
        return tuple(found)

    def _allocation(self, tensor: Tensor) -> Allocation:
        known = self._known.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        return known or Allocation(0)

    def _record(self, allocation: Allocation, sign: int) -> None:
        self._phases[-1].events.append((allocation, sign))

    def _on_gradient(self, block: int, elements: Allocation, parameter: Tensor) -> None:
        assert parameter.grad is not None
        elements.axes = self._allocation(parameter.grad).axes = self._allocation(parameter).axes
        self._phases[-1].block, self._phases[-1].gradient = block, elements
        self.end_phase()
        parameter.grad = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:  # Two in three calls only ask a fake tensor for its device.
            return func(*args)
        if func is ITEM_OPERATOR and getattr(args[0], "constant", None) is None:
            # `loss.item()` is mostly for a log, and `if loss.isnan()` for a rare case.
            return False if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
        if func is torch.ops.aten.split_with_sizes.default and set(args[1]) == {1}:
            # Counts of tokens for each expert, which `tolist()` gave as 1. They are taken to be equal.
            each, more = divmod(args[0].size(args[2] if args[2:] else 0), len(args[1]))
            args = (args[0], [each + (at < more) for at in range(len(args[1]))], *args[2:])
        result = (_grouped_product if func is GROUPED_MM_OPERATOR else func)(*args, **(kwargs or {}))
        if is_in_place(func):
            self.written.update(one.untyped_storage() for one in _tensors(args[:1]) if one.layout == torch.strided)
        of_arguments = [self._allocation(each).axes for each in _tensors((*args, *(kwargs or {}).values()))]
        axes, results = frozenset[str]().union(*of_arguments), tree_leaves(result)
        sums = len(self._phases) > 1 and sum(each >= _BATCH for each in of_arguments) > 1
        first_sum = _WEIGHT_GRADIENTS.get(func, len(results)) if sums else len(results)
        for at, leaf in enumerate(results):
            if isinstance(leaf, Tensor):
                at_least = args[0].nbytes if func in _REDUCE_IN_PLACE else 0
                self.add(leaf, at_least, axes if at < first_sum else axes - _BATCH)
        if axes - _BATCH and "scaled_dot_product" in (name := func.name()) and "backward" not in name:
            self._allocation(results[0]).attention = (args[1].size(1), args[1].nbytes + args[2].nbytes)
        return result


def _tensors(arguments: Any) -> list[Tensor]:
    """An operator's argument is at most a flat list, so this needs no `tree_leaves`, which is slow."""
    values = (one for each in arguments for one in (each if isinstance(each, list | tuple) else (each,)))
    return [value for value in values if isinstance(value, Tensor)]


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """The result of the product that runs experts. On fake tensors torch's takes bfloat16 alone, unlike its kernels."""
    groups = (len(left if offs is None else offs),) if left.dim() == right.dim() else ()
    return left.new_empty((*groups, left.size(-2), right.size(-1)))
