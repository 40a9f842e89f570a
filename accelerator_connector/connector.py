"""Resolves a plan for this process, and builds its strategy object."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

import torch.distributed as dist
from torch import nn

from .distributed.process_group import group_is_ours
from .environments import ClusterEnvironment, Topology
from .environments.detection.rank_zero import set_process_rank
from .planning import workload_of
from .selection.catalog import StrategySpec
from .selection.degrees import refuse_split
from .selection.machine import Machine
from .selection.memory.choice import Workload
from .selection.outcomes import MemoryDecision
from .selection.plan import Plan
from .selection.probe import script_kind
from .selection.resolver import Resolution, resolve_with_objects
from .sizing.modules import ModuleDescription
from .strategies import Strategy
from .strategies.common.checks import is_sharded

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Devices = int | str | Sequence[int] | None


class FlagKeywords(TypedDict, total=False):
    """The flags' types. None leaves a flag out, and `Any` stands for Lightning's objects. See docs/selection.md."""

    accelerator: str | Strategy | Any | None
    devices: _Devices
    num_nodes: int | str | None
    strategy: str | Strategy | Any | None
    tensor_parallel: int | str | None
    context_parallel: int | str | None
    precision: int | str | None
    plugins: Any
    environment: str | ClusterEnvironment | Any | None
    sync_batchnorm: bool | str | None
    timeout: float | str | timedelta | None
    gpus: _Devices
    num_processes: int | str | None
    tpu_cores: _Devices
    ipus: int | str | None
    distributed_backend: str | None
    amp_backend: str | None


class ConnectorKeywords(FlagKeywords, total=False):
    """All that the connector takes."""

    machine: Machine | None
    model: Any
    optimizer: Any
    batch: Any


def shows_keywords(keywords: type) -> Callable[[_Function], _Function]:
    """Lists `keywords` in the signature of a function that takes `**flags`, for tools that read it at run time.

    The function still gets only those that were given, in the caller's order, which a refusal follows.
    """

    def show(function: _Function) -> _Function:
        signature, types = inspect.signature(function), keywords.__annotations__
        *named, rest = signature.parameters.values()
        named += [rest.replace(name=n, kind=rest.KEYWORD_ONLY, default=None, annotation=types[n]) for n in types]
        vars(function)["__signature__"] = signature.replace(parameters=[*named, rest.replace(annotation=Any)])
        function.__annotations__.update({**types, rest.name: Any})
        return function

    return show


class AcceleratorConnector:
    """Turns flags into a `plan`, a `strategy` and a `cluster_environment`. It starts nothing."""

    @shows_keywords(FlagKeywords)
    def __init__(
        self,
        *,
        machine: Machine | None = None,
        model: object = None,
        optimizer: object = None,
        batch: object = None,
        **flags: "Unpack[FlagKeywords]",
    ) -> None:
        resolution = _resolve(flags, machine, workload_of(model, optimizer, batch))
        self._flags, self._machine = flags, machine
        self.plan: Plan = resolution.plan
        # A detected environment is shared by all plans, and its setters write to it.
        self._environment = resolution.environment if resolution.injected else copy(resolution.environment)
        #: The user's own object, if one was given.
        self.cluster_environment: ClusterEnvironment = getattr(self._environment, "original", self._environment)
        self.strategy: Strategy = _strategy_object(resolution.strategy, self.cluster_environment)
        self.strategy.planned = self.plan
        self._environment.validate_settings(len(self.plan.devices), self.plan.num_nodes or 1)
        self.tell_environment(self.plan)
        set_process_rank(self.plan.global_rank, self._environment)

    def tell_environment(self, plan: Plan) -> None:
        """Gives the environment this process's rank and the job's size, as Lightning's connector does."""
        self._environment.set_world_size(plan.world_size)
        self._environment.set_global_rank(plan.global_rank)

    def teardown(self) -> None:
        self._environment.teardown()

    def select_training_type_plugin(self) -> Strategy:
        return self.strategy

    def prepare_launch(self) -> None:
        """Resolves again if the script can no longer be run again, as when `unittest.main()` or a worker took over."""
        if self.plan.launcher == "subprocess" and script_kind() != "repeatable":
            self.plan = _resolve(self._flags, self._machine, None).plan.for_memory(self.plan.memory)

    def check_degrees(self, module: nn.Module, is_complete: bool) -> None:
        """Refuses degrees that cannot split this module. One that is not complete gets more layers in the ranks."""
        if self.plan.degrees.ranks > 1:
            plan, batch = self.plan, getattr(module, "example_batch", None)
            # Layers that are still to come may be the ones that FSDP's options name.
            options = {name: value for name, value in plan.options.items() if name.endswith("_plan")}
            model = ModuleDescription(
                module, None, batch if plan.context_parallel > 1 and not is_sharded(module) else None, options
            )
            refuse_split(model.splittable(is_complete), plan.degrees, plan.rank_counts)

    def apply_memory_decision(self, memory: MemoryDecision | None) -> None:
        """Takes over what the ranks decided once they saw the model."""
        self.plan, self.strategy = apply_memory_decision(memory, self.plan, self.strategy)

    def forget_layout(self) -> None:
        """Goes back to the user's own degrees and options, before another fit or a call with another model."""
        if self.plan.memory and self.plan.memory.layout:
            self.plan = self.plan.for_memory(None)
            self.strategy = _strategy_object(self.plan.outcomes.strategy, self.strategy.planned_environment)


def apply_memory_decision(memory: MemoryDecision | None, plan: Plan, strategy: Strategy) -> tuple[Plan, Strategy]:
    """The plan and its strategy once the memory table has seen the model. The strategy changes only under `auto`."""
    if memory is None:
        return plan, strategy
    final = plan.for_memory(memory)
    if memory.chosen and (final.family, final.options) != (plan.family, plan.options):
        strategy = _strategy_object(plan.outcomes.final_strategy(memory), strategy.planned_environment)
    strategy.planned = final
    return final, strategy


def _resolve(flags: Mapping[str, Any], machine: Machine | None, workload: Workload | None) -> Resolution:
    if _user_has_a_group():
        plan = resolve_with_objects(flags, None, machine, launches=True).plan
        if plan.environment == "local" and plan.launcher != "external" and "environment" not in plan.given:
            flags = {**flags, "environment": _UsersProcessGroup()}
    return resolve_with_objects(flags, None, machine, workload, launches=True)


def _strategy_object(spec: StrategySpec, environment: ClusterEnvironment | None) -> Strategy:
    """The user's own object, or else a new one."""
    strategy: Strategy = spec.instance or spec.build()
    strategy.planned_environment = environment
    return strategy


def _user_has_a_group() -> bool:
    return dist.is_available() and dist.is_initialized() and not group_is_ours() and dist.get_world_size() > 1


class _UsersProcessGroup(ClusterEnvironment):
    """The environment of ranks that the user started with no launcher's variables, as torch.multiprocessing does."""

    name = "process_group"

    def detect(self, variables: Mapping[str, str] | None = None) -> bool:
        return _user_has_a_group()

    def topology(self, variables: Mapping[str, str]) -> Topology:
        rank, size = dist.get_rank(), dist.get_world_size()
        return Topology(
            global_rank=rank, local_rank=rank, node_rank=0, world_size=size, local_world_size=size, num_nodes=1
        )
