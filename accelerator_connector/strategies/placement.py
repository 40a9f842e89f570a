"""Moves a batch of any shape to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def place(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """`batch` on `device`, with its floating-point tensors as `dtype`. The original is not changed."""
    # Only a copy to a GPU is safe to leave unfinished.
    non_blocking = device.type == "cuda"

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking)

    return map_tensors(batch, move, lambda other: other.to(device) if callable(getattr(other, "to", None)) else other)


def map_tensors(batch: Any, change: Callable[[Tensor], Any], otherwise: Callable[[Any], Any] = lambda x: x) -> Any:
    """A copy of `batch` in which each tensor went through `change`, and every other leaf through `otherwise`."""
    if isinstance(batch, Tensor):
        return change(batch)
    if isinstance(batch, PackedSequence):
        return otherwise(batch._replace(data=change(batch.data)))
    if isinstance(batch, (list, tuple)):
        items = [map_tensors(item, change, otherwise) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    if isinstance(batch, Mapping):
        changed = {key: map_tensors(value, change, otherwise) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return changed
        twin = copy.copy(batch)
        for key, value in changed.items():
            twin[key] = value
        return twin
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_tensors(getattr(batch, field.name), change, otherwise))
        return record
    return otherwise(batch)
