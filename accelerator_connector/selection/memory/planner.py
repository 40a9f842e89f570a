"""Estimates one model on one job's devices, under any strategy."""

from dataclasses import replace
from typing import Any

from ...tables import Refuse, Row
from .. import rules
from ..catalog import STRATEGIES, StrategySpec
from ..degrees import Degrees
from ..outcomes import PlanFields
from .estimate import MemoryEstimate, estimate_peak
from .model import ModelDescription
from .schemes import SCHEMES, MemorySetup, scheme_of
from .totals import WeightTotals

#: The fraction of a device that is kept free, for its context, its libraries and fragmentation.
HEADROOM = 0.1
#: Activations that nobody measured have to fit in it too.
HEADROOM_WITHOUT_ACTIVATIONS = 0.2
_PLANS, _TAKES_PLANS = ("tensor_plan", "context_plan"), ("ddp", "ddp_fully_sharded")
_SHARDING = ("hybrid", "reshard_after_forward")


class MemoryPlanner:
    """The estimates for one model and one job, and the `budget`: the device's `limit` less the headroom."""

    def __init__(
        self,
        spec: StrategySpec,
        job: PlanFields,
        model: ModelDescription,
        limit: int | None,
        accumulates: bool = False,
        batch_size: int | None = None,
    ) -> None:
        """`batch_size` is the job's micro-batch, where that is not the model's example batch."""
        self.spec, self.job, self.model, self.limit = spec, job, model, limit
        adds_up = (job.local_world_size or 0) * (job.num_nodes or 0) == job.world_size
        per_node = job.local_world_size if adds_up and len(set(job.ranks_per_node or ())) <= 1 else None
        precision = job.precision if "precision" in job.given else None
        ranks, accelerator = job.world_size, job.accelerator
        self._setup = MemorySetup(
            spec.family, spec.options, ranks, per_node, precision, accelerator, accumulates, job.degrees, batch_size
        )
        #: Hybrid sharding needs equal nodes of several ranks.
        self.has_groups = 1 < (per_node or 1) < ranks
        self._known_totals: dict[int, WeightTotals] = {}
        self.planned_name = name_of(spec) or spec.name
        self.planned = self.estimate(spec)
        self.headroom = HEADROOM_WITHOUT_ACTIVATIONS if self.planned.activations is None else HEADROOM
        self.budget = None if limit is None else limit * (1 - self.headroom)

    def estimate(
        self, strategy: str | StrategySpec, ranks: int = 0, degrees: Degrees | None = None, **changes: Any
    ) -> MemoryEstimate:
        """The estimate on the job's ranks and with its degrees, unless others are given. `changes` are to the setup."""
        setup = self._setup_of(_spec_of(strategy), degrees or self._setup.degrees)
        if ranks or changes:
            setup = setup._replace(world_size=ranks or setup.world_size, **changes)
        return estimate_peak(self.model, setup, self._totals(setup.degrees.tensor))

    def states_fit(self, spec: StrategySpec, degrees: Degrees) -> bool:
        """Whether the parameters, gradients and optimizer state alone are within the budget."""
        footprint = SCHEMES[scheme_of(spec.family, degrees)](
            self._totals(degrees.tensor), self._setup_of(spec, degrees)
        )
        return self.budget is None or sum(footprint[:3]) <= self.budget

    def _totals(self, tensor: int) -> WeightTotals:
        if tensor not in self._known_totals:
            self._known_totals[tensor] = WeightTotals(
                self.model, self._setup.precision, self._setup.accelerator, tensor
            )
        return self._known_totals[tensor]

    def _setup_of(self, spec: StrategySpec, degrees: Degrees) -> MemorySetup:
        return self._setup._replace(family=spec.family, options=spec.options, degrees=degrees)

    def retrained(self, model: ModelDescription, precision: str) -> "MemoryPlanner":
        """The planner for another model or precision on the same ranks."""
        given = self.job.given if precision == self.job.precision else self.job.given | {"precision"}
        job = replace(self.job, precision=precision, given=given)
        return MemoryPlanner(self.spec, job, model, self.limit, self._setup.accumulates, self._setup.batch_size)

    def for_batch(self, batch_size: int) -> "MemoryPlanner":
        """The planner for another micro-batch than the example batch."""
        return MemoryPlanner(self.spec, self.job, self.model, self.limit, self._setup.accumulates, batch_size)

    def with_own_options(self, name: str, **more: object) -> StrategySpec:
        """The named strategy, with those of the plan's options that it has too and that leave its sharding as it is."""
        spec, own = STRATEGIES[name], self.spec.options
        shared = own if spec.family == self.spec.family else _PLANS if spec.family in _TAKES_PLANS else ()
        kept = {option: own[option] for option in shared if option in own and option not in _SHARDING}
        return spec._replace(options={**kept, **spec.options, **more})

    def allows(self, strategy: str | StrategySpec, degrees: Degrees | None = None) -> bool:
        """Whether the other tables accept this strategy on the job's devices, with its other flags and optimizer."""
        job, spec, degrees = self.job, _spec_of(strategy), degrees or self._setup.degrees
        span = "one_rank" if job.world_size == 1 else "one_node" if job.num_nodes == 1 else "many_nodes"
        case = {"accelerator": job.accelerator, "precision": job.precision, "span": span}
        rows = [
            rules.STRATEGY.find({**case, "asked": spec.family}),
            rules.PRECISION.find({**case, "strategy": spec.variant}),
            rules.BATCHNORM.find({"sync_batchnorm": "yes" if job.sync_batchnorm else "no", "strategy": spec.family}),
            *self.optimizer_rows(spec, degrees),
        ]
        if degrees.ranks > 1:
            groups = job.rank_counts._replace(options=spec.options).case(degrees)
            rows.append(rules.MESH.find({**case, **groups, "asked": spec.family}))
        return not any(isinstance(row.outcome, Refuse) for row in rows)

    def optimizer_rows(self, spec: StrategySpec, degrees: Degrees) -> list[Row]:
        """The optimizer table's row for each thing that the model's optimizers need."""
        scheme = scheme_of(spec.family, degrees)
        return [rules.OPTIMIZER.find({"needs": each, "scheme": scheme}) for each in self.model.optimizer_needs]

    def sharding_strategies(self) -> list[str]:
        """The memory table's candidates that make sense for these ranks."""
        names = rules.CANDIDATES.values() if self.job.world_size > 1 else ()
        return [name for name in names if self.has_groups or "hybrid" not in STRATEGIES[name].options]


def name_of(strategy: StrategySpec) -> str | None:
    """The name that stands for a strategy with its options, if one does."""
    if strategy.name != strategy.family or not strategy.options:
        return strategy.name
    names = (name for name, spec in STRATEGIES.items() if spec.is_same_as(strategy))
    return next((name for name in names if name != strategy.family), None)


def _spec_of(strategy: str | StrategySpec) -> StrategySpec:
    return STRATEGIES[strategy] if isinstance(strategy, str) else strategy
