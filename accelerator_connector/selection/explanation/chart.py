"""The memory chart: a bar for each strategy, against the device's limit."""

from typing import NamedTuple

from ..memory.estimate import MemoryEstimate
from ..memory.model import size_text
from ..memory.planner import MemoryPlanner
from ..outcomes import MemoryDecision
from .render import WIDTH

#: The parts of a bar, each with the letter that draws it.
PARTS = {"parameters": "P", "gradients": "G", "optimizer": "O", "the rest": "+"}
# The strategies that get a bar beside ddp and those that `auto` may move to.
_ZERO = ("deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3")
_OFFLOADING = ("fsdp_cpu_offload", "deepspeed_stage_3_offload")
# Longer bars are cut off, or those near the limit could not be told apart.
_LIMITS_IN_VIEW = 2
_NO_LIMIT = "Give --machine memory=SIZE for a limit."


class ChartBar(NamedTuple):
    """One strategy's estimate, and whether it fits."""

    name: str
    estimate: MemoryEstimate
    #: "fits", "tight" (only without the headroom) or "too big". Empty where the limit is not known.
    fit: str
    planned: bool

    @property
    def parts(self) -> dict[str, int]:
        estimate = self.estimate
        sizes = (estimate.parameters, estimate.gradients, estimate.optimizer, estimate.peak - estimate.model_states)
        return dict(zip(PARTS, sizes, strict=True))


class Chart(NamedTuple):
    """The chart's data, which is drawn as text here and as HTML by `cli.page`."""

    model: str
    limit: int | None
    headroom: float
    bars: list[ChartBar]
    notes: list[str]

    @classmethod
    def of(cls, planner: MemoryPlanner, memory: MemoryDecision | None) -> "Chart":
        """`memory` is None if nothing fitted."""
        names = ["ddp", *planner.sharding_strategies(), *_ZERO] if planner.job.world_size > 1 else []
        names += _OFFLOADING if planner.job.accelerator != "cpu" else ()
        estimates = {} if planner.planned_name in names else {planner.planned_name: planner.planned}
        estimates.update({name: planner.estimate(name) for name in names if planner.allows(name)})
        chosen = memory and memory.decision.outcome
        if memory and memory.layout:  # The other bars are for the degrees and the batch that were given.
            chosen = memory.chosen if estimates.get(memory.chosen or "") == memory.estimate else "the plan's layout"
        if memory and chosen:
            estimates[chosen] = memory.estimate
        bars = [ChartBar(name, each, _fit(planner, each), name == chosen) for name, each in estimates.items()]
        notes = list(planner.planned.notes)
        quoted = chosen or planner.planned_name
        if (activations := estimates.get(quoted, planner.planned).activations) is not None:
            notes.append(f"Activations take {size_text(activations)} under {quoted}.")
        for name, estimate in estimates.items():
            if estimate.offloaded:
                notes.append(f"{name} also needs {size_text(estimate.offloaded)} of host memory for each rank.")
        return cls(str(planner.model), planner.limit, planner.headroom, bars, notes)

    @property
    def title(self) -> str:
        return f"Peak memory on each rank for {self.model}"

    @property
    def span(self) -> float:
        """The bytes that the full width stands for."""
        most = max(bar.estimate.peak for bar in self.bars)
        return min(max(most, self.limit * 1.1), self.limit * _LIMITS_IN_VIEW) if self.limit else most or 1

    def to_dict(self) -> dict[str, object]:
        strategies = {}
        for name, estimate, fit, _ in self.bars:
            strategies[name] = {**vars(estimate), "model_states": estimate.model_states, "fit": fit or None}
        return {"model": self.model, "limit": self.limit, "headroom": self.headroom, "strategies": strategies}

    def as_text(self) -> str:
        names = max(len(bar.name) for bar in self.bars)
        width = max(WIDTH - names - len("    999.9 GB   too big  <- plan") - 2, 20)
        at_limit = round(self.limit / self.span * width) if self.limit else None
        lines = [self.title]
        if self.limit and at_limit:
            lines.append(f"  {'':{names}}  {f'limit {size_text(self.limit)} ':>{at_limit}}|")
        for bar in self.bars:
            drawn = _drawn(bar, self.span, width)
            drawn = drawn if at_limit is None else f"{drawn[:at_limit]}|{drawn[at_limit:]}"
            figures = f"{size_text(bar.estimate.peak):>8}  {bar.fit:7}{'  <- plan' if bar.planned else ''}"
            lines.append(f"  {bar.name:{names}}  {drawn}  {figures}".rstrip())
        legend = ", ".join(f"{letter} {part}" for part, letter in PARTS.items())
        hint = f"To fit is to leave {self.headroom:.0%} free." if self.limit else _NO_LIMIT
        return "\n".join([*lines, "", *(f"  {line}" for line in (f"{legend}. {hint}", *self.notes))])


def _fit(planner: MemoryPlanner, estimate: MemoryEstimate) -> str:
    if planner.limit is None or planner.budget is None:
        return ""
    return "fits" if estimate.peak <= planner.budget else "tight" if estimate.peak <= planner.limit else "too big"


def _drawn(bar: ChartBar, span: float, width: int) -> str:
    drawn, so_far = "", 0
    for part, size in bar.parts.items():
        so_far += size
        drawn = drawn.ljust(min(round(so_far / span * width), width + 1), PARTS[part])
    return f"{drawn[: width - 1]}>" if len(drawn) > width else (drawn or ".").ljust(width)
