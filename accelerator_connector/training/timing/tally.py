"""Adds up one rank's steps, in constant memory."""

from itertools import pairwise
from statistics import median
from typing import NamedTuple

#: The steps are split into at least this many equal parts, and fewer than twice as many, to see what is steady.
PARTS = 8


class Pace(NamedTuple):
    """A rank's seconds a step in the median part."""

    data: float
    computing: float
    waiting: float
    #: Data and computing in the second fastest part, which no stall or burst of noise has reached.
    at_least: float


class RankFigures(NamedTuple):
    """What a rank tells the others of the steps that it timed. It travels as JSON too."""

    host: str
    device: str
    shard: int
    steps: int
    samples: int
    seconds: float
    data_seconds: float
    #: The fields of a `Pace`. Empty while there are too few steps.
    pace: tuple[float, ...]


class StepTally:
    """The sums over some steps, and the running sums at the end of each of their parts."""

    def __init__(self) -> None:
        self.steps = self.samples = 0
        self.seconds = self.data_seconds = 0.0
        self._compared, self._part_length = 0, 1
        self._data = self._computing = self._waiting = 0.0
        self._part_ends = [(0.0, 0.0, 0.0)]

    def add(self, samples: int, is_even: bool, data: float, computing: float, waiting: float) -> None:
        """A step is even if every data shard had a batch. In any other, ranks differ for a good reason."""
        self.steps += 1
        self.samples += samples
        self.seconds += data + computing + waiting
        self.data_seconds += data
        if not is_even:
            return
        self._compared += 1
        self._data += data
        self._computing += computing
        self._waiting += waiting
        if not self._compared % self._part_length:
            self._part_ends.append((self._data, self._computing, self._waiting))
            if len(self._part_ends) > 2 * PARTS:
                del self._part_ends[1::2]
                self._part_length *= 2

    def figures(self, host: str, device: str, shard: int) -> RankFigures:
        return RankFigures(host, device, shard, self.steps, self.samples, self.seconds, self.data_seconds, self._pace())

    def _pace(self) -> tuple[float, ...]:
        if len(self._part_ends) <= PARTS:
            return ()
        parts = [
            [(end - start) / self._part_length for start, end in zip(*ends, strict=True)]
            for ends in pairwise(self._part_ends)
        ]
        own = sorted(data + computing for data, computing, _ in parts)
        return (*map(median, zip(*parts, strict=True)), own[1])
