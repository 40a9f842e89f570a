"""Checks that a rank's real model fits its real device, and chooses its layout, before any of it is placed there."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._compat.torch import is_out_of_memory
from ..distributed.collectives import Collectives
from ..errors import ConfigurationError
from ..selection.catalog import STRATEGIES, StrategySpec
from ..selection.degrees import check_shape
from ..selection.memory.choice import decide_memory, out_of_memory_advice
from ..selection.memory.optimizers import NO_COST
from ..selection.memory.planner import MemoryPlanner
from ..selection.outcomes import MemoryDecision
from ..selection.plan import Plan
from ..selection.speed.layouts import Batching
from ..strategies.common.checks import is_sharded
from .modules import ModuleDescription


def memory_of(plan: Plan, device: torch.device) -> int | None:
    """What this process may use of its device. A CPU has a limit only where the machine was described with one."""
    if plan.machine.device_memory or device.type != "cuda":
        return plan.machine.memory_limit(plan.accelerator)
    fraction = torch.cuda.get_per_process_memory_fraction(device)
    return int(torch.cuda.get_device_properties(device).total_memory * fraction)


def chosen_batch_size(plan: Plan) -> int | None:
    """The micro-batch that `auto` took in place of the loader's, if it did."""
    if not (plan.memory and (layout := plan.memory.layout) and (ranking := plan.memory.ranking)):
        return None
    return None if layout.batch_size == ranking.batching.batch_size else layout.batch_size


class MemoryCheck:
    """The memory stage as the ranks run it. `loop` is None for a hand-written loop, whose strategy never changes."""

    def __init__(
        self,
        plan: Plan,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        loop: Mapping[str, Any] | None,
        batching: Batching | None = None,
    ) -> None:
        self._plan, self._module, self._optimizers, self._batching = plan, module, optimizers, batching
        self._accumulates = (loop or {}).get("accumulate_grad_batches", 1) > 1
        self._may_change = loop is not None and "strategy" not in plan.given and not is_sharded(module)
        self._limit: int | None = None

    def agree(self, ranks: Sequence[tuple[int | None, int | None]], collectives: Collectives) -> MemoryDecision | None:
        """`ranks` has each rank's memory, and its node's number of ranks. Rank 0 decides for the smallest device."""
        self._check_shapes()
        self._limit = min((limit for limit, _ in ranks if limit), default=None)
        if self._limit is None:
            return None
        outcome: MemoryDecision | Exception | None = None
        if collectives.rank == 0:
            try:
                outcome = self._decide(equal_nodes=len({local for _, local in ranks}) == 1)
            except ConfigurationError as refusal:
                outcome = ConfigurationError(refusal.problem, refusal.fix)
        outcome = collectives.broadcast_object(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        if outcome and collectives.rank == 0:
            final = self._plan.for_memory(outcome)
            before, after = ((one.strategy, one.options, one.degrees) for one in (self._plan, final))
            if before != after or chosen_batch_size(final) or outcome.advice:
                print(final.summary(), file=sys.stderr, flush=True)
            if outcome.warning:
                warnings.warn(outcome.warning, stacklevel=1)
        return outcome

    def explain(self, failure: BaseException, plan: Plan) -> None:
        """Ends an out-of-memory error's message with advice. The error keeps its type and its traceback."""
        if is_out_of_memory(failure):
            planner = self._planner(plan.outcomes.final_strategy(plan.memory), plan, None)
            message = str(failure).rstrip().rstrip(".") or "Out of memory"
            # On the same line, since the report of a failed job ends with the first line of its error.
            failure.args = (f"{message}. {out_of_memory_advice(planner)}",)

    def _check_shapes(self) -> None:
        """For a model that was not known before the ranks started."""
        if (degrees := self._plan.degrees).ranks > 1:
            from .splitting import SplitPlans

            model = SplitPlans(self._module, self._plan.options).splittable()
            for shape in model.shapes:
                check_shape(shape, model.must_divide(degrees), name=model.name)

    def _decide(self, equal_nodes: bool) -> MemoryDecision | None:
        plan, trains = self._plan, bool(self._optimizers)
        # Each fit chooses anew, from where the strategy table left off. An evaluation starts from the last choice.
        strategy = plan.outcomes.final_strategy(None if self._may_change and trains else plan.memory)
        job = plan if equal_nodes else replace(plan, local_world_size=None)
        batch = getattr(self._module, "example_batch", None) if trains and not is_sharded(self._module) else None
        planner = self._planner(strategy, job, batch)
        # A named strategy is not ranked: that would run its step again, and send its options to the other ranks.
        batching = self._batching if self._may_change and batch is not None else None
        memory = decide_memory(planner, self._may_change, batching)
        if not (trains or memory.decision.row != "fits" or memory.warning):
            return None  # An evaluation that fits goes on under the last fit's plan.
        if plan.memory and (earlier := plan.memory.layout) and not (trains and self._may_change):
            # The loaders, and a model that was left sharded, are laid out for that fit's degrees.
            moves = memory.chosen and memory.chosen != planner.planned_name
            return memory._replace(
                layout=earlier._replace(strategy=STRATEGIES[str(memory.chosen)] if moves else strategy)
            )
        return memory

    def _planner(self, strategy: StrategySpec, job: Plan, batch: object) -> MemoryPlanner:
        first = next(iter(self._optimizers), None)
        model = ModuleDescription(self._module, first, batch, self._plan.options, self._optimizers[1:])
        if first is None:
            model.weights = [weight._replace(trained=False, cost=NO_COST) for weight in model.weights]
        return MemoryPlanner(strategy, job, model, self._limit, self._accumulates)
