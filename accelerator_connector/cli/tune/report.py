"""Prints what the trials showed, for people and as JSON."""

import shlex
import textwrap
from typing import Any

from ...selection.explanation.render import WIDTH
from ...selection.memory.model import size_text
from ...tuning.messages import Candidate, TrialRequest, without_strategy
from ...tuning.processes import launcher_for
from ...tuning.results import TrialResult, Tuning


def time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:,.2f} s"


def as_text(tuning: Tuning, request: TrialRequest, is_complete: bool) -> str:
    failed = [result for result in tuning.results if not result.steps]
    title = f"{tuning.job}, {tuning.samples:,} samples a step" if tuning.job else ""
    sentences = [f"{result.candidate.flags}: {result.reason.rstrip('.')}." for result in failed if result.reason]
    sentences += tuning.notes
    if advice := tuning.advice:
        sentences.append(
            f"Not tried, as it changes what the script fixes: {advice.flags} is predicted to take "
            f"{time_text(advice.predicted_seconds or 0)} a step, for the same samples."
        )
    if tuning.is_noisy:
        sentences.append("The steps varied so much that the order is uncertain. Give more --steps, on an idle machine.")
    if not is_complete:
        sentences.append("tune was interrupted, so a layout that was not timed may be faster.")
    wrapped = [textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False) for text in sentences]
    blocks = [title, _table(tuning, [*tuning.timed, *failed]), "\n".join(wrapped), _choice(tuning, request)]
    return "\n\n".join(filter(None, blocks))


def _table(tuning: Tuning, results: list[TrialResult]) -> str:
    rows = [["measured", "predicted", "samples/s", "memory", "layout"]]
    for result in results:
        candidate = result.candidate
        rows.append(
            [
                f"{time_text(result.seconds)} ±{result.error:.0%}" if result.steps else result.status,
                time_text(candidate.predicted_seconds) if candidate.predicted_seconds else "-",
                f"{tuning.samples / result.seconds:,.1f}" if result.steps and tuning.samples else "-",
                size_text(result.memory) if result.memory else "-",
                candidate.flags + ("  (the script's own)" if candidate.is_own and candidate.complexity else ""),
            ]
        )
    if not any(result.memory for result in results):
        rows = [row[:3] + row[4:] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows)


def _choice(tuning: Tuning, request: TrialRequest) -> str:
    if (pick := tuning.pick) is None:
        return ""
    own = next((result for result in tuning.timed if result.candidate.is_own), None)
    lines = []
    if others := [result.candidate.flags for result in tuning.tied if result is not pick]:
        lines.append(f"It is a tie with {'; '.join(others)}, so the simplest is picked.")
    if pick is own:
        return "\n".join([*lines, "Keep the script as it is: no other layout that was timed is clearly faster."])
    gain = f", {own.seconds / pick.seconds:.2f} times as fast as the script's own" if own else ""
    flags, _, batch_size = pick.candidate.flags.partition(", batch_size=")
    lines += [f"Use these flags in the script{gain}:", f"    {flags}"]
    if "=..." in flags:
        lines.append("where ... is the value that the script has now")
    if batch_size:
        lines += ["and give the training loader:", f"    batch_size={batch_size}"]
    if command := _command(tuning, request, pick.candidate):
        lines += ["or leave the script as it is, and start it with:", f"    {command}"]
    return "\n".join(lines)


def _command(tuning: Tuning, request: TrialRequest, candidate: Candidate) -> str | None:
    if candidate.run_flags is None:
        return None
    words = [*launcher_for(tuning.flags), "accelerator-connector", "run"]
    for name, value in (without_strategy(tuning.flags) | dict(candidate.run_flags)).items():
        # A comma tells one device's index from a count.
        text = ",".join(map(str, value)) + "," * (len(value) == 1) if isinstance(value, list | tuple) else str(value)
        words += [] if value is False else [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    return shlex.join([*words, *(["-m"] if request.is_module else []), *request.words])


def failure(tuning: Tuning) -> str:
    """For a search in which nothing was timed: the script's own output and error."""
    first = tuning.results[0]
    output = f"The script's last output:\n{first.output.strip()}\n\n" if first.output.strip() else ""
    return f"{output}error: No layout could be timed. Under {first.candidate.flags}, {first.reason.rstrip('.')}."


def as_json(tuning: Tuning, request: TrialRequest, is_complete: bool) -> dict[str, Any]:
    def layout(candidate: Candidate) -> dict[str, Any]:
        names = ("flags", "is_own", "allowed", "predicted_seconds", "predicted_memory")
        return {name: getattr(candidate, name) for name in names} | {"command": _command(tuning, request, candidate)}

    def trial(result: TrialResult) -> dict[str, Any]:
        timing = (
            {"seconds": result.seconds, "error": result.error} if result.steps else {"seconds": None, "error": None}
        )
        outcome = {"status": result.status, "reason": result.reason, "output": result.output, "memory": result.memory}
        return layout(result.candidate) | outcome | timing | {"steps": result.steps, "tied": result in tuning.tied}

    return {
        "job": tuning.job,
        "samples": tuning.samples,
        "complete": is_complete,
        "pick": tuning.pick and trial(tuning.pick),
        "trials": list(map(trial, tuning.results)),
        "ranking": list(map(layout, tuning.candidates)),
        "notes": tuning.notes,
    }
