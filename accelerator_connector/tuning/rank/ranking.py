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
from ...selection.speed.job import hardware_of_plan
from ...selection.speed.layouts import Batching, Layout
from ...selection.speed.ranking import layout_flags, rank_layouts
from ...selection.speed.traffic import Traffic, traffic_of
from ...sizing.check import memory_of
from ...sizing.modules import ModuleDescription
from ...training.rank import LiveRank
from ..messages import Candidate
from .figures import SpeedFigures, measure_figures
from .skeleton import Skeleton

#: What is tried where no speed can be predicted, from the least traffic to the most.
_UNRANKED = ("ddp", "ddp_sharded", "fsdp_hybrid", "fsdp_no_reshard", "fsdp")
_SHARDED = ("", "optimizer", "weights")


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
    figures, notes = _figures(rank)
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
        candidates = list(_ranked(planner_for(batch), figures, own, notes))
    except ConfigurationError as refusal:
        candidates = list(_unranked(planner_for(None), own))
        notes = [f"No speed is predicted, so the usual strategies are tried in a fixed order. {refusal.problem}"]
    nodes = f" on {plan.num_nodes} nodes" if plan.num_nodes != 1 else ""
    return {
        "candidates": list(map(asdict, candidates)),
        "job": f"{counted(plan.world_size, f'{plan.accelerator} rank')}{nodes}, precision {plan.precision}",
        "samples": own.batching.samples(plan.mesh.data_shards),
        "fixed": own.batching.reason,
        "notes": notes,
    }


def _figures(rank: LiveRank) -> tuple[SpeedFigures, list[str]]:
    known = None
    with suppress(ConfigurationError):
        known = hardware_of_plan(rank.plan) if rank.plan.accelerator == "cuda" else None
    if known := rank.collectives.broadcast_object(known):
        return SpeedFigures(known[0]), known[1]
    figures, note = measure_figures(rank)
    return figures, [note]


def _ranked(planner: MemoryPlanner, figures: SpeedFigures, own: ScriptLayout, notes: list[str]) -> Iterator[Candidate]:
    """In the order in which to try them."""
    ranking = rank_layouts(planner, figures.hardware, own.batching, figures.constants)
    ranking = ranking._replace(rows=tuple(sorted(ranking.rows, key=lambda row: figures.seconds(row.speed))))
    notes += ranking.notes
    for row in {id(row): row for row in (*ranking.shortlist(), *ranking.rows)}.values():
        predicted = {"predicted_seconds": figures.seconds(row.speed), "predicted_memory": row.memory.peak}
        yield _candidate(planner, row.layout, own, allowed=row.allowed, complexity=row.complexity, **predicted)


def _unranked(planner: MemoryPlanner, own: ScriptLayout) -> Iterator[Candidate]:
    job, spec = planner.job, planner.spec
    names = [name for name in _UNRANKED if planner.has_groups or "hybrid" not in name]
    is_comparable = job.world_size > 1 and FAMILIES[spec.family].rank_for_each == "device" and not job.mesh.pipelined
    for order, name in enumerate(names if is_comparable else (), start=1):
        other = planner.with_own_options(name)
        if planner.allows(other) and (planner.budget is None or planner.estimate(other).peak <= planner.budget):
            layout = Layout(spec if other.is_same_as(spec) else other, job.degrees, *own.batching[:2])
            yield _candidate(planner, layout, own, complexity=(0 if layout.strategy is spec else order,))


def _candidate(planner: MemoryPlanner, layout: Layout, own: ScriptLayout, **fields: Any) -> Candidate:
    spec, batch, job = layout.strategy, (layout.batch_size, layout.accumulation), planner.job
    is_planned = spec is planner.spec
    keeps_strategy = is_planned and ("strategy" in job.given if own.running else "strategy" in own.flags)
    plain = {name: value for name, value in spec.options.items() if isinstance(value, int | str)}
    asked = Degrees(own.flags.get("tensor_parallel", 1), own.flags.get("context_parallel", 1))
    degrees = {**layout.degrees.changes_from(asked), **layout.degrees.changes_from(job.degrees)}
    other_batch, name = layout.batch_size != own.batching.batch_size, name_of(spec)
    named = " and ".join(flag for flag in ("strategy", *degrees) if flag in own.flags)
    counts = own.batching.counts_for(layout.accumulation)
    obstacles = {
        "the loader's batch_size changes": other_batch,
        f"it cannot set {' or '.join(counts)}": counts,
        f"the script names its {named}": named,
        "these options have no name": not name,
    }
    needs_edit = next((text for text, holds in obstacles.items() if holds), "")
    sharded = _sharded(spec, layout.degrees)
    shown = spec._replace(options={name: plain.get(name, _ScriptsValue()) for name in spec.options})
    return Candidate(
        layout_flags(planner, layout._replace(strategy=shown), own.batching),
        None if keeps_strategy else spec.family,
        plain,
        sorted(spec.options.keys() - plain.keys()),
        degrees,
        batch if other_batch else None,
        {"strategy": name, **degrees} if not needs_edit else None,
        needs_edit,
        _SHARDED[sharded] if sharded > _sharded(planner.spec, job.degrees) else "",
        is_own=is_planned and layout.degrees == job.degrees and batch == own.running,
        counts=counts,
        rounding=own.batching.rounding_for(layout.accumulation),
        **fields,
    )


def _sharded(spec: StrategySpec, degrees: Degrees) -> int:
    """Its place in `_SHARDED`."""
    traffic = Traffic()
    with suppress(ConfigurationError):  # A plugin's is not known.
        traffic = traffic_of(spec.family, spec.options)
    return 2 if traffic.gathers or degrees.tensor > 1 else int(traffic.shards)
