"""Walks nested data, such as a batch or a checkpoint, with torch's pytree."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._compat.torch import tree_map

Change = Callable[[Any], Any]
_PLAIN = (dict, list, tuple)


def map_tree(tree: Any, change: Change, is_leaf: Callable[[Any], bool]) -> Any:
    """A copy of `tree` in which each leaf went through `change`. `is_leaf` may also claim a container.

    This opens any mapping, list, tuple or dataclass, and nothing else. pytree is given only the three plain types:
    it would rebuild others through their constructors, and open whatever some library has registered with it.
    """
    if is_leaf(tree):
        return change(tree)
    # Most batches are flat, and pytree takes longer to describe one than torch takes to move it.
    if type(tree) in (list, tuple) and all(map(is_leaf, tree)):
        return type(tree)([change(item) for item in tree])
    if type(tree) is dict and all(map(is_leaf, tree.values())):
        return {key: change(value) for key, value in tree.items()}
    # No recursive closure: its reference cycle would keep the tensors that `change` saw until a garbage collection.
    if type(tree) in _PLAIN:
        visit = partial(map_tree, change=change, is_leaf=is_leaf)
        return tree_map(visit, tree, is_leaf=lambda node: type(node) not in _PLAIN or is_leaf(node))
    if isinstance(tree, list | tuple):
        return with_items(tree, [map_tree(item, change, is_leaf) for item in tree])
    if (fields := fields_of(tree)) is None:
        return change(tree)
    return with_fields(tree, {key: map_tree(value, change, is_leaf) for key, value in fields.items()})


def map_leaves(tree: Any, kind: type | tuple[type, ...], change: Change) -> Any:
    """Applies `change` to each value of type `kind` in saved state. Only dicts, plain lists and tuples are opened."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, kind):
            return change(leaf)
        # `copy` turns a user's subclass into a plain dict, which a checkpoint can hold.
        return with_fields(leaf.copy(), map_leaves(dict(leaf), kind, change)) if isinstance(leaf, dict) else leaf

    return map_tree(tree, convert, lambda node: type(node) not in _PLAIN or isinstance(node, kind))


def map_tensors(tree: Any, change: Callable[[Tensor], Any], otherwise: Change = lambda leaf: leaf) -> Any:
    """A copy of `tree` in which each tensor went through `change`, and every other leaf through `otherwise`."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # Its indices follow its data, and its batch sizes stay on the CPU.
            data = change(leaf.data)
            device = data.device if isinstance(data, Tensor) else leaf.data.device
            indices = [one if one is None else one.to(device, non_blocking=device.type == "cuda") for one in leaf[2:]]
            return otherwise(with_items(leaf, [data, leaf.batch_sizes, *indices]))
        return change(leaf) if isinstance(leaf, Tensor) else otherwise(leaf)

    return map_tree(tree, convert, lambda node: isinstance(node, (Tensor, PackedSequence)))


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(tree, found.append)
    return found


def with_tensors(tree: Any, tensors: Iterable[Tensor]) -> Any:
    """A copy of `tree` that holds `tensors`, in order, in place of its own."""
    remaining = iter(tensors)
    return map_tensors(tree, lambda _: next(remaining))


def place(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """`batch` on `device`, with its floating-point tensors as `dtype`. The original is not changed."""
    # Only a copy to a GPU is safe without blocking.
    non_blocking = device.type == "cuda"

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking)

    return map_tensors(batch, move, lambda other: other.to(device) if callable(getattr(other, "to", None)) else other)


def with_items(original: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple of the type of `original` that holds `items`."""
    return original._make(items) if hasattr(original, "_make") else type(original)(items)


def fields_of(node: Any) -> dict[Any, Any] | None:
    """The items of a mapping or the fields of a dataclass. None for anything else."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def with_fields(original: Any, fields: dict[Any, Any]) -> Any:
    """A copy of a mapping or a dataclass that holds `fields`. A read-only mapping becomes a dict."""
    if isinstance(original, Mapping) and not isinstance(original, MutableMapping):
        return fields
    changed = copy.copy(original)
    for key, value in fields.items():
        if isinstance(original, Mapping):
            changed[key] = value
        else:
            object.__setattr__(changed, key, value)  # It may be frozen.
    return changed


def first_input(batch: object) -> Tensor | None:
    """The tensor whose length is taken for the batch's number of samples."""
    inputs = tensors_in(batch.get("input_ids", batch) if isinstance(batch, Mapping) else batch)
    return next((each for each in inputs if each.dim() and each.numel()), None)
