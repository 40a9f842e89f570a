"""Some back ends need every rank to make every forward call. A rank without a batch then runs a filler."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..strategies.engine import Engine
from . import randomness
from .metric_objects import is_metric_object

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_CONTAINERS = (list, dict, set, deque)


@contextmanager
def leaving_no_trace(engine: Engine) -> Iterator[None]:
    """Undoes what a step does to buffers, torchmetrics objects, the model's own attributes and random state."""
    module = engine.module
    owners = [module, *(layer for layer in module.modules() if layer is not module and is_metric_object(layer))]
    attributes = [(owner, name, value) for owner in owners for name, value in _own_attributes(owner).items()]
    contents = [(value, copy.copy(value)) for _, _, value in attributes if isinstance(value, _CONTAINERS)]
    tensors = [value for _, _, value in attributes if isinstance(value, Tensor) and not value.requires_grad]
    # Synchronised layers take in the other ranks' real batches, and must keep that.
    buffers = () if engine.batchnorm and module.training else module.buffers()
    values = [(tensor, tensor.clone()) for tensor in chain(tensors, buffers)]
    random_state = randomness.capture(engine.site.device)
    if engine.batchnorm:
        engine.batchnorm.counts = False
    try:
        yield
    finally:
        if engine.batchnorm:
            engine.batchnorm.counts = True
        randomness.restore(random_state, engine.site.device)
        with torch.no_grad():
            for tensor, before in values:
                if tensor.shape == before.shape:
                    tensor.copy_(before)
        for container, before_items in contents:
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(before_items)  # type: ignore[arg-type]
        for owner, name, value in attributes:
            vars(owner)[name] = value


def _own_attributes(owner: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if name not in _MODULE_INTERNALS}
