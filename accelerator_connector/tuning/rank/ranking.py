"""Ranks the layouts for the script's real model and first batch, as candidates for further trials."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from ..._utils.text import counted
from ...errors import ConfigurationError
from ...selection.catalog import FAMILIES, STRATEGIES, StrategySpec
from ...selection.degrees import Degrees
from ...selection.memory.planner import MemoryPlanner, name_of
from ...selection.speed.constants import CONSTANTS, Constants
from ...selection.speed.hardware import Hardware
from ...selection.speed.job import hardware_of_plan
from ...selection.speed.layouts import Batching, Layout
from ...selection.speed.ranking import layout_flags, rank_layouts
from ...sizing.check import memory_of
from ...sizing.modules import ModuleDescription
from ...training.rank import LiveRank
from ..messages import Candidate
from .figures import measure_hardware
from .skeleton import Skeleton

#: What is tried where no speed can be predicted, from the least traffic to the most.
_UNRANKED = ("ddp", "ddp_sharded", "fsdp_hybrid", "fsdp_no_reshard", "fsdp")


class ScriptLayout(NamedTuple):
    """What the script asks for."""

    #: By their canonical names.
    flags: Mapping[str, Any]
    batching: Batching
    #: The micro-batch and the accumulation, if this trial runs the script's own layout.
    running: tuple[int, int] | None


class _ScriptsValue:
    """Stands in the printed flags for an object of the script's, whose source is not known."""

    def __repr__(self) -> str:
        return "..."


def rank_candidates(rank: LiveRank, skeleton: Skeleton, batch: Any, own: ScriptLayout) -> dict[str, Any] | None:
    """Called on every rank. The first returns the fields of the ranking's event."""
    plan = rank.plan
    limits = [limit for limit in rank.collectives.all_gather_object(memory_of(plan, rank.device)) if limit]
    hardware, constants, notes = _hardware(rank)
    if not rank.is_global_zero:
        return None
    spec = plan.outcomes.final_strategy(plan.memory)
    if not own.running:
        spec = own.flags.get("strategy") or STRATEGIES["ddp"]
        plan = replace(plan, strategy=spec.name, family=spec.family, options=spec.options)

    def planner_for(example: Any) -> MemoryPlanner:
        first, *others = skeleton.optimizers
        model = ModuleDescription(skeleton.module, first, example, spec.options, others)
        return MemoryPlanner(spec, plan, model, min(limits, default=None), own.batching.accumulation > 1)

    try:
        candidates = list(_ranked(planner_for(batch), hardware, constants, own, notes))
    except ConfigurationError as refusal:
        candidates = list(_unranked(planner_for(None), own))
        notes = [f"No speed is predicted, so the usual strategies are tried in a fixed order. {refusal.problem}"]
    if "strategy" in own.flags:
        notes.append("The other trials replaced the script's strategy, and kept its ranks and its precision.")
    nodes = f" on {plan.num_nodes} nodes" if plan.num_nodes != 1 else ""
    return {
        "candidates": list(map(asdict, candidates)),
        "job": f"{counted(plan.world_size, f'{plan.accelerator} rank')}{nodes}, precision {plan.precision}",
        "samples": own.batching.samples(plan.mesh.data_shards),
        "notes": notes,
    }


def _hardware(rank: LiveRank) -> tuple[Hardware, Constants, list[str]]:
    known = None
    with suppress(ConfigurationError):
        known = hardware_of_plan(rank.plan) if rank.plan.accelerator == "cuda" else None
    if known := rank.collectives.broadcast_object(known):
        return known[0], CONSTANTS, known[1]
    hardware, constants, note = measure_hardware(rank)
    return hardware, constants, [note]


def _ranked(
    planner: MemoryPlanner, hardware: Hardware, constants: Constants, own: ScriptLayout, notes: list[str]
) -> Iterator[Candidate]:
    ranking = rank_layouts(planner, hardware, own.batching, constants)
    notes += ranking.notes
    if own.batching.reason and not all(row.allowed for row in ranking.rows):
        notes.append(f"tune changes no more than auto would: {own.batching.reason}")
    for row in ranking.rows:
        predicted = {"predicted_seconds": row.speed.step_seconds, "predicted_memory": row.memory.peak}
        yield _candidate(planner, row.layout, own, allowed=row.allowed, **predicted)


def _unranked(planner: MemoryPlanner, own: ScriptLayout) -> Iterator[Candidate]:
    job, spec = planner.job, planner.spec
    names = [name for name in _UNRANKED if planner.has_groups or "hybrid" not in name]
    is_comparable = job.world_size > 1 and FAMILIES[spec.family].rank_for_each == "device" and not job.mesh.pipelined
    for name in names if is_comparable else ():
        other = planner.with_own_options(name)
        if planner.allows(other) and (planner.budget is None or planner.estimate(other).peak <= planner.budget):
            layout = Layout(spec if other.is_same_as(spec) else other, job.degrees, *own.batching[:2])
            yield _candidate(planner, layout, own)


def _candidate(planner: MemoryPlanner, layout: Layout, own: ScriptLayout, **fields: Any) -> Candidate:
    spec, batch, job = layout.strategy, (layout.batch_size, layout.accumulation), planner.job
    is_planned = spec is planner.spec
    keeps_strategy = is_planned and ("strategy" in job.given if own.running else "strategy" in own.flags)
    plain = {name: value for name, value in spec.options.items() if isinstance(value, int | str)}
    asked = Degrees(own.flags.get("tensor_parallel", 1), own.flags.get("context_parallel", 1))
    degrees = {**layout.degrees.changes_from(asked), **layout.degrees.changes_from(job.degrees)}
    other_batch, name = layout.batch_size != own.batching.batch_size, name_of(spec)
    is_open = name and not other_batch and own.flags.keys().isdisjoint(["strategy", *degrees])
    shown = spec._replace(options={name: plain.get(name, _ScriptsValue()) for name in spec.options})
    return Candidate(
        layout_flags(planner, layout._replace(strategy=shown), own.batching),
        None if keeps_strategy else spec.family,
        plain,
        sorted(spec.options.keys() - plain.keys()),
        degrees,
        batch if other_batch else None,
        {"strategy": name, **degrees} if is_open else None,
        complexity=(*reversed(layout.degrees), *_complexity(spec), other_batch),
        is_own=is_planned and layout.degrees == job.degrees and batch == own.running,
        **fields,
    )


def _complexity(spec: StrategySpec) -> tuple[int, ...]:
    """Recomputing counts most, then the family, and then the options."""
    recomputes = bool(spec.options.get("activation_checkpointing"))
    return recomputes, list(FAMILIES).index(spec.family), len(spec.options)
