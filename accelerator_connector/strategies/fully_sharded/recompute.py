"""Activation checkpointing that leaves a module's class and keys as they are."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..._compat.torch import buffer_slots
from ..._compat.transformers_calls import without_empty_cache
from ..._utils.rng import python_and_numpy_states, set_python_and_numpy_states
from ..common.forward import ForwardOverride

_ABSENT = object()


class ActivationCheckpoint(ForwardOverride):
    """Makes a module recompute its activations in backward, until `remove`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, self._checkpointed)
        self._layers = list(module.modules())

    # torch.compile cannot trace a checkpoint with a context of one's own.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _checkpointed(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.previous(*args, **kwargs)
        forward = partial(self.previous, **{name: without_empty_cache(value) for name, value in kwargs.items()})
        start = _StartingState(self._layers)
        contexts = (nullcontext(), start)
        output = checkpoint(forward, *map(without_empty_cache, args), use_reentrant=False, context_fn=lambda: contexts)
        start.forget_unchanged()
        return output


def is_copied(buffer: Tensor | None) -> bool:
    """Whether a recomputation gets its own copy. Masks and quantized weights are large, and no forward updates them."""
    if buffer is None or buffer.requires_grad:
        return False
    return buffer.dim() < 2 or (buffer.is_floating_point() and buffer.itemsize > 1)


class _StartingState:
    """A context in which layers have the buffers and attributes, and the host the generators, that they had at first.

    So a recomputation computes what the forward did, and its updates are thrown away. torch sees to its own generators.
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        # Whether a buffer was written to cannot be told without reading it: `.data` and batch norm leave no mark.
        self._buffers = [(slots, _copies(slots)) for slots in map(buffer_slots, layers) if slots]
        self._attributes = [(vars(layer), dict(vars(layer))) for layer in layers]
        self._generators: tuple[Any, Any] | None = python_and_numpy_states()

    def forget_unchanged(self) -> None:
        """Called after the forward."""
        changes = [
            (now, {name: _detached(was) for name in now if (was := earlier.get(name, _ABSENT)) is not now[name]})
            for now, earlier in self._attributes
        ]
        self._attributes = [(now, earlier) for now, earlier in changes if earlier]
        if self._generators == python_and_numpy_states():
            self._generators = None

    def __enter__(self) -> None:
        starts = [*self._attributes, *((slots, _copies(earlier)) for slots, earlier in self._buffers)]
        self._present = [(values, {name: values.get(name, _ABSENT) for name in start}) for values, start in starts]
        self._present_generators = self._generators and python_and_numpy_states()
        _restore(starts, self._generators)

    def __exit__(self, *failure: object) -> None:
        _restore(self._present, self._present_generators)
        self._present = []


def _copies(buffers: dict[str, Any]) -> dict[str, Any]:
    return {name: buffer.clone() if is_copied(buffer) else buffer for name, buffer in buffers.items()}


def _detached(value: Any) -> Any:
    """An earlier step's graph must not be kept alive by this one's."""
    return value.detach().requires_grad_() if isinstance(value, Tensor) and value.grad_fn else value


def _restore(states: list[tuple[dict[str, Any], dict[str, Any]]], generators: tuple[Any, Any] | None) -> None:
    for values, wanted in states:
        values.update(wanted)
        for name in [name for name, value in wanted.items() if value is _ABSENT]:
            del values[name]
    if generators:
        set_python_and_numpy_states(*generators)
