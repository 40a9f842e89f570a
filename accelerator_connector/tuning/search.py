"""Runs the trials in turn: the script's own layout, which also ranks the others, and then the best of those."""

import signal
from dataclasses import replace
from typing import Any, Protocol

from .._utils.text import counted
from ..errors import ConfigurationError
from ..selection.catalog import STOP_SIGNALS
from .isolation.advice import with_advice
from .messages import FEWEST_STEPS, WARM_UP_STEPS, Candidate, TrialRequest, without_strategy
from .processes import TrialProcess
from .results import TrialResult, TrialStatus, Tuning

_OWN = Candidate("the script's own layout", is_own=True)
#: It is run for the ranking where the script's own layout does not get as far as the first step.
_SMALLEST = Candidate(
    "strategy=FSDPStrategy(activation_checkpointing=True)",
    "ddp_fully_sharded",
    {"activation_checkpointing": True},
    ("auto_wrap_policy", "tensor_plan", "context_plan"),
    complexity=(1 << 30,),
)
#: After so many trials that all failed alike, no further layout is tried.
_SAME_FAILURES = 3
_KILLED = ("was killed by SIGKILL", "was killed or crashed")


class TrialDisplay(Protocol):
    """Shows how far the trials have come."""

    def begin(self, candidate: Candidate, waiting: int | None) -> None:
        """`waiting` counts this trial and those to come, once the layouts are ranked."""

    def advance(self, steps: int | None = None) -> None: ...
    def end(self, result: TrialResult) -> None: ...


class LayoutSearch:
    """Fills `tuning` as it goes, so that an interrupted search has what it measured."""

    def __init__(self, request: TrialRequest, layouts: int | None, timeout: float, display: TrialDisplay) -> None:
        """`layouts` is how many of the ranking's to time, or None for all."""
        self._request, self._layouts, self._timeout, self._display = request, layouts, timeout, display
        self.tuning = Tuning(dict(request.flags))
        self._has_set_up = False

    def run(self) -> None:
        tuning = self.tuning
        own = self._try(_OWN)
        # What fails before a model is set up would fail under any layout, unless the memory table refused it.
        if own.status == "too short" or not (self._has_set_up or own.status in ("refused", "out of memory")):
            return
        if not tuning.job:
            self._try(_SMALLEST)
        while (waiting := self._waiting()) and not self._always_fails():
            self._try(waiting[0])

    def _waiting(self) -> list[Candidate]:
        """The best layouts that are still to be timed. The next in the ranking takes the place of one that failed."""
        tried = [result.candidate for result in self.tuning.results]
        failed = [result.candidate for result in self.tuning.results if not result.steps]
        best = [one for one in self.tuning.candidates if one.allowed and one not in failed][: self._layouts]
        return [one for one in best if one not in tried]

    def _always_fails(self) -> bool:
        """Whether the fault seems to be the script's. Which rank meets it first is left out of the comparison."""
        results = self.tuning.results
        faults = {(result.status, result.reason.partition(" failed with ")[2]) for result in results}
        return len(results) >= _SAME_FAILURES and len(faults) == 1 and results[0].status in ("failed", "timed out")

    def _try(self, candidate: Candidate) -> TrialResult:
        waiting = len(self._waiting()) if self.tuning.job else None
        self._display.begin(candidate, waiting)
        result = TrialResult(candidate, "interrupted")
        try:
            while (outcome := self._run_once(candidate)) is None:
                pass
            result = outcome
        finally:
            result = replace(result, candidate=self._as_ranked(candidate))
            self.tuning.results.append(result)
        self._display.end(result)
        return result

    def _as_ranked(self, candidate: Candidate) -> Candidate:
        def is_same(other: Candidate) -> bool:
            plain = not (other.batch or other.degrees)
            return other.is_own if candidate is _OWN else plain and (other.family, other.options) == wanted

        wanted = candidate.family, candidate.options
        return next(filter(is_same, self.tuning.candidates), candidate) if candidate in (_OWN, _SMALLEST) else candidate

    def _run_once(self, candidate: Candidate) -> TrialResult | None:
        """None if the script asks for other ranks than it was given, which the next run then has."""
        request = replace(self._request, ranks_layouts=not self.tuning.job)
        if candidate is not _OWN:
            flags = without_strategy(request.flags) if candidate.family else request.flags
            request = replace(request, flags={**flags, **candidate.degrees}, candidate=candidate)
        event: dict[str, Any] = {}
        steps = 0
        with TrialProcess(request) as process:
            try:
                for event in process.events(self._timeout, self._display.advance):
                    if event["topic"] in ("timed", "ended", "refused", "ranks"):
                        break
                    steps = event.get("number", steps)
                    self._note(event)
                    self._display.advance(steps)
                else:
                    event = {"topic": "ended", "status": 1, "reason": "the trial's process ended without a report"}
            except TimeoutError:
                event = {"topic": "timed out"}
        if event["topic"] == "ended" and not event["reason"] and event["status"] - 128 in STOP_SIGNALS:
            signal.raise_signal(event["status"] - 128)  # SLURM signals a job's steps, and not its batch script.
        if event["topic"] == "refused":
            if candidate is _OWN:
                raise ConfigurationError(event["reason"], "")
            return TrialResult(candidate, "refused", event["reason"])
        if event["topic"] == "ranks":
            self.tuning.flags = {**self._request.flags, **event["flags"]}
            self._request = replace(self._request, flags=self.tuning.flags, guessed=())
            return None
        if event["topic"] == "timed":
            return TrialResult(candidate, "timed", steps=event["seconds"], memory=event["memory"])
        return TrialResult(candidate, *self._failure(event, steps), output=event.get("details") or process.output)

    def _note(self, event: dict[str, Any]) -> None:
        self._has_set_up |= event["topic"] == "setup"
        if event["topic"] == "note" and event["text"] not in self.tuning.notes:
            self.tuning.notes.append(event["text"])
        if event["topic"] == "ranking":
            tuning = self.tuning
            tuning.candidates = [Candidate(**one) for one in event["candidates"]]
            tuning.job, tuning.samples = event["job"], event["samples"]
            tuning.notes += event["notes"]

    def _failure(self, event: dict[str, Any], steps: int) -> tuple[TrialStatus, str]:
        if event["topic"] == "timed out":
            where = f"after step {steps}" if steps else "before the first step"
            return "timed out", f"nothing happened for {self._timeout:g} s {where}; --trial-timeout allows more"
        reason = event["reason"]
        if not (reason or event["status"]):
            needed = f"a trial needs at least {WARM_UP_STEPS + FEWEST_STEPS}. Let it train for longer"
            text = f"the script's training ended after {counted(steps, 'optimizer step')}, and {needed}"
            return "too short", text if steps else "the script ended without an optimizer step of a Trainer or Runtime"
        if event.get("out_of_memory"):
            return "out of memory", reason
        if any(sign in reason for sign in _KILLED):
            return "out of memory", f"{reason}, which is how the kernel frees memory"
        reason = with_advice(reason)
        return "refused" if "ConfigurationError" in reason else "failed", reason or "it was stopped by a signal"
