"""Gathers the facts, resolves them, and builds the strategy."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import torch.distributed as dist

from .environments import ClusterEnvironment, Topology
from .environments.rank_zero import announce
from .selection.plan import Plan
from .selection.resolver import Resolution, resolve_with_objects
from .strategies import Strategy
from .strategies.torch_group import group_is_ours


class AcceleratorConnector:
    """Turns flags into a `plan`, a `strategy` and a `cluster_environment`. It starts nothing."""

    def __init__(self, **flags: Any) -> None:
        self._flags = flags
        self._adopt(self._resolve())

    def select_training_type_plugin(self) -> Strategy:
        return self.strategy

    def _resolve(self) -> Resolution:
        resolution = resolve_with_objects(self._flags)
        unlaunched = resolution.plan.environment == "local" and resolution.plan.launcher != "external"
        if unlaunched and "environment" not in resolution.plan.given and _user_has_a_group():
            return resolve_with_objects({**self._flags, "environment": _UsersProcessGroup()})
        return resolution

    def _adopt(self, resolution: Resolution) -> None:
        self.plan: Plan = resolution.plan
        self.cluster_environment: ClusterEnvironment = resolution.environment
        self.strategy: Strategy = resolution.strategy or _build(resolution)
        self.strategy.planned_environment = resolution.environment
        announce(self.plan.global_rank, resolution.environment)


def _build(resolution: Resolution) -> Strategy:
    strategy: Strategy = resolve_name(resolution.strategy_class)(**resolution.plan.options)
    strategy.start_method = resolution.start_method or strategy.start_method
    return strategy


def _user_has_a_group() -> bool:
    return dist.is_available() and dist.is_initialized() and not group_is_ours() and dist.get_world_size() > 1


class _UsersProcessGroup(ClusterEnvironment):
    """Ranks that the user started and joined without any launcher's variables, as with torch.multiprocessing."""

    name = "process_group"

    def detect(self, variables: Mapping[str, str] | None = None) -> bool:
        return _user_has_a_group()

    def topology(self, variables: Mapping[str, str]) -> Topology:
        rank, size = dist.get_rank(), dist.get_world_size()
        return Topology(
            global_rank=rank, local_rank=rank, node_rank=0, world_size=size, local_world_size=size, num_nodes=1
        )
