"""Compares the ranks' figures, and puts the result into words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..._utils.text import abridged
from .tally import Pace, RankFigures

#: A rank is slow if it holds the others up for this share of a step.
_SLOW_SHARE = 0.15
#: The share of waiting for data that gets a warning.
_LARGE_DATA_SHARE = 0.25
#: Less is not worth a word: the seconds lost in a step, and in all that were timed.
_LEAST_IN_A_STEP, _LEAST_IN_ALL = 0.002, 0.3
_DATA_ADVICE = (
    "Give the DataLoader more num_workers and persistent_workers=True, move the data to a faster disk, "
    "or prepare the samples beforehand."
)
_ADVICE = {
    "data": "Look at its loader, its part of the data, and the disk or network that it reads from.",
    "computing": "Look for other processes on its device or cores, throttling, larger batches, or a hook that does "
    "more there.",
}


@dataclass(frozen=True)
class SlowRank:
    """A rank that the others steadily wait for."""

    rank: int
    host: str
    device: str
    #: How much longer than a typical rank it takes in a step.
    extra_seconds: float
    cause: Literal["data", "computing"]


@dataclass(frozen=True)
class FitTiming:
    """Where a fit's time went. The first three are of its steady steps."""

    samples_per_second: float
    step_seconds: float
    #: The share of a step that the rank with the slowest loader waits for it, from 0 to 1.
    data_share: float
    #: The share of the time since training began that went to warm-up, validation, saves, logging and epochs' hooks.
    other_share: float
    #: The slowest first.
    slow_ranks: tuple[SlowRank, ...]

    def __str__(self) -> str:
        rate = f"{self.samples_per_second:,.0f}" if self.samples_per_second >= 100 else f"{self.samples_per_second:.3g}"
        parts = [f"{rate} samples/s", f"{_duration(self.step_seconds)} a step"]
        parts.append(f"{self.data_share:.0%} of it waiting for data")
        parts.append(f"{self.other_share:.0%} of the time in warm-up, validation, saves and logging")
        if self.slow_ranks:
            parts.append(f"slow: {abridged((f'rank {one.rank}' for one in self.slow_ranks), 3)}")
        return ", ".join(parts)


def compare(ranks: Sequence[RankFigures], other_share: float, do_same_work: bool) -> FitTiming | None:
    """None until every rank has timed a step."""
    if not all(one.seconds for one in ranks):
        return None
    samples_by_shard = {one.shard: one.samples / one.steps for one in reversed(ranks)}
    step_seconds = ranks[0].seconds / ranks[0].steps
    return FitTiming(
        samples_per_second=sum(samples_by_shard.values()) / step_seconds,
        step_seconds=step_seconds,
        data_share=max(one.data_seconds / one.seconds for one in ranks),
        other_share=other_share,
        slow_ranks=_slow_ranks(ranks) if do_same_work and all(one.pace for one in ranks) else (),
    )


def _slow_ranks(ranks: Sequence[RankFigures]) -> tuple[SlowRank, ...]:
    """Every rank's step takes equally long. A slow one works for longer in nearly every part, and waits for less."""
    paces = [Pace(*one.pace) for one in ranks]
    typical = sorted(paces, key=lambda pace: pace.data + pace.computing)[(len(paces) - 1) // 2]
    own = typical.data + typical.computing
    slow = []
    for rank, (figures, pace) in enumerate(zip(ranks, paces, strict=True)):
        lost = min(pace.at_least - own, typical.waiting - pace.waiting)
        if lost >= _SLOW_SHARE * (own + typical.waiting) and _is_worth_a_word(lost, figures.steps):
            data, computing = pace.data - typical.data, pace.computing - typical.computing
            cause: Literal["data", "computing"] = "data" if data > computing else "computing"
            slow.append(SlowRank(rank, figures.host, figures.device, data + computing, cause))
    return tuple(sorted(slow, key=lambda one: -one.extra_seconds))


def _is_worth_a_word(seconds_a_step: float, steps: int) -> bool:
    return seconds_a_step >= _LEAST_IN_A_STEP and seconds_a_step * steps >= _LEAST_IN_ALL


def problems(timing: FitTiming, steps: int) -> dict[object, str]:
    """The warnings for a timing of that many steps, each under a key that stays the same while its cause does."""
    found: dict[object, str] = {}
    for one in timing.slow_ranks[:3]:
        found[one.rank, one.cause] = (
            f"Rank {one.rank} ({one.device} on {one.host}) is steadily slower than the others, which wait for it: "
            f"its {one.cause} takes {_duration(one.extra_seconds)} longer in a step of "
            f"{_duration(timing.step_seconds)}. {_ADVICE[one.cause]}"
        )
    is_explained = any(one.cause == "data" for one in timing.slow_ranks)
    is_large = timing.data_share >= _LARGE_DATA_SHARE
    if is_large and not is_explained and _is_worth_a_word(timing.data_share * timing.step_seconds, steps):
        found["data"] = f"Training spends {timing.data_share:.0%} of each step waiting for data. {_DATA_ADVICE}"
    return found


def _duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
