"""Finds what a traced step does to its layers that activation checkpointing would do a second time."""

import random
from collections.abc import Container, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .._compat.torch import plain_attributes
from ..strategies.fully_sharded.recompute import is_copied

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def container_lengths(layers: Iterable[nn.Module]) -> dict[tuple[nn.Module, str], int]:
    attributes = ((layer, *item) for layer in layers for item in plain_attributes(layer).items())
    return {(layer, name): len(value) for layer, name, value in attributes if isinstance(value, list | dict | set)}


class BlockState:
    """The state of `blocks` that a recomputation does not put back, as it is before a step."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self._layers = [layer for block in blocks for layer in block.modules()]
        self._lengths = container_lengths(self._layers)
        self._values = {
            (layer, name): value
            for layer in self._layers
            for name, value in (
                *plain_attributes(layer).items(),
                *layer.named_parameters(recurse=False),
                *(item for item in layer.named_buffers(recurse=False) if not is_copied(item[1])),
            )
        }

    def changed(self, written: Container[torch.UntypedStorage]) -> str | None:
        """Names a part that the step has changed, or may have."""
        found = [key for key, length in container_lengths(self._layers).items() if self._lengths.get(key, 0) < length]
        for key, value in self._values.items():
            is_dense = isinstance(value, Tensor) and value.layout == torch.strided
            if isinstance(value, _GENERATORS) or (is_dense and value.untyped_storage() in written):
                found.append(key)
        return next((f"{type(layer).__name__}.{name}" for layer, name in found), None)
