"""The speed stage: asks the speed table which of the ranked layouts to take."""

from collections.abc import Sequence
from typing import NamedTuple

from ...errors import ConfigurationError
from ..memory.planner import MemoryPlanner
from ..outcomes import Decision
from ..rules import AS_PLANNED, SPEED
from .job import hardware_of_plan
from .layouts import Batching, RankedLayout, Ranking
from .ranking import rank_layouts


class SpeedChoice(NamedTuple):
    """What the speed table decided."""

    decision: Decision
    ranking: Ranking | None = None
    #: None unless `auto` took one.
    taken: RankedLayout | None = None
    #: Names a layout that is clearly faster than the plan's.
    advice: str = ""


def choose_layout(planner: MemoryPlanner, may_change: bool, batching: Batching) -> SpeedChoice | None:
    """None on a machine that does not name its device."""
    if planner.job.machine.device_name is None:
        return None
    case = {"speed": "unknown", "asked": "auto" if may_change else "named", "allowed_layouts": "none"}
    try:
        hardware, notes = hardware_of_plan(planner.job)
        ranking = rank_layouts(planner, hardware, batching)
    except ConfigurationError as unknown:
        row = SPEED.find(case)
        return SpeedChoice(Decision(SPEED.name, row.id, AS_PLANNED, f"{row.reason} {unknown.problem} {unknown.fix}"))
    ranking = ranking._replace(notes=(*notes, *ranking.notes))
    if planner.job.world_size == 1:  # It starts without the process group that another strategy would need.
        rows = (each._replace(allowed=each.allowed and each.layout.strategy is planner.spec) for each in ranking.rows)
        ranking = ranking._replace(rows=tuple(rows))
    allowed = [each for each in ranking.rows if each.allowed]
    taken = simplest_of_the_fastest(allowed) if allowed else None
    standing = "none" if taken is None else "fastest_is_simplest" if taken is allowed[0] else "simpler_ties"
    row = SPEED.find({**case, "speed": "known", "allowed_layouts": standing})
    if taken is None or row.outcome == AS_PLANNED:
        planned = ranking.find(planner.spec, planner.job.degrees, ranking.batching.batch_size)
        advice = _advice(ranking, planned, planner, may_change)
        return SpeedChoice(Decision(SPEED.name, row.id, AS_PLANNED, row.reason), ranking, None, advice)
    reason = f"{row.reason} It is {taken.flags}, at about {taken.speed.rate_text} {ranking.unit} a second."
    if (behind := 1 - taken.speed.tokens_per_second / allowed[0].speed.tokens_per_second) >= 0.005:
        reason += f" That is {behind:.0%} below the fastest, and up to {allowed[0].margin:.0%} is a tie."
    decision = Decision(SPEED.name, row.id, taken.flags, reason)
    return SpeedChoice(decision, ranking, taken, _advice(ranking, taken, planner, may_change))


def simplest_of_the_fastest(rows: Sequence[RankedLayout]) -> RankedLayout:
    """The simplest layout that ties with the first."""
    return min((each for each in rows if each.ties_with(rows[0])), key=lambda each: each.complexity)


def _advice(ranking: Ranking, running: RankedLayout | None, planner: MemoryPlanner, may_change: bool) -> str:
    if not ranking.rows or (running and running.ties_with(ranking.rows[0])):
        return ""
    best, batching, job = simplest_of_the_fastest(ranking.rows), ranking.batching, planner.job
    outcome = "fit"
    if running:
        outcome = f"be about {best.speed.tokens_per_second / running.speed.tokens_per_second - 1:.0%} faster"
    advice = f"With the same {ranking.samples:,} samples in a step, {best.flags} would {outcome}."
    advice = f"{advice} {batching.rounding_for(best.layout.accumulation)}".strip()
    changes_a_named_degree = not job.given.isdisjoint(best.layout.degrees.changes_from(job.degrees))
    needs_a_group = job.world_size == 1 and best.layout.strategy is not planner.spec
    if not may_change or best.allowed or changes_a_named_degree or needs_a_group:
        return advice
    if batching.global_batch_size is None:
        instead = ", in place of accumulate_grad_batches" * (batching.accumulation > 1)
        return f"{advice} auto may take such a layout only under global_batch_size={ranking.samples}{instead}."
    return f"{advice} {batching.reason}".strip()
