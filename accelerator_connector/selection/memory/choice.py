"""The stages that need a model: asks the memory and speed tables what to take, or says what would fit."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from ..._utils.text import counted
from ...errors import ConfigurationError
from ...tables import Refuse
from ..catalog import StrategySpec
from ..degrees import Degrees, check_split
from ..flags.fixes import Flags, Refused
from ..outcomes import Decision, MemoryDecision, PlanFields
from ..rules import AS_PLANNED, CANDIDATES, MEMORY, OPTIMIZER, SPLIT
from ..speed.choice import SpeedChoice, choose_layout
from ..speed.layouts import Batching, accumulation_for
from .estimate import CHECKPOINTING, MemoryEstimate
from .model import ModelDescription, size_text
from .planner import MemoryPlanner, name_of
from .remedies import Remedies

# After an error that the estimate did not foresee, a remedy has to save this much to be worth naming.
_WORTHWHILE = 0.8
# Where an optimizer is refused and DDP is too big. A named strategy would resolve without fitting; `auto` does not.
_LEFT_TO_AUTO = [dict.fromkeys(("strategy", "tensor_parallel", *more)) for more in ((), ("context_parallel",))]
_USE_ADAMW = "DDP would not fit. Any strategy runs an optimizer that treats each element alone, such as AdamW."


@dataclass
class Workload:
    """The model that a plan is for. It is described on first use, since that takes the strategy's options."""

    describe: Callable[[Mapping[str, Any]], ModelDescription]
    #: The Trainer's `accumulate_grad_batches` and `global_batch_size`, where they are given.
    accumulation: int | None = None
    global_batch_size: int | None = None
    #: For the chart and the ranking. They outlast a refusal: fixes are tried on a copy of this.
    first_planner: MemoryPlanner | None = None
    first_choice: SpeedChoice | None = None
    _model: ModelDescription | None = None

    def model(self, strategy: StrategySpec) -> ModelDescription:
        self._model = self._model or self.describe(strategy.options)
        return self._model

    def trial(self, flags: Flags) -> tuple[Flags, "Workload"]:
        """A copy on which to try a fix, and the fix's flags without the one that describes the model."""
        model = copy(self._model)
        if not (model and model.checkpointing_is_a_flag and flags.get(CHECKPOINTING)):
            return flags, copy(self)
        model.checkpoints = True
        return {name: value for name, value in flags.items() if name != CHECKPOINTING}, replace(self, _model=model)

    def check_degrees(self, strategy: StrategySpec, job: PlanFields) -> Decision:
        source = " with ".join(job.sources[flag] for flag in job.degrees.changes_from(Degrees()))
        row = check_split(self.model(strategy).splittable(), job.degrees, job.rank_counts, source)
        return Decision(SPLIT.name, row.id, str(row.outcome), row.reason)

    def decide(self, strategy: StrategySpec, job: PlanFields, limit: int | None) -> MemoryDecision:
        model, may_change = self.model(strategy), "strategy" not in job.given
        batching = self._batching(model)
        planner = MemoryPlanner(strategy, job, model, limit, batching.accumulates(job.mesh.data_shards))
        for row in planner.optimizer_rows(strategy, job.degrees) if job.world_size > 1 else ():
            if isinstance(row.outcome, Refuse):
                asked = " with ".join(
                    job.sources[flag] for flag in ("strategy", "tensor_parallel") if flag in job.given
                )
                problem = f"{asked} cannot run this optimizer. {row.reason} [{OPTIMIZER.name} table, row {row.id}]"
                if limit is not None and planner.estimate("ddp", degrees=job.degrees._replace(tensor=1)).peak > limit:
                    raise Refused(problem, _USE_ADAMW, _LEFT_TO_AUTO)
                raise Refused(problem, row.outcome.fix, row.outcome.changes)
        choice = choose_layout(planner, may_change, batching)
        if self.first_planner is None:
            self.first_planner, self.first_choice = planner, choice
        if self.global_batch_size and not (batching.varies_batch and choice and choice.taken):
            accumulation_for(
                self.global_batch_size, batching.batch_size, job.mesh.data_shards, self.accumulation, job.world_size
            )
        return _decide(planner, may_change, choice)

    def _batching(self, model: ModelDescription) -> Batching:
        size, accumulation = self.global_batch_size, self.accumulation
        if size and not model.samples:
            problem = f"global_batch_size={size} was given, but no batch that it could be made of."
            raise ConfigurationError(problem, "Give one data shard's batch too.")
        varies = bool(size and not accumulation)
        reason = f"accumulate_grad_batches={accumulation} keeps auto from it." if accumulation else ""
        return Batching(model.samples or 1, accumulation or 1, size, varies, varies, reason)


def decide_memory(planner: MemoryPlanner, may_change: bool, batching: Batching | None = None) -> MemoryDecision:
    """With `may_change`, the tables take the fastest layout that fits, or else the least sharding, or refuse.

    Otherwise they can only warn and advise. Speed counts only with the job's `batching`.
    """
    return _decide(planner, may_change, batching and choose_layout(planner, may_change, batching))


def _decide(planner: MemoryPlanner, may_change: bool, choice: SpeedChoice | None) -> MemoryDecision:
    if choice is None:
        return _least_sharding(planner, may_change)
    speed, ranking, taken, advice = choice
    if taken is None or ranking is None:
        planner = planner.for_batch(ranking.batching.batch_size) if ranking else planner
        return _least_sharding(planner, may_change, advice)._replace(speed=speed, ranking=ranking, advice=advice)
    row = MEMORY.find_lazily({"limit": "known" if planner.limit else "unknown", "asked": "by_speed"}.__getitem__)
    reason = " ".join([row.reason, _has(planner, f"needs {size_text(taken.memory.peak)}")])
    decision = Decision(MEMORY.name, row.id, f"{counted(len(ranking.rows), 'layout')} ranked", reason)
    name = name_of(taken.layout.strategy) or taken.layout.strategy.name
    limits = (planner.limit, planner.headroom)
    return MemoryDecision(decision, name, taken.memory, *limits, "", speed, ranking, taken.layout, advice)


def _least_sharding(planner: MemoryPlanner, may_change: bool, advice: str = "") -> MemoryDecision:
    """`advice` names a ranked layout that would fit, if the plan's does not."""
    planned, limit, budget = planner.planned_name, planner.limit, planner.budget
    candidates = [planned, *filter(planner.allows, planner.sharding_strategies())] if may_change else [planned]
    # An estimate may run the user's step, so each is made only when the table asks about it.
    estimates = {planned: planner.planned}

    def peak(name: str) -> int:
        if name not in estimates:
            estimates[name] = planner.estimate(name)
        return estimates[name].peak

    def fits(name: str) -> bool:
        if limit is None or budget is None or name not in candidates:
            return False
        if (needed := peak(name)) <= budget or needed > limit or not may_change:
            return needed <= budget
        # Headroom is no reason to refuse: if every candidate needs some of it, the one with the lowest peak fits.
        return all(peak(other) > budget for other in candidates) and name == min(candidates, key=peak)

    known = {"limit": "unknown" if limit is None else "known", "asked": "auto" if may_change else "named"}
    row = MEMORY.find_lazily(lambda axis: known.get(axis) or ("yes" if fits(CANDIDATES.get(axis, planned)) else "no"))
    if isinstance(row.outcome, Refuse):
        lowest = min(candidates, key=peak)
        remedies = Remedies(planner, budget or 0)
        problem = f"{row.reason} {_shortfall(planner, lowest, estimates[lowest])} [{MEMORY.name} table, row {row.id}]"
        fix = f"{remedies.text('fit', estimates[lowest], advice)} {row.outcome.fix}"
        raise Refused(problem, fix, map(remedies.changes, remedies.found))

    name = planned if row.outcome == AS_PLANNED else row.outcome
    estimate, warning = estimates[name], ""
    if budget is not None and estimate.peak > budget:
        warning = f"{_shortfall(planner, name, estimate)} {Remedies(planner, budget).text('fit', estimate, advice)}"
    needs = "needs " + ", ".join([f"{size_text(each.peak)} under {other}" for other, each in estimates.items()])
    needs += ", which takes some of the headroom" if warning and may_change else ""
    decision = Decision(MEMORY.name, row.id, name, " ".join([row.reason, _has(planner, needs), *estimate.notes]))
    chosen = None if "strategy" in planner.job.given else name
    return MemoryDecision(decision, chosen, estimate, limit, planner.headroom, warning)


def _has(planner: MemoryPlanner, needs: str) -> str:
    if planner.limit is None or planner.budget is None:
        return f"A rank {needs}."
    room = f"{size_text(planner.budget)} ({size_text(planner.limit)} less {planner.headroom:.0%} headroom)"
    return f"A rank has {room}, and {needs}."


def _shortfall(planner: MemoryPlanner, name: str, estimate: MemoryEstimate) -> str:
    assert planner.limit is not None and planner.budget is not None
    if estimate.peak > planner.limit:
        excess = f"{size_text(estimate.peak - planner.limit)} more than the device's {size_text(planner.limit)}"
    else:
        excess = f"which leaves less than {planner.headroom:.0%} headroom in the device's {size_text(planner.limit)}"
    return " ".join([f"{_needs(planner, name, estimate)}, {excess}.", *estimate.notes])


def out_of_memory_advice(planner: MemoryPlanner) -> str:
    estimate, name, budget = planner.planned, planner.planned_name, planner.budget
    if budget is not None and estimate.peak > budget:
        return f"{_shortfall(planner, name, estimate)} {Remedies(planner, budget).text('fit', estimate)}"
    detail = "" if planner.limit is None else f" of the device's {size_text(planner.limit)}"
    detail += ", before activations" if estimate.activations is None else ""
    advice = Remedies(planner, estimate.peak * _WORTHWHILE).text("need less", estimate)
    return f"{_needs(planner, name, estimate)}{detail}. {advice}"


def _needs(planner: MemoryPlanner, name: str, estimate: MemoryEstimate) -> str:
    ranks = planner.job.world_size
    who = f"each of {ranks:,} ranks" if ranks > 1 else "the one rank"
    return f"For {planner.model} under {name}, {who} needs about {size_text(estimate.peak)}"
