"""Lists the layouts in which a job's step fits, and orders them by their estimated speed."""

from collections.abc import Iterator
from itertools import product

from ...errors import ConfigurationError
from ..catalog import FAMILIES, StrategySpec
from ..degrees import Degrees, divisors
from ..flags.fixes import shown
from ..memory.estimate import CHECKPOINTING, MemoryEstimate
from ..memory.planner import MemoryPlanner, name_of
from ..mesh import Mesh
from .constants import CONSTANTS, Constants
from .estimate import estimate_step
from .hardware import Hardware
from .job import step_layout
from .layouts import Batching, Layout, RankedLayout, Ranking
from .work import ModelWork

#: The strategies that are ranked beside the plan's own, the simplest first.
_STRATEGIES = ("ddp", "ddp_sharded", "fsdp_hybrid", "fsdp_hybrid_no_reshard", "fsdp", "fsdp_no_reshard")
_SHORT_NAMES = {"ddp_fully_sharded": "fsdp", "DDPFullyShardedStrategy": "FSDPStrategy"}


def rank_layouts(
    planner: MemoryPlanner, hardware: Hardware, batching: Batching, constants: Constants = CONSTANTS
) -> Ranking:
    """Every row has the job's own samples in a step, so that the choice of one changes only how long it takes.

    A strategy with its degrees gets a row for the job's own micro-batch, and one for the largest that fits.
    """
    job, model = planner.job, planner.model
    work, samples = model.work(), batching.samples(job.mesh.data_shards)
    precision = job.precision if "precision" in job.given else model.own_precision
    rows, notes = [], dict.fromkeys(work.notes)
    for degrees, (order, spec) in product(_degrees(planner, work), enumerate(_strategies(planner))):
        mesh = job.mesh_of(spec.family, spec.options, degrees)
        is_planned = spec is planner.spec and degrees == job.degrees
        if not (is_planned or _is_listed(planner, spec, degrees, mesh)) or samples % mesh.data_shards:
            continue
        changed, checkpoints = degrees.changes_from(job.degrees), bool(spec.options.get(CHECKPOINTING))
        may_split = not changed or (batching.varies_degrees and job.given.isdisjoint(changed))
        try:
            for layout, memory in _fitting(planner, spec, degrees, samples // mesh.data_shards, batching.batch_size):
                step, left_out = step_layout(layout, mesh, precision, model.checkpoints)
                speed = estimate_step(work, hardware, step, tuple(left_out), constants)
                other_batch = layout.batch_size != batching.batch_size
                allowed = may_split and (batching.varies_batch or not other_batch)
                complexity = (degrees.context, degrees.tensor, checkpoints, other_batch, order)
                rows.append(
                    RankedLayout(layout, memory, speed, layout_flags(planner, layout, batching), allowed, complexity)
                )
        except ConfigurationError as unknown:  # Such as a step that cannot be traced with checkpointing.
            notes[f"Some layouts are left out. {unknown.problem}"] = None
    rows.sort(key=lambda row: (row.speed.step_seconds, row.complexity))
    unit = "tokens" if work.sequence_length > 1 else "samples"
    return Ranking(tuple(rows), samples, unit, batching, tuple(notes))


def _strategies(planner: MemoryPlanner) -> Iterator[StrategySpec]:
    """The plan's own comes first."""
    own = planner.spec
    yield own
    if FAMILIES[own.family].rank_for_each == "node":  # The others would need more processes than the job has.
        return
    specs = [planner.with_own_options(name) for name in _STRATEGIES]
    if planner.model.can_checkpoint and not planner.model.checkpoints:
        specs += [planner.with_own_options(name, **{CHECKPOINTING: True}) for name in _STRATEGIES if "fsdp" in name]
    for at, spec in enumerate(specs):
        if not any(map(spec.is_same_as, [own, *specs[:at]])):
            yield spec


def _degrees(planner: MemoryPlanner, work: ModelWork) -> list[Degrees]:
    now, model = planner.job.degrees, planner.model
    # Without a config, only the traced attention shows that a tensor plan has too few heads for a degree.
    others = [each for each in planner.job.rank_counts._replace(options={}).degrees() if each != now]
    others = [each for each in others if not (work.kv_heads and work.kv_heads % each.tensor)]
    for counts_tokens in (False, True):  # Counting them may run the step again.
        if any(each.context > 1 or not counts_tokens for each in others):
            splittable = model.splittable(counts_tokens=counts_tokens)
            others = [each for each in others if splittable.may_advise(each, now)]
    return [*others, now]  # The traces for the others then serve the job's own too.


def _is_listed(planner: MemoryPlanner, spec: StrategySpec, degrees: Degrees, mesh: Mesh) -> bool:
    """Whether it can run, and is more than another spelling of a simpler layout."""
    if spec.options.get("hybrid") and not planner.has_groups:
        return False
    shards = FAMILIES[spec.family].divides == "state"
    if (shards or degrees.ranks > 1) and not planner.model.can_shard:
        return False
    if shards and mesh.shard * mesh.context == 1:
        # With nothing to shard over, FSDP adds only its checkpointing.
        if not spec.options.get(CHECKPOINTING) or spec.options.get("reshard_after_forward") is False:
            return False
    elif planner.job.world_size == 1:
        return False
    return planner.allows(spec, degrees)


def _fitting(
    planner: MemoryPlanner, spec: StrategySpec, degrees: Degrees, share: int, own_size: int
) -> Iterator[tuple[Layout, MemoryEstimate]]:
    """`share` is one data shard's samples in a step."""

    def estimate(size: int) -> MemoryEstimate | None:
        memory = planner.estimate(spec, degrees=degrees, batch_size=size, accumulates=size < share)
        return memory if planner.budget is None or memory.peak <= planner.budget else None

    if not planner.states_fit(spec, degrees):  # This is known without tracing the step.
        return
    found = {}
    for size in divisors(share):
        if memory := estimate(size):
            found[size] = memory
        elif size < share:
            # Larger ones need more, but for the whole share, which keeps no gradients between micro-batches.
            found |= {share: whole} if (whole := estimate(share)) else {}
            break
    for size in found.keys() & {own_size, max(found, default=0)}:
        yield Layout(spec, degrees, size, share // size), found[size]


def layout_flags(planner: MemoryPlanner, layout: Layout, batching: Batching) -> str:
    spec, degrees = layout.strategy, layout.degrees
    if name := name_of(spec):
        strategy = repr(_SHORT_NAMES.get(name, name))
    else:
        class_name = spec.class_path.partition(":")[2]
        options = ", ".join(f"{option}={shown(value)}" for option, value in spec.options.items())
        strategy = f"{_SHORT_NAMES.get(class_name, class_name)}({options})"
    flags = {"strategy": strategy, **degrees.changes_from(Degrees()), **degrees.changes_from(planner.job.degrees)}
    flags.update(batching.counts_for(layout.accumulation))
    if layout.batch_size != batching.batch_size:
        flags["batch_size"] = layout.batch_size
    # Under a global_batch_size the accumulation follows, unless the user gave one that it must agree with.
    if layout.accumulation != batching.accumulation and not (batching.global_batch_size and batching.varies_batch):
        flags["accumulate_grad_batches"] = layout.accumulation
    return ", ".join(f"{name}={value}" for name, value in flags.items())
