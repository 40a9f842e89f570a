"""Which submodules are gathered one at a time. What no block holds is gathered for a whole step."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ...errors import ConfigurationError, did_you_mean

_STACKS = (nn.Sequential, nn.ModuleList)
# Their parents read their weights without calling them, or choose among them by the data.
_NEVER_SPLIT = (nn.MultiheadAttention, nn.ModuleDict)
# A smaller share of the model is not worth collectives of its own.
_LEAST_SHARE = 1 / 2000
_FORMS = "Give module classes or their names, such as {Block}, or a function that takes a module and returns a bool."


def find_blocks(model: nn.Module, policy: Any = None) -> list[nn.Module]:
    """The blocks of a plain or meta model. It reads shapes alone, so every rank finds the same."""
    holders = Counter(parameter for layer in model.modules() for parameter in layer.parameters(recurse=False))

    def stands_alone(block: nn.Module) -> bool:
        # FSDP needs all holders of a tied weight in one group.
        inside = Counter(parameter for layer in block.modules() for parameter in layer.parameters(recurse=False))
        return block is not model and bool(inside) and all(holders[one] == count for one, count in inside.items())

    if policy is not None:
        return [block for block in select(model, "auto_wrap_policy", policy) if stands_alone(block)]
    total = _size(model)

    def fits(block: nn.Module) -> bool:
        return _has_forward(block) and _size(block) >= total * _LEAST_SHARE and stands_alone(block)

    return list(dict.fromkeys(_stacked(model, total, fits))) or list(dict.fromkeys(_repeated(model, fits)))


def select(model: nn.Module, option: str, policy: Any) -> list[nn.Module]:
    """The callable submodules that a user's policy names."""
    wanted = selector(option, policy)
    found = [layer for layer in model.modules() if _has_forward(layer) and wanted(layer)]
    if policy and not found:
        classes = sorted({type(layer).__name__ for layer in model.modules() if _has_forward(layer)})
        close = did_you_mean(policy, classes) if isinstance(policy, str) else ""
        raise ConfigurationError(
            f"{option}={policy!r} matches no module of {type(model).__name__}.{close}",
            f"Name one of its classes ({', '.join(classes)}), or leave the option out.",
        )
    return found


def selector(option: str, policy: Any) -> Callable[[nn.Module], bool]:
    if callable(policy) and not isinstance(policy, (type, nn.Module)):
        if "recurse" in inspect.signature(policy).parameters:  # a policy from torch.distributed.fsdp.wrap
            return lambda layer: bool(policy(module=layer, recurse=False, nonwrapped_numel=_size(layer)))
        return lambda layer: bool(policy(layer))
    items = list(policy) if isinstance(policy, (set, frozenset, list, tuple)) else [policy]
    names = {item.strip().lower() for item in items if isinstance(item, str)}
    classes = tuple(item for item in items if not isinstance(item, str))
    if not all(isinstance(item, type) and issubclass(item, nn.Module) for item in classes):
        raise ConfigurationError(f"{option}={policy!r} does not say which modules it means.", _FORMS)
    return lambda layer: isinstance(layer, classes) or type(layer).__name__.lower() in names


def _stacked(parent: nn.Module, total: int, fits: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """The members of Sequentials and ModuleLists. A repeated one is not opened, so its experts stay together."""
    kinds = Counter(type(child) for child in parent.children())
    for child in parent.children():
        is_block = isinstance(parent, _STACKS) and fits(child)
        is_one_of_many = is_block and kinds[type(child)] > 1 and 2 * _size(child) <= total
        inner = [] if is_one_of_many or isinstance(child, _NEVER_SPLIT) else list(_stacked(child, total, fits))
        yield from inner
        if is_block and _size(child) > sum(map(_size, set(inner))):
            yield child


def _repeated(parent: nn.Module, fits: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    """For a model without stacks: attributes of one class, such as fc1 and fc2."""
    kinds = Counter(type(child) for child in parent.children())
    for child in parent.children():
        # An embedding's weight is often used again, by hand, for the output.
        if kinds[type(child)] > 1 and not isinstance(child, nn.Embedding) and fits(child):
            yield child
        elif not isinstance(child, _NEVER_SPLIT):
            yield from _repeated(child, fits)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
