"""One rank's part in a trial: it times the optimizer's steps, and never returns to the script after the last."""

import gc
import os
import threading
import traceback
from collections.abc import Iterator
from math import ceil
from statistics import median
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...launchers.process.lifetime import abort, flush_output
from ...launchers.supervisor.rank_process import report_error
from ...selection.speed.layouts import Batching
from ...training.data.loader import DistributedLoader
from ...training.rank import LiveRank
from ...training.steps.optimizer_step import OptimizerStep
from ..messages import FEWEST_STEPS, WARM_UP_STEPS, TrialRequest, send
from .clock import StepClock
from .methods import around
from .ranking import ScriptLayout, rank_candidates
from .skeleton import Skeleton, skeleton_of

#: How many steps a trial may take to fill its seconds.
_MOST_STEPS = 200


class TrialRank:
    """What is known of the script so far, and the times of its steps."""

    def __init__(self, request: TrialRequest, events: int) -> None:
        self.request, self._events = request, events
        self._is_first = os.environ["RANK"] == "0"
        #: The flags that the script gave the connector that trains, by their canonical names.
        self.script_flags: dict[str, Any] | None = None
        #: The first model that was set up to train, as it was before that. Only in a trial that ranks layouts.
        self.skeleton: Skeleton | None = None
        self.rank: LiveRank | None = None
        self._timed: OptimizerStep | None = None
        self.clock = StepClock(torch.device("cpu"))
        #: The steps to time, once the first have shown how long they take.
        self._steps: int | None = None

    def tell(self, topic: str, **fields: Any) -> None:
        if self._is_first:
            send(self._events, topic, **fields)

    def end(self, topic: str, **fields: Any) -> NoReturn:
        """Sends the last event, and waits to be killed. No `finally` block or exit handler of the script runs."""
        flush_output()
        self.tell(topic, **fields)
        while True:
            threading.Event().wait()

    def fail(self, error: BaseException) -> NoReturn:
        if isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128:  # A stop signal.
            abort(error.code)
        traceback.print_exception(error)
        report_error(error)
        abort(1)

    def count_steps(self) -> None:
        @around(LiveRank, "choose_layout")
        def set_up(original: Any, rank: LiveRank, module: Any, optimizers: Any, *args: Any, **options: Any) -> Any:
            if optimizers and self.rank is None:
                self.rank, self.clock = rank, StepClock(rank.device)
                self.tell("setup")  # It counts as progress.
                self.skeleton = skeleton_of(module, optimizers) if self.request.ranks_layouts else None
            return original(rank, module, optimizers, *args, **options)

        @around(OptimizerStep, "run")
        def run_step(original: Any, step: OptimizerStep, *args: Any, **options: Any) -> Any:
            stepped = original(step, *args, **options)
            self._timed = self._timed or step  # With several optimizers, a step lasts until the first one's next.
            if step is self._timed:
                self._end_step()
            return stepped

        @around(DistributedLoader, "epoch")
        def run_pass(original: Any, *args: Any, **options: Any) -> Iterator[Any]:
            """Validation, and the work at an epoch's end, belong to no step."""
            self.clock.restart()
            try:
                yield from original(*args, **options)
            finally:
                self.clock.restart()

        def refuse_other_loops(*_: object) -> None:
            if self.script_flags is None:
                reason = "The script trains without accelerator_connector's Trainer or Runtime, so it has no layout"
                self.end("refused", reason=f"{reason} to vary. Train with one of them.")

        register_optimizer_step_pre_hook(refuse_other_loops)

    def rank_layouts(self, batch: Any, batching: Batching, running: tuple[int, int]) -> None:
        """On every rank, before the first step ends. `running` is this trial's micro-batch and accumulation."""
        skeleton, self.skeleton = self.skeleton, None
        if skeleton is None or self.rank is None:
            return
        own = ScriptLayout(self.script_flags or {}, batching, None if self.request.candidate else running)
        if fields := rank_candidates(self.rank, skeleton, batch, own):
            self.tell("ranking", **fields)
        del skeleton
        gc.collect()
        self.rank.job.named_barrier("the ranking of the layouts")

    def _end_step(self) -> None:
        assert self.rank is not None
        clock, device = self.clock, self.rank.device
        clock.end_step()
        if device.type == "cuda" and clock.steps_taken == 1:  # Measuring the device has taken memory too.
            torch.cuda.reset_peak_memory_stats(device)
        timed, least = len(clock.seconds), self.request.steps
        if self._steps is None and timed >= least:
            filling = min(ceil(self.request.seconds / median(clock.seconds)), _MOST_STEPS)
            self._steps = max(least, self.rank.collectives.broadcast_object(filling))
            clock.restart()
        number, steps = min(clock.steps_taken, WARM_UP_STEPS) + timed, self._steps or least
        self.tell("step", number=number, total=WARM_UP_STEPS + steps, taken=clock.steps_taken)
        if timed >= steps:
            self.finish()

    def finish(self) -> NoReturn:
        """On every rank, once the steps are taken or the script's loop has ended."""
        seconds = self.clock.seconds
        if self.rank is None or len(seconds) < FEWEST_STEPS:
            self.end("ended", status=0, reason="")
        device = self.rank.device
        memory = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
        all_seconds, memories = zip(*self.rank.collectives.all_gather_object((seconds, memory)), strict=True)
        slowest, samples = max(all_seconds, key=median), self.clock.full_size.samples
        self.end("timed", seconds=slowest, samples=samples, memory=memory and max(memories))
