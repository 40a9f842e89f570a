"""Times a trial's optimizer steps, and tells the full ones from those that an epoch's end cuts short."""

from statistics import mode
from time import perf_counter
from typing import NamedTuple

import torch

from ..messages import WARM_UP_STEPS


class _Size(NamedTuple):
    """What a step was made of. It is the same on all ranks, so they end the trial together."""

    batches: int = 0
    #: 0 where the loader has no batch size, since its batches may then all differ.
    samples: int = 0


class StepClock:
    """A step lasts from the end of the one before, or from the start or end of a loader's pass between them."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._began, self._size = device, perf_counter(), _Size()
        self._steps: list[tuple[_Size, float]] = []

    def add_batch(self, samples: int) -> None:
        self._size = _Size(self._size.batches + 1, self._size.samples + samples)

    def restart(self) -> None:
        """Leaves out what has happened since the last step, unless the next is under way."""
        if not self._size.batches:
            self._began = self._now()

    def end_step(self) -> None:
        now = self._now()
        self._steps.append((self._size, now - self._began))
        self._began, self._size = now, _Size()

    @property
    def steps_taken(self) -> int:
        return len(self._steps)

    @property
    def full_size(self) -> _Size:
        """The most common one, and of several the first, as an epoch's short step is its last."""
        return mode(size for size, _ in self._steps) if self._steps else _Size()

    @property
    def seconds(self) -> list[float]:
        """Those of the full steps after the warm-up."""
        full = self.full_size
        return [seconds for size, seconds in self._steps[WARM_UP_STEPS:] if size == full]

    def _now(self) -> float:
        if self._device.type in ("cuda", "mps"):
            torch.accelerator.synchronize(self._device)
        return perf_counter()
