"""The memory that each of torch's optimizers needs."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ..._utils.text import normalize_name
from ...errors import ConfigurationError, did_you_mean
from ..flags.fixes import shown


class OptimizerCost(NamedTuple):
    """What an optimizer needs for a weight, in copies of that weight."""

    state: int = 0
    #: Temporary copies of all weights at once, in the `foreach` code that torch runs on a GPU.
    foreach_scratch: int = 0
    #: Temporary copies of one weight at a time, in the loop that torch runs elsewhere.
    loop_scratch: int = 0
    #: The user's choice between those two.
    foreach: bool | None = None


NO_COST = OptimizerCost()
ADAM = OptimizerCost(2, 1, 2)
_COSTS = {
    "adam": ADAM,
    "adamw": ADAM,
    "adadelta": OptimizerCost(2, 2, 2),
    "adafactor": OptimizerCost(0, 2, 2),
    "adagrad": OptimizerCost(1, 2, 1),
    "adamax": OptimizerCost(2, 1, 1),
    "asgd": OptimizerCost(1, 1, 0),
    "muon": OptimizerCost(1, 0, 2, foreach=False),
    "nadam": OptimizerCost(2, 1, 2),
    "radam": OptimizerCost(2, 1, 2),
    "rmsprop": OptimizerCost(1, 1, 1),
    "sgd": NO_COST,
    "sgd_momentum": OptimizerCost(1),
}
# Each of these settings, when it is on, keeps one more copy.
_MORE_STATE = {"adam": ("amsgrad",), "adamw": ("amsgrad",), "sgd": ("momentum",), "rmsprop": ("momentum", "centered")}
_DECAYS_IN_PLACE = ("adamw", "adafactor", "muon")
# The optimizer table's `needs` -> the names of the classes that have it.
_NEEDS = {
    "whole_tensors": re.compile("adafactor|muon|lbfgs|sparseadam|lamb$|lars$|shampoo|soap|novograd"),
    "all_gradients": re.compile("prodigy|dadapt|mechanic|^momo|^l?dow?g$|^(a|g)?sam$|^sps"),
    "all_parameters": re.compile("^lbfgs$"),
}


def kind_of(optimizer: object) -> str | None:
    """The known optimizer that a name, a class or an object stands for. None for a class that is not known."""
    if optimizer is None:
        return "adam"
    if isinstance(optimizer, str) and normalize_name(optimizer) in _COSTS:
        return normalize_name(optimizer)
    if isinstance(optimizer, str) or not hasattr(optimizer, "add_param_group"):
        hint = did_you_mean(normalize_name(optimizer[:100]), _COSTS) if isinstance(optimizer, str) else ""
        problem = f"optimizer={shown(optimizer)} is not an optimizer or the name of one.{hint}"
        raise ConfigurationError(problem, f"Give a torch optimizer, its class, or one of {', '.join(_COSTS)}.")
    ancestors = (optimizer if isinstance(optimizer, type) else type(optimizer)).__mro__
    return next((name for ancestor in ancestors if (name := ancestor.__name__.lower()) in _COSTS), None)


def needs_of(optimizer: object) -> tuple[str, ...]:
    """What a name, a class or an object needs beyond each weight's own elements, as the optimizer table calls it."""
    kind, own = kind_of(optimizer), optimizer if isinstance(optimizer, type) else type(optimizer)
    needs = {*_needs_by_name(kind, own)}
    settings = getattr(optimizer, "defaults", {})
    if settings.get("max_grad_norm"):
        needs.add("all_gradients")
    is_torchs = isinstance(optimizer, str) or own.__module__.startswith("torch.optim")
    if is_torchs and (kind == "adafactor" or (kind == "sgd" and settings.get("fused"))):
        needs.add("plain_tensors")
    return tuple(sorted(needs))


@lru_cache(maxsize=32)
def _needs_by_name(kind: str | None, own: type) -> list[str]:
    names = [kind or "", *(ancestor.__name__.lower() for ancestor in own.__mro__)]
    return [need for need, pattern in _NEEDS.items() if any(map(pattern.search, names))]


def cost_of(kind: str | None, group: Mapping[str, Any]) -> OptimizerCost:
    """`group` has the settings of one parameter group."""
    if kind is None:
        return ADAM
    cost = _COSTS[kind]
    state = cost.state + sum(bool(group.get(setting)) for setting in _MORE_STATE.get(kind, ()))
    if group.get("fused"):
        return OptimizerCost(state)
    # Weight decay that is added to the gradient needs a copy of it.
    decay = bool(group.get("weight_decay")) and kind not in _DECAYS_IN_PLACE and not group.get("decoupled_weight_decay")
    # Adam frees that copy before it makes its own.
    foreach_scratch = cost.foreach_scratch + (decay and kind != "adam")
    return OptimizerCost(state, foreach_scratch, cost.loop_scratch + decay, group.get("foreach", cost.foreach))


def notes_on(optimizer: object) -> tuple[str, ...]:
    if kind_of(optimizer) is not None:
        return ()
    name = (optimizer if isinstance(optimizer, type) else type(optimizer)).__name__
    return (f"The optimizer {name} is not known, and is counted like Adam.",)


def default_cost(optimizer: object) -> OptimizerCost:
    """The cost for a model that the optimizer was not built on."""
    return cost_of(kind_of(optimizer), getattr(optimizer, "param_groups", [{}])[0])
