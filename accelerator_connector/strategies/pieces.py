"""State as any strategy can give and take it: runs of a tensor's elements, in row-major order.

An FSDP shard, a ZeRO partition and a whole tensor are all such runs, so a checkpoint moves between them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """The run of one tensor that this rank holds. It may be empty."""

    shape: tuple[int, ...]
    start: int
    values: Tensor

    @classmethod
    def whole(cls, tensor: Tensor) -> "Piece":
        return cls(tuple(tensor.shape), 0, tensor.detach().reshape(-1))

    @property
    def stop(self) -> int:
        return self.start + self.values.numel()


@dataclass(frozen=True)
class Stored:
    """A saved tensor, of which a rank reads only the runs that it needs."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: (start, stop) -> those elements, as a flat CPU tensor that the caller may keep and change.
    read: Callable[[int, int], Tensor]

    def whole(self) -> Tensor:
        return self.read(0, prod(self.shape)).reshape(self.shape)


def as_bytes(contiguous: Tensor) -> Tensor:
    """The same memory, as a flat tensor of bytes."""
    # A lone element counts as contiguous whatever its stride, and `view` refuses all but 1.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def map_leaves(tree: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts, lists and tuples in which each leaf of type `kind` went through `change`."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        copy = tree.copy()
        for key, value in tree.items():
            copy[key] = map_leaves(value, kind, change)
        return copy
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, kind, change) for value in tree)
    return tree


def read_whole(tree: Any) -> Any:
    """`tree` with each stored tensor read."""
    return map_leaves(tree, Stored, Stored.whole)
