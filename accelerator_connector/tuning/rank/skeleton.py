"""Copies a model without its values, since a strategy changes the real one before the first batch is known."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from copy import copy
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..._compat.torch import uncompiled


class Skeleton(NamedTuple):
    """A model and its optimizers with their tensors on the meta device. Their other attributes are shared."""

    module: nn.Module
    optimizers: list[Optimizer]
    original: nn.Module


def skeleton_of(module: nn.Module, optimizers: Sequence[Optimizer]) -> Skeleton:
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        new: Any = value
        if isinstance(value, nn.Module | Optimizer) and not isinstance(value, torch.jit.ScriptModule):
            new = copies[id(value)] = object.__new__(type(value))
            vars(new).update({name: copied(each) for name, each in vars(value).items()})
        elif isinstance(value, Tensor) and not is_lazy(value):
            new = torch.empty(value.shape, dtype=value.dtype, device="meta")
            new = nn.Parameter(new, value.requires_grad) if isinstance(value, nn.Parameter) else new
        elif type(value) in (dict, OrderedDict, defaultdict):
            new = copies[id(value)] = copy(value)
            new.update({key: copied(each) for key, each in value.items()})
        elif type(value) in (list, set):
            new = copies[id(value)] = type(value)()
            (new.extend if isinstance(new, list) else new.update)(map(copied, value))
        elif isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            new = MethodType(value.__func__, copied(value.__self__))
        return copies.setdefault(id(value), new)

    return Skeleton(copied(uncompiled(module)), [copied(one) for one in optimizers], module)
