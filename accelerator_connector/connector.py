"""Gathers the facts, resolves them, and builds the strategy."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import torch.distributed as dist

from .environments import ClusterEnvironment, Topology
from .environments.rank_zero import announce
from .selection.catalog import STRATEGIES
from .selection.machine import Machine
from .selection.memory.choice import Verdict
from .selection.memory.workload import Workload
from .selection.plan import Plan
from .selection.resolver import Resolution, resolve_with_objects
from .strategies import Strategy
from .strategies.torch_group import group_is_ours


class AcceleratorConnector:
    """Turns flags into a `plan`, a `strategy` and a `cluster_environment`. It starts nothing."""

    def __init__(
        self,
        *,
        machine: Machine | None = None,
        model: object = None,
        optimizer: object = None,
        batch: object = None,
        **flags: Any,
    ) -> None:
        resolution = _resolve(flags, machine, Workload.given(model, optimizer, batch))
        self.plan: Plan = resolution.plan
        self.cluster_environment: ClusterEnvironment = resolution.environment
        self.strategy: Strategy = resolution.strategy or _build(resolution)
        self.strategy.planned_environment = resolution.environment
        announce(self.plan.global_rank, resolution.environment)

    def select_training_type_plugin(self) -> Strategy:
        return self.strategy

    def _follow(self, verdict: Verdict | None) -> None:
        """Takes over what the ranks decided once they saw the model."""
        self.plan, self.strategy = following(verdict, self.plan, self.strategy)


def following(verdict: Verdict | None, plan: Plan, strategy: Strategy) -> tuple[Plan, Strategy]:
    """The plan and its strategy once the memory table has seen the model. They change only under `auto`."""
    if verdict is None:
        return plan, strategy
    changed = verdict.applied_to(plan)
    if (changed.family, changed.options) == (plan.family, plan.options):
        return changed, strategy
    chosen: Strategy = resolve_name(STRATEGIES[changed.family].class_path)(**changed.options)
    chosen.planned_environment = strategy.planned_environment
    return changed, chosen


def _resolve(flags: Mapping[str, Any], machine: Machine | None, workload: Workload | None) -> Resolution:
    if _user_has_a_group():
        plan = resolve_with_objects(flags, None, machine).plan
        if plan.environment == "local" and plan.launcher != "external" and "environment" not in plan.given:
            flags = {**flags, "environment": _UsersProcessGroup()}
    return resolve_with_objects(flags, None, machine, workload)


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
