"""Splits each optimizer step's time into loading data, computing, and waiting for other ranks."""

from collections import deque
from itertools import pairwise
from random import Random
from time import perf_counter
from typing import Any

import torch

#: What a rank is doing. `OTHER` is no part of a step: logging, validation, saves, and all between two epochs.
DATA, COMPUTING, WAITING, OTHER = range(4)
#: A generous guess at the host's seconds to make, record and read an event, and the share of its time they may take.
_EVENT_SECONDS, _EVENT_BUDGET = 1e-5, 0.005

#: A step's samples, whether it was even, and its seconds of data, computing and waiting.
TimedStep = tuple[int, bool, float, float, float]


class StepTimer:
    """Times steps by the host's clock."""

    def __init__(self) -> None:
        #: The steps whose times are known. Their reader clears it.
        self.timed: list[TimedStep] = []
        self._doing = self._before_wait = OTHER
        self._waits = 0
        self._since, self._seconds = 0.0, [0.0] * 4

    def switch(self, doing: int) -> None:
        now = perf_counter()
        self._seconds[self._doing] += now - self._since
        self._since, self._doing = now, doing

    def begin_wait(self) -> None:
        self._waits += 1
        if self._waits == 1:
            self._before_wait = self._doing
            if self._doing != OTHER:
                self.switch(WAITING)

    def end_wait(self) -> None:
        self._waits -= 1
        if not self._waits and self._doing == WAITING:
            self.switch(self._before_wait)

    def end_step(self, samples: int, is_even: bool) -> None:
        (data, computing, waiting, _), self._seconds = self._seconds, [0.0] * 4
        self.timed.append((samples, is_even, data, computing, waiting))

    def drop_step(self) -> None:
        self._doing, self._waits, self._seconds = OTHER, 0, [0.0] * 4


class GPUStepTimer(StepTimer):
    """Times steps by events on the GPU's stream, and reads them once they have passed.

    The host runs ahead, so its clock would blame the loader for time in which the GPU was busy. Of steps so short
    that the events' cost would show, a random sample is timed.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._stream = torch.cuda.current_stream(device)
        #: The running step's events, each with what began there. None if it is not timed.
        self._events: list[tuple[Any, int]] | None = []
        self._pending: deque[tuple[int, bool, list[tuple[Any, int]]]] = deque()
        self._random = Random()
        self._timed_seconds, self._timed_events, self._chance = 0.0, 0, 1.0

    def switch(self, doing: int) -> None:
        self._doing = doing
        if self._events is not None:
            event = torch.cuda.Event(enable_timing=True)
            event.record(self._stream)
            self._events.append((event, doing))

    def end_step(self, samples: int, is_even: bool) -> None:
        if self._events:
            self._pending.append((samples, is_even, self._events))
        self.drop_step()

    def drop_step(self) -> None:
        while self._pending and self._pending[0][2][-1][0].query():
            self._read(*self._pending.popleft())
        self._doing, self._waits = OTHER, 0
        self._events = [] if self._random.random() < self._chance else None

    def _read(self, samples: int, is_even: bool, events: list[tuple[Any, int]]) -> None:
        seconds = [0.0] * 4
        for (start, doing), (end, _) in pairwise(events):
            seconds[doing] += start.elapsed_time(end) / 1000
        self._timed_seconds += sum(seconds)
        self._timed_events += len(events)
        self._chance = _EVENT_BUDGET * self._timed_seconds / (_EVENT_SECONDS * self._timed_events)
        self.timed.append((samples, is_even, seconds[DATA], seconds[COMPUTING], seconds[WAITING]))
