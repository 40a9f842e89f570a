"""The result of resolving: what runs, where, and why. Its fields are in outcomes.py."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .explanation import render
from .outcomes import Decision, MemoryDecision, PlanFields
from .rules import NOTEWORTHY

_JSON_FIELDS = (
    "strategy launcher accelerator device environment global_rank local_rank node_rank world_size num_nodes "
    "main_address main_port precision master_weights sync_batchnorm timeout local_world_size devices options "
    "tensor_parallel context_parallel mesh"
)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Plan(PlanFields):
    """One rank's view of a job. Before we start local ranks, it is that of the node's first rank."""

    def for_memory(self, memory: MemoryDecision | None) -> "Plan":
        """The plan that the same job gets with this memory decision in place of any earlier one."""
        earlier, strategy = self.outcomes, self.outcomes.final_strategy(memory)
        degrees = memory.layout.degrees if memory and memory.layout else earlier.degrees
        later = filter(None, (memory.decision, memory.speed)) if memory else ()
        plan = object.__new__(type(self))  # `replace` would take a twentieth of a whole `resolve`.
        vars(plan).update(
            vars(self),
            tensor_parallel=degrees.tensor,
            context_parallel=degrees.context,
            strategy=strategy.name,
            family=strategy.family,
            options=dict(strategy.options),
            decisions=(*earlier.decisions, *later),
            warnings=(*earlier.warnings, memory.warning) if memory and memory.warning else earlier.warnings,
            memory=memory,
        )
        return plan

    def for_local_rank(self, local_rank: int) -> "Plan":
        """The plan of another rank that this node starts."""
        global_rank = self.global_rank - self.local_rank + local_rank
        return replace(self, local_rank=local_rank, global_rank=global_rank, device=self.devices[local_rank])

    @property
    def interactive(self) -> bool:
        """Whether the job starts from a notebook or a prompt."""
        return self.script == "notebook"

    def decision(self, table: str) -> Decision:
        """The row that matched in one table."""
        return next(step for step in self.decisions if step.table == table)

    def explain(self) -> str:
        """Each value with its source, the rows that matched and why, and where every rank runs."""
        blocks = ["\n".join([title, *render.columns(rows, indent="  ")]) for title, rows in render.sections(self)]
        return "\n\n".join([render.headline(self), *blocks])

    def summary(self) -> str:
        """The plan in a line, and a second one if something deserves a note."""
        details = f"precision {self.precision}, launcher {self.launcher}, environment {self.environment}"
        for axis, degree in self.degrees._asdict().items():
            details += f", {axis} groups {render.groups_text(self, axis)}" if degree > 1 else ""
        notes = [*(step.reason for step in self.decisions if step.row in NOTEWORTHY), *self.all_notes]
        return "\n".join(filter(None, [f"{render.headline(self)}, {details}", " ".join(notes)]))

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON-safe values. How the flags were spelled makes no difference to it."""
        values = {name: json_safe(getattr(self, name)) for name in _JSON_FIELDS.split()}
        decisions = [step._asdict() for step in self.decisions]
        if self.memory and self.memory.ranking:
            from .explanation.ranking import RankingTable

            values["ranking"] = json_safe(RankingTable.of(self).to_dict())
        return {**values, "decisions": decisions, "notes": list(self.all_notes), "warnings": list(self.warnings)}

    def _repr_html_(self) -> str:
        return render.as_html(self)


def json_safe(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(json_safe(item)) for item in value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return getattr(value, "__qualname__", None) or str(value)
