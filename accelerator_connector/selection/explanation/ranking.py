"""The ranking of layouts, as the rows that an explanation shows of it."""

from typing import NamedTuple

from ..._utils.text import counted
from ..memory.model import size_text
from ..outcomes import PlanFields
from ..speed.layouts import RankedLayout, Ranking


class ShownLayout(NamedTuple):
    """One row of the table."""

    #: 1 is the fastest.
    place: int
    row: RankedLayout
    #: "plan", or "advice" for one that `auto` may not take.
    mark: str

    @property
    def error(self) -> str:
        return f"{self.row.speed.error:.0%}"


class RankingTable(NamedTuple):
    """The table's data, which is laid out as text here and as HTML by `cli.page`."""

    ranking: Ranking
    #: None if the plan's layout does not fit, or if there is no plan.
    planned: RankedLayout | None

    @classmethod
    def of(cls, plan: PlanFields) -> "RankingTable":
        """For a plan whose speed is known."""
        assert plan.memory and plan.memory.ranking
        ranking = plan.memory.ranking
        size = (plan.memory.layout or ranking.batching).batch_size
        return cls(ranking, ranking.find(plan.outcomes.final_strategy(plan.memory), plan.degrees, size))

    @property
    def title(self) -> str:
        return f"Layouts that fit, for {counted(self.ranking.samples, 'sample')} in a step"

    def shown(self, most: int) -> list[ShownLayout]:
        """The top of the shortlist, and wherever they stand: the plan, and the fastest that `auto` may take."""
        first_allowed = next((row for row in self.ranking.rows if row.allowed), None)
        kept = {id(row) for row in (*self.ranking.shortlist()[:most], self.planned, first_allowed)}
        return [
            ShownLayout(place, row, "plan" if row is self.planned else "" if row.allowed else "advice")
            for place, row in enumerate(self.ranking.rows, 1)
            if id(row) in kept
        ]

    def notes(self, shown: list[ShownLayout]) -> list[str]:
        rows = self.ranking.rows
        if not rows:
            return ["None fits.", *self.ranking.notes]
        notes = ["About half of real jobs miss the estimate by more than its error. The tune command measures."]
        if len(shown) < len(rows):
            notes.append(f"{len(shown)} of {len(rows):,} are shown; higher degrees only where they beat lower ones.")
        if any(each.mark == "advice" for each in shown):
            notes.append("Advice is what auto may not take here. It has the same samples in a step.")
        assumed = [note for each in shown for note in each.row.speed.notes]
        return list(dict.fromkeys([*notes, *self.ranking.notes, *assumed]))

    def rows(self, most: int = 5) -> list[tuple[str, ...]]:
        """Cells for `render.columns`."""
        shown = self.shown(most)
        digits = max((len(each.row.speed.rate_text) for each in shown), default=0)
        rows = [
            (
                f"{each.place:>2}",
                f"{each.row.speed.rate_text:>{digits}} +/-{each.error}",
                f"{size_text(each.row.memory.peak):>7}",
                f"{each.mark:6}",
                each.row.flags,
            )
            for each in shown
        ]
        header = [("", f"{self.ranking.unit}/s", "memory", "", "flags")] if rows else []
        return [*header, *rows, *((note,) for note in self.notes(shown))]

    def to_dict(self) -> dict[str, object]:
        """Every row, with its strategy's options as they are."""
        layouts = [
            {
                "flags": row.flags,
                "strategy": row.layout.strategy.name,
                "options": row.layout.strategy.options,
                "tensor_parallel": row.layout.degrees.tensor,
                "context_parallel": row.layout.degrees.context,
                "batch_size": row.layout.batch_size,
                "accumulate_grad_batches": row.layout.accumulation,
                "memory": row.memory.peak,
                "tokens_per_second": row.speed.tokens_per_second,
                "step_seconds": row.speed.step_seconds,
                "error": row.speed.error,
                "allowed": row.allowed,
                "planned": row is self.planned,
            }
            for row in self.ranking.rows
        ]
        ranking = self.ranking
        return {"samples": ranking.samples, "unit": ranking.unit, "layouts": layouts, "notes": ranking.notes}
