"""Sums over a model's weights: all of them, or those that one rank or one block has."""

import heapq
from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

from .dimension import shard_dimension
from .model import OUTSIDE, ModelDescription, Weight

_ITEMSIZES = {"32-true": 4, "64-true": 8, "16-mixed": 4, "bf16-mixed": 4, "16-true": 2, "bf16-true": 2}
# A transformer block's largest tensor is about a quarter of it.
_TENSORS_IN_A_BLOCK = 4


class Totals(NamedTuple):
    """Sums over a set of weights."""

    elements: float = 0
    nbytes: float = 0
    trained_elements: float = 0
    trained_bytes: float = 0
    #: Bytes of optimizer state.
    state_bytes: float = 0
    #: Temporary bytes during the optimizer's step.
    step_scratch: float = 0
    #: The same, if all of the weights were one tensor.
    flat_step_scratch: float = 0
    largest_gradient_bytes: float = 0


class WeightTotals:
    """The `Totals` of a model in one precision and on one kind of device. None keeps the weights' own types."""

    def __init__(self, model: ModelDescription, precision: str | None, accelerator: str, tensor: int = 1) -> None:
        """With `tensor`, the whole model is what one rank of a tensor group has."""
        self._weights, self._equal_blocks = (
            model.tensor_part(tensor) if tensor > 1 else model.weights,
            model.equal_blocks,
        )
        self._outside_share = model.outside_share
        self._itemsize = precision and _ITEMSIZES[precision]
        self._precision = precision
        self._foreach = accelerator == "cuda"
        self._by_dimension: dict[int, Totals] = {}
        self.whole = self._sum(self._weights)
        #: "Largest" holds for each field by itself, so the fields may be those of different blocks.
        self.outside_blocks, self.largest_block, self.second_largest_block = self._blocks()

    def evenly(self, ranks: int) -> Totals:
        """One rank's totals, where a flat buffer is cut into equal shards."""
        return Totals._make([amount / ranks for amount in self.whole])

    def _share(self, share: float) -> Totals:
        return Totals._make([amount * share for amount in self.whole])

    def by_dimension(self, ranks: int) -> Totals:
        """One rank's totals, where each tensor is cut along one dimension, as FSDP does."""
        if ranks not in self._by_dimension:
            self._by_dimension[ranks] = self.evenly(ranks) if self._equal_blocks else self._sum(self._weights, ranks)
        return self._by_dimension[ranks]

    def by_owner(self, ranks: int) -> Totals:
        """The fullest rank's totals, where each whole tensor in turn goes to the rank that has least."""
        if self._equal_blocks:
            return self.evenly(ranks)
        owned: list[list[Weight]] = [[] for _ in range(min(ranks, len(self._weights)) or 1)]
        loads = [(0, rank) for rank in range(len(owned))]
        for weight in sorted(self._weights, key=lambda weight: weight.order):
            load, rank = loads[0]
            owned[rank].append(weight)
            heapq.heapreplace(loads, (load + (weight.elements if weight.trained else 1), rank))
        return max(map(self._sum, owned), key=lambda totals: totals.trained_bytes + totals.state_bytes)

    def elements_to_cast(self) -> float:
        """Those of which autocast makes a half-precision copy."""
        return sum(weight.elements for weight in self._weights if not self._stays(weight))

    def _stays(self, weight: Weight) -> bool:
        """Whether the precision leaves its type as it is."""
        return not weight.floating or (weight.stays_under is not None and weight.stays_under == self._precision)

    def elements_in_small_tensors(self, most: float) -> float:
        return sum(weight.elements for weight in self._weights if weight.shape and weight.elements <= most)

    def _blocks(self) -> tuple[Totals, Totals, Totals]:
        if self._equal_blocks:
            block = self._share((1 - self._outside_share) / self._equal_blocks)
            return self._share(self._outside_share), block, block
        blocks: dict[int, list[Weight]] = {}
        for weight in self._weights:
            blocks.setdefault(weight.block, []).append(weight)
        outside = self._sum(blocks.pop(OUTSIDE, []))
        sums = [Totals(), Totals(), *map(self._sum, blocks.values())]
        largest, second = zip(*(heapq.nlargest(2, values) for values in zip(*sums, strict=True)), strict=True)
        return outside, Totals(*largest), Totals(*second)

    def _sum(self, weights: Iterable[Weight], ranks: int = 1) -> Totals:
        """With `ranks`, it counts only one rank's shard of each weight."""
        elements = nbytes = trained = trained_bytes = state = foreach_scratch = loop_scratch = flat = largest = 0.0
        for weight in weights:
            dimension = 0 if weight.is_split or ranks == 1 else shard_dimension(weight.shape, ranks)
            length = weight.shape[dimension] if weight.shape else 0
            count = weight.elements * (ceil(length / ranks) / length if length else 1 / ranks)
            size = count * (weight.itemsize if self._stays(weight) else self._itemsize or weight.itemsize)
            elements += count
            nbytes += size
            if weight.trained:
                cost = weight.cost
                tensor_size = size / (self._equal_blocks * _TENSORS_IN_A_BLOCK or 1)
                trained += count
                trained_bytes += size
                state += size * cost.state
                largest = max(largest, tensor_size)
                if self._foreach if cost.foreach is None else cost.foreach:
                    foreach_scratch += size * cost.foreach_scratch
                    flat += size * cost.foreach_scratch
                else:
                    loop_scratch = max(loop_scratch, tensor_size * cost.loop_scratch)
                    flat += size * cost.loop_scratch
        scratch = max(foreach_scratch, loop_scratch)
        return Totals(elements, nbytes, trained, trained_bytes, state, scratch, flat, largest)
