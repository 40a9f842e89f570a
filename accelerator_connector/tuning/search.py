"""Runs the trials in turn: the script's own layout, which ranks the others; the best of those; close ones again."""

import signal
from dataclasses import replace
from typing import Any, Protocol

from .._utils.text import counted
from ..errors import ConfigurationError
from ..selection.catalog import STOP_SIGNALS
from ..selection.rules import MEMORY
from .isolation.advice import with_advice, with_real_paths
from .messages import FEWEST_STEPS, WARM_UP_STEPS, Candidate, TrialRequest, without_strategy
from .processes import TrialProcess
from .results import TrialResult, TrialStatus, Tuning

_OWN = Candidate("the script's own layout", is_own=True)
#: It is run for the ranking where the script's own layout lacks the memory to get as far as the first step.
_SMALLEST = Candidate(
    "strategy=FSDPStrategy(activation_checkpointing=True)",
    "ddp_fully_sharded",
    {"activation_checkpointing": True},
    ("auto_wrap_policy", "tensor_plan", "context_plan"),
    needs_edit="these options have no name",
    newly_shards="weights",
    complexity=(1 << 30,),
)
_KILLED = ("was killed by SIGKILL", "was killed or crashed")


class TrialDisplay(Protocol):
    """Shows how far the trials have come."""

    def begin(self, candidate: Candidate, waiting: int | None) -> None:
        """`waiting` counts this trial and those to come, once the layouts are ranked."""

    def advance(self, steps: int = 0, total: int = 0) -> None: ...
    def warn(self, text: str) -> None: ...
    def end(self, result: TrialResult) -> None: ...


class LayoutSearch:
    """Fills `tuning` as it goes, so that an interrupted search has what it measured."""

    def __init__(
        self, request: TrialRequest, layouts: int | None, runs: int, timeout: float, display: TrialDisplay
    ) -> None:
        """`layouts` is how many of the ranking's to time, or None for all. Close ones get up to `runs` runs."""
        self._request, self._layouts, self._timeout, self._display = request, layouts, timeout, display
        self._runs = runs
        self.tuning = Tuning(dict(request.flags))
        #: The checkpoint that the script gave `Runtime.load`.
        self._loaded = ""

    def run(self) -> None:
        # Any other failure is the script's: it does not run as it stands.
        if self._try(_OWN).status not in ("timed", "out of memory"):
            return
        if not self.tuning.job:
            self._try(_SMALLEST)
        while waiting := self._waiting():
            self._try(waiting[0])
        for runs in range(1, self._runs):
            close = self.tuning.to_repeat(runs)
            for number, result in enumerate(close):
                if not self._repeat(result, len(close) - number):
                    return

    def _repeat(self, earlier: TrialResult, waiting: int) -> bool:
        """Adds a run to a layout's result. False if that run failed, which the report then says."""
        candidate, results = earlier.candidate, self.tuning.results
        self._display.begin(candidate, waiting)
        again = replace(self._run(_OWN if earlier is results[0] else candidate), candidate=candidate)
        self._display.end(again)
        if again.steps:
            results[results.index(earlier)] = earlier.with_run(again)
        else:
            self.tuning.notes.append(f"{candidate.flags} was timed, but not when it ran again: {again.reason}")
        return bool(again.steps)

    def _waiting(self) -> list[Candidate]:
        """The best layouts that are still to be timed. The next in the ranking takes the place of one that failed."""
        tried = [result.candidate for result in self.tuning.results]
        failed = [result.candidate for result in self.tuning.results if not result.steps]
        best = [one for one in self.tuning.candidates if one.allowed and one not in failed][: self._layouts]
        return [one for one in best if one not in tried]

    def _try(self, candidate: Candidate) -> TrialResult:
        waiting = len(self._waiting()) if self.tuning.job else None
        self._display.begin(candidate, waiting)
        result = TrialResult(candidate, "interrupted")
        try:
            result = self._run(candidate)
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

    def _run(self, candidate: Candidate) -> TrialResult:
        while (result := self._run_once(candidate)) is None:
            pass
        return result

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
                    steps = event.get("taken", steps)
                    self._note(event)
                    self._display.advance(event.get("number", 0), event.get("total", 0))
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
            self.tuning.samples = event["samples"] or self.tuning.samples
            return TrialResult(candidate, "timed", steps=event["seconds"], memory=event["memory"])
        output = (event.get("details") or process.output).strip()
        return TrialResult(candidate, *self._failure(event, steps, output), output=with_real_paths(output))

    def _note(self, event: dict[str, Any]) -> None:
        if event["topic"] == "note" and event["text"] not in self.tuning.notes:
            self.tuning.notes.append(event["text"])
            self._display.warn(event["text"])
        if event["topic"] == "loaded":
            self._loaded = event["path"]
        if event["topic"] == "ranking":
            tuning = self.tuning
            tuning.candidates = [Candidate(**one) for one in event["candidates"]]
            tuning.job, tuning.samples, tuning.fixed = event["job"], event["samples"], event["fixed"]
            tuning.notes += event["notes"]

    def _failure(self, event: dict[str, Any], steps: int, output: str) -> tuple[TrialStatus, str]:
        if event["topic"] == "timed out":
            step = f"step {steps + 1}" if steps else "the first optimizer step"
            return "timed out", f"{step} did not end within {self._timeout:g} s; --trial-timeout allows more"
        reason = event["reason"]
        if not (reason or event["status"]):
            return "too short", self._too_short(steps)
        if "exited with status" in reason and output:  # The script has printed its error itself, as Hydra does.
            reason += f" after printing: {output.splitlines()[-1]}"
        if event.get("out_of_memory") or f"[{MEMORY.name} table" in f"{reason} {output}":
            return "out of memory", reason
        if any(sign in reason for sign in _KILLED):
            return "out of memory", f"{reason}, which is how the kernel frees memory"
        reason = with_advice(reason)
        return "refused" if "ConfigurationError" in reason else "failed", reason or "it was stopped by a signal"

    def _too_short(self, steps: int) -> str:
        text = "the script ended without an optimizer step of a Trainer or Runtime"
        if steps:
            text = (
                f"the script's first fit or loop ended after {counted(steps, 'optimizer step')}, which is too few: "
                f"a trial needs {WARM_UP_STEPS} to warm up and then {FEWEST_STEPS} full ones. Let it train for longer"
            )
        if self._loaded:
            text += (
                f". It loaded {self._loaded}, and may have read there that its run is over: "
                "tune it without that checkpoint"
            )
        return text
