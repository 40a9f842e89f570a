"""The data that a plan is made of: what each stage decided, and the plan's fields."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import gcd
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import ConfigurationError
from .catalog import STRATEGIES, StrategySpec
from .degrees import Degrees, Ranks
from .machine import Machine
from .mesh import Mesh, build_mesh

if TYPE_CHECKING:
    from .memory.estimate import MemoryEstimate
    from .speed.layouts import Layout, Ranking


class Decision(NamedTuple):
    """The row that matched in one table. `row` is None where a flag made the table needless."""

    table: str
    row: str | None
    outcome: str
    reason: str


class MemoryDecision(NamedTuple):
    """What the memory and speed tables decided. It holds no part of the model, so ranks can pass it around."""

    decision: Decision
    #: The strategy that `auto` chose. None where the user named a strategy.
    chosen: str | None
    estimate: "MemoryEstimate"
    limit: int | None
    headroom: float
    warning: str = ""
    #: The speed table's row, on a machine that names its device.
    speed: Decision | None = None
    #: The layouts that fit, where speed is known, and the one of them that `auto` took.
    ranking: "Ranking | None" = None
    layout: "Layout | None" = None
    #: Names a layout that is clearly faster, and that was not taken.
    advice: str = ""


class StageOutcomes(NamedTuple):
    """The results of the earlier stages that the memory stage may add to or overrule."""

    strategy: StrategySpec
    decisions: tuple[Decision, ...]
    warnings: tuple[str, ...]
    degrees: Degrees = Degrees()

    def final_strategy(self, memory: MemoryDecision | None) -> StrategySpec:
        if memory and memory.layout:
            return memory.layout.strategy
        return STRATEGIES[memory.chosen] if memory and memory.chosen else self.strategy


@dataclass(frozen=True, kw_only=True)
class PlanFields:
    """A `Plan`'s values, which is all that `explanation` reads."""

    strategy: str
    launcher: str
    accelerator: str
    device: str
    environment: str
    global_rank: int
    local_rank: int
    node_rank: int | None
    world_size: int
    num_nodes: int | None
    main_address: str | None
    main_port: int | None
    precision: str
    sync_batchnorm: bool = False
    timeout: float = 1800.0
    tensor_parallel: int = 1
    context_parallel: int = 1
    #: The ranks on this node, where known.
    local_world_size: int | None = 1
    #: This node's devices: one for each local rank, or all that one process drives (dp, ddp2, ipu).
    devices: tuple[str, ...] = ("cpu",)
    #: The strategy's keyword arguments that differ from its defaults.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    #: The type in which the optimizer's copy of the weights is kept.
    master_weights: str = field(default="float32", repr=False)
    #: The built-in strategy whose rows apply. For a plugin it differs from `strategy`.
    family: str = field(default="", compare=False, repr=False)
    #: The launcher table's `script`: "repeatable", or why this process's command cannot be run again.
    script: str = field(default="repeatable", compare=False, repr=False)
    #: The flags that the user set, rather than left to their defaults.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    #: Why the job cannot start, although its ranks are known. Launching raises it.
    launch_refusal: ConfigurationError | None = field(default=None, compare=False, repr=False)
    #: The command that puts this job back in its scheduler's queue.
    requeue_command: tuple[str, ...] | None = field(default=None, compare=False, repr=False)
    #: The signal after which that command is run.
    requeue_signal: int | None = field(default=signal.SIGUSR1, compare=False, repr=False)
    machine: Machine = field(default=Machine(), compare=False, repr=False)
    #: How many ranks a scheduler started on each node, where it says.
    ranks_per_node: tuple[int, ...] | None = field(default=None, compare=False, repr=False)
    #: How the model fits the devices, where a model is known.
    memory: MemoryDecision | None = field(default=None, compare=False, repr=False)
    #: What the earlier stages decided, from which the plan is built again when ranks see the real model.
    outcomes: StageOutcomes = field(compare=False, repr=False)
    decisions: tuple[Decision, ...] = field(default=(), compare=False, repr=False)
    #: Field -> the flag or variable that gave it, with its value.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)
    warnings: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def mesh(self) -> Mesh:
        """The sizes of the axes `replicate`, `shard`, `context` and `tensor`."""
        return self.mesh_of(self.family, self.options, self.degrees)

    def mesh_of(self, family: str, options: Mapping[str, Any], degrees: Degrees) -> Mesh:
        """The mesh of these ranks under another strategy or other degrees."""
        per_node = self.world_size // self.num_nodes if self.num_nodes else self.rank_counts.node_multiple
        return build_mesh(family, options, self.world_size, per_node, *degrees)

    @property
    def all_notes(self) -> tuple[str, ...]:
        """`notes`, and the advice of the speed table."""
        return (*self.notes, self.memory.advice) if self.memory and self.memory.advice else self.notes

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.tensor_parallel, self.context_parallel)

    @property
    def rank_counts(self) -> Ranks:
        """What decides which degrees these ranks allow."""
        return ranks_of(self, self.ranks_per_node, self.options)


def ranks_of(job: Any, ranks_per_node: tuple[int, ...] | None, options: Mapping[str, Any]) -> Ranks:
    """`job` is a plan or its layout."""
    if job.num_nodes == 1:
        return Ranks(job.world_size, job.world_size, options)
    here = job.local_world_size or (job.world_size // job.num_nodes if job.num_nodes else 0)
    # Where a launcher deals ranks out to the nodes in turn, this difference is seldom a multiple of a degree.
    return Ranks(job.world_size, gcd(here, job.global_rank - job.local_rank, *ranks_per_node or ()), options)
