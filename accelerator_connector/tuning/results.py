"""What the trials showed, and the layout to use."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import hypot, sqrt
from statistics import median, quantiles, stdev
from typing import Any, Literal

from .messages import Candidate

#: A layout ties with the fastest within twice the error of their ratio, kept between these shares.
_NARROWEST_TIE, _WIDEST_TIE = 0.02, 0.05
#: The standard error of a median of n normal values is this many interquartile ranges, over the root of n.
_MEDIAN_ERROR = 0.93
#: Two runs of one layout can differ by this ratio, however steady each one's steps are.
_CLOSE = 1.25

TrialStatus = Literal["timed", "out of memory", "refused", "failed", "timed out", "too short", "interrupted"]


@dataclass(frozen=True)
class TrialResult:
    """How one layout fared."""

    candidate: Candidate
    status: TrialStatus
    reason: str = ""
    #: Each timed step, on the slowest rank.
    steps: Sequence[float] = ()
    #: The most that torch allocated on any GPU.
    memory: int | None = None
    #: The script's traceback, or else the end of what it printed.
    output: str = ""
    #: Each run's median step, if the layout ran more than once.
    repeats: tuple[float, ...] = ()

    @property
    def runs(self) -> tuple[float, ...]:
        return self.repeats or (median(self.steps),)

    @property
    def seconds(self) -> float:
        return median(self.runs)

    def with_run(self, again: "TrialResult") -> "TrialResult":
        return replace(self, steps=[*self.steps, *again.steps], repeats=(*self.runs, *again.runs))

    @property
    def error(self) -> float:
        """The standard error of `seconds`, as a share of it: that from the steps, or from the runs if larger."""
        low, _, high = quantiles(self.steps, method="inclusive")
        of_runs = stdev(self.repeats) / sqrt(len(self.repeats)) if self.repeats else 0
        return max(_MEDIAN_ERROR * (high - low) / sqrt(len(self.steps)), of_runs) / self.seconds

    def noise_beside(self, other: "TrialResult") -> float:
        """Twice the standard error of the two times' ratio."""
        return 2 * hypot(self.error, other.error)

    def ties_with(self, fastest: "TrialResult") -> bool:
        margin = min(max(self.noise_beside(fastest), _NARROWEST_TIE), _WIDEST_TIE)
        return self.seconds <= fastest.seconds * (1 + margin)


@dataclass
class Tuning:
    """All that is known so far."""

    #: The flags of `run` that the trials had.
    flags: dict[str, Any]
    results: list[TrialResult] = field(default_factory=list)
    #: The ranked layouts, in the order in which they are tried.
    candidates: list[Candidate] = field(default_factory=list)
    #: The ranks and their precision, in words.
    job: str = ""
    #: The samples in a step.
    samples: int | None = None
    #: Why the batch size or the degrees may not vary, although there is a `global_batch_size`.
    fixed: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def timed(self) -> list[TrialResult]:
        """The fastest first."""
        return sorted((result for result in self.results if result.steps), key=lambda result: result.seconds)

    @property
    def tied(self) -> list[TrialResult]:
        return [result for result in self.timed if result.ties_with(self.timed[0])]

    @property
    def pick(self) -> TrialResult | None:
        """The simplest of those that tie with the fastest."""
        return min(self.tied, key=lambda result: tuple(result.candidate.complexity), default=None)

    @property
    def is_noisy(self) -> bool:
        """Whether the errors leave room for another layout to beat the pick by more than a tie."""
        if (pick := self.pick) is None:
            return False
        others = (one for one in self.timed if one is not pick)
        return any(pick.seconds / one.seconds * (1 + one.noise_beside(pick)) > 1 + _WIDEST_TIE for one in others)

    def to_repeat(self, runs: int) -> list[TrialResult]:
        """The layouts that are close to the fastest, unless their `runs` runs so far have settled the pick."""
        close = [one for one in self.timed if min(one.runs) <= _CLOSE * self.timed[0].seconds]
        is_open = len(close) > 1 and (runs == 1 or self.is_noisy)
        return close if is_open else []

    @property
    def advice(self) -> Candidate | None:
        """A layout that may not be picked, and is predicted to beat all that may by a tenth or more."""
        first = next(iter(self.candidates), None)
        allowed = [one.predicted_seconds for one in self.candidates if one.allowed and one.predicted_seconds]
        is_faster = first and first.predicted_seconds and first.predicted_seconds * 1.1 < min(allowed, default=1e99)
        return first if first and is_faster and not first.allowed else None
