"""The ratio of two sides that were measured in the same rounds, its 95% interval, and what that says of a target."""

from dataclasses import dataclass
from math import comb
from statistics import median

#: With fewer, even the lowest and the highest ratio hold the true median less than 95% of the time.
FEWEST_ROUNDS = 6


@dataclass(frozen=True)
class Ratio:
    median: float
    #: None for too few rounds.
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, ours, theirs):
        """The interval is the sign test's. It takes the rounds to be independent, and assumes no distribution."""
        ratios = sorted(one / other for one, other in zip(ours, theirs, strict=True))
        rounds, outside = len(ratios), 0
        while 40 * sum(comb(rounds, below) for below in range(outside + 1)) <= 2**rounds:
            outside += 1
        return cls(median(ratios), (ratios[outside - 1], ratios[-outside]) if outside else None)

    def verdict(self, bound, at_least=False):
        """Undecided, unless the whole interval is on one side of the bound."""
        ends = {end >= bound if at_least else end <= bound for end in self.interval or ()}
        return "met" if ends == {True} else "missed" if ends == {False} else "undecided"

    def __str__(self):
        interval = "{:.3f} to {:.3f}".format(*self.interval) if self.interval else f"under {FEWEST_ROUNDS} rounds"
        return f"{self.median:.3f} ({interval})"
