"""Follows a fit on one rank, and says where its time goes: now and then while it runs, and at its end."""

import socket
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from time import monotonic

from ..._compat.torch_waits import reporting_waits
from ...selection.catalog import FAMILIES
from ..data.distributor import MicroBatch
from ..loops.context import LoopContext
from .report import FitTiming, compare, problems
from .tally import PARTS, RankFigures, StepTally
from .timer import COMPUTING, DATA, OTHER, GPUStepTimer, StepTimer

#: The first steps of a fit compile, allocate memory and start the loader's workers.
WARM_UP_STEPS = 3
#: While a fit runs, the ranks are compared over each period of this many seconds. Every so many also get a line.
PERIOD_SECONDS, _PERIODS_A_LINE = 30.0, 20
#: Short steps are added up many at a time, which costs far less than one between each two.
_TALLIES_A_PERIOD = 1000


class TimingReporter:
    """The loop reads its batches through `rounds`, and calls `end_round`. Nothing here waits for a rank."""

    def __init__(self, context: LoopContext) -> None:
        self._context, self._state, rank = context, context.state, context.rank
        self._on_gpu = rank.device.type == "cuda"
        self._timer = GPUStepTimer(rank.device) if self._on_gpu else StepTimer()
        self._identity = (socket.gethostname(), str(rank.device), rank.shard[0])
        self._fit, self._period = StepTally(), StepTally()
        self._began = self._period_began = self._next_tally = monotonic()
        #: The running step so far, and the steady steps before it, of which a GPU may time only some.
        self._samples, self._is_even, self._steps = 0, True, 0
        self._warm_up = WARM_UP_STEPS
        self._saved = self._state.latest_checkpoints
        #: On rank 0: each rank's figures of its latest period, until all have come.
        self._inbox = rank.job.notes_from_ranks()
        self._size, self._periods = rank.collectives.size, 0
        self._told: set[object] = set()

    def timing_waits(self) -> AbstractContextManager[None]:
        """A context in which the time spent waiting for other ranks is told from this rank's own."""
        if self._size == 1:
            return nullcontext()
        collectives = self._context.rank.collectives
        return reporting_waits(self._timer, self._on_gpu, (type(collectives), collectives.waiting_methods))

    def rounds(self, micro_batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        """An epoch's micro-batches, with the time to get each counted as waiting for data."""
        switch, state = self._timer.switch, self._state
        switch(DATA)
        for micro_batch in micro_batches:
            switch(COMPUTING)
            self._saved = state.latest_checkpoints
            yield micro_batch
            switch(DATA)
        self._timer.drop_step()

    def end_round(self, micro_batch: MicroBatch) -> None:
        self._timer.switch(OTHER)
        self._samples += micro_batch.size
        if micro_batch.has_empty_shard:
            self._is_even = False
        if self._saved is not self._state.latest_checkpoints:  # A hook has saved within this step.
            self._warm_up = self._warm_up or 1
        if not micro_batch.closes_window:
            return
        if self._warm_up:
            self._warm_up -= 1
            self._timer.drop_step()
        else:
            self._steps += 1
            self._timer.end_step(self._samples, self._is_even)
        self._samples, self._is_even = 0, True
        if monotonic() >= self._next_tally:
            self._tally()
            if len(self._inbox) == self._size:
                self._report_period()

    def _tally(self) -> None:
        for step in self._timer.timed:
            self._fit.add(*step)
            self._period.add(*step)
        self._timer.timed.clear()
        self._next_tally = monotonic() + PERIOD_SECONDS / _TALLIES_A_PERIOD
        if monotonic() - self._period_began >= PERIOD_SECONDS and self._period.steps >= 2 * PARTS:
            self._context.rank.job.send_note(self._period.figures(*self._identity))
            self._period, self._period_began = StepTally(), monotonic()

    def _report_period(self) -> None:
        ranks = [RankFigures(*self._inbox.pop(rank)) for rank in range(self._size)]
        if (timing := self._compare(ranks, self._other_share())) is None:
            return
        if not self._periods % _PERIODS_A_LINE:
            self._context.progress.print(f"timing  {timing}")
        self._periods += 1
        for key, text in problems(timing, ranks[0].steps).items():
            if key not in self._told:
                self._told.add(key)
                warnings.warn(text, stacklevel=1)

    def _other_share(self) -> float:
        in_steps = self._fit.seconds * self._steps / max(self._fit.steps, 1)
        return max(1 - in_steps / (monotonic() - self._began), 0.0)

    def _compare(self, ranks: Sequence[RankFigures], other_share: float) -> FitTiming | None:
        is_pipeline = FAMILIES[self._context.rank.plan.family].point_to_point
        return compare(ranks, other_share, do_same_work=not is_pipeline)

    def own_figures(self) -> tuple[RankFigures, float]:
        """Of the whole fit so far, for a gather that the ranks make anyway. It is called between steps."""
        self._timer.drop_step()
        self._tally()
        return self._fit.figures(*self._identity), self._other_share()

    def update(self, gathered: Sequence[tuple[RankFigures, float]]) -> None:
        self._state.fit_timing = self._compare([figures for figures, _ in gathered], gathered[0][1])

    def report_fit(self) -> None:
        if (timing := self._state.fit_timing) is not None and self._context.rank.is_global_zero:
            self._context.progress.print(f"timing  {timing}")
            for text in problems(timing, self._steps).values():
                warnings.warn(text, stacklevel=1)
