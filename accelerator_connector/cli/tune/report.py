"""Prints what the trials showed, for people and as JSON."""

import re
import shlex
import textwrap
from typing import Any

from ...selection.explanation.render import WIDTH
from ...selection.flags.parser import parse
from ...selection.memory.model import size_text
from ...tuning.messages import Candidate, TrialRequest, without_strategy
from ...tuning.processes import launcher_for
from ...tuning.results import TrialResult, Tuning

#: What a pick shards that the script kept whole -> what the script may then have to change.
_NOT_TRIED = {
    "optimizer": (
        "This layout shards the optimizer's state, and the script's saving and evaluation were not tried under it. "
        "optimizer.state_dict() no longer gives that state: use runtime.save on every rank, or Trainer checkpoints."
    ),
    "weights": (
        "This layout shards the weights, and the script's saving and evaluation were not tried under it. "
        "Neither the model's state_dict() nor the optimizer's is whole any more, so torch.save would lose the result. "
        "Use runtime.save, Trainer checkpoints or full_state_dict(), and call those and the model on every rank."
    ),
}
_LAYOUT_FLAGS = ("tensor_parallel", "context_parallel")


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
            f"{time_text(advice.predicted_seconds or 0)} a step, for the same samples. "
            f"If the script trains the same that way, write it there and run tune again. {tuning.fixed}"
        )
    fewest = min((len(result.steps) // len(result.runs) for result in tuning.timed), default=request.steps)
    if fewest < request.steps:
        sentences.append(f"The script's training ended early, so only {fewest} steps were timed.")
    if tuning.is_noisy:
        sentences.append("The times varied so much that the order is uncertain. Give more --runs, on an idle machine.")
    if not is_complete:
        sentences.append("tune was interrupted, so a layout that was not timed may be faster.")
    table = _table(tuning, [*tuning.timed, *failed], _owner(request))
    return "\n\n".join(filter(None, [title, table, "\n".join(map(_wrapped, sentences)), _choice(tuning, request)]))


def _wrapped(text: str) -> str:
    return textwrap.fill(text.strip(), WIDTH, break_long_words=False, break_on_hyphens=False)


def _owner(request: TrialRequest) -> str:
    """Whose layout the first trial had."""
    is_commands = parse(request.flags).settings.keys() & {"strategy", *_LAYOUT_FLAGS}
    return "the command's" if is_commands else "the script's own"


def _table(tuning: Tuning, results: list[TrialResult], owner: str) -> str:
    rows = [["measured", "predicted", "samples/s", "memory", "layout"]]
    for result in results:
        candidate = result.candidate
        rows.append(
            [
                f"{time_text(result.seconds)} ±{result.error:.0%}" if result.steps else result.status,
                time_text(candidate.predicted_seconds) if candidate.predicted_seconds else "-",
                f"{tuning.samples / result.seconds:,.1f}" if result.steps and tuning.samples else "-",
                size_text(result.memory) if result.memory else "-",
                candidate.flags + (f"  ({owner})" if candidate.is_own and candidate.complexity else ""),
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
    candidate, flags = pick.candidate, _flags_of_command(request, pick.candidate)
    if pick is own and not flags:
        lines.append("Keep the script as it is: no other layout that was timed is clearly faster.")
        return "\n".join(lines)
    if candidate.newly_shards:
        lines += [_wrapped(_NOT_TRIED[candidate.newly_shards]), ""]
    gain = f", {own.seconds / pick.seconds:.2f} times as fast as {_owner(request)}" if own else ""
    gain = ", as no other layout that was timed is clearly faster" if pick is own else gain
    layout, _, batch_size = ("" if pick is own else candidate.flags).partition(", batch_size=")
    arguments = [*(f"{name}={value!r}" for name, value in flags.items()), *filter(None, [layout])]
    lines += [f"Use these flags in the script{gain}:", f"    {', '.join(arguments)}"]
    if "=..." in layout:
        lines.append("where ... is the value that the script has now")
    if strategy_class := re.match(r"strategy=(\w+)\(", layout):
        lines += ["with this import:", f"    from accelerator_connector.strategies import {strategy_class[1]}"]
    if batch_size:
        lines += ["and give the training loader:", f"    batch_size={batch_size}"]
    if command := _command(tuning, request, candidate):
        lines += ["or leave its flags as they are, and start it with:", f"    {command}"]
    else:
        lines.append(f"`accelerator-connector run` cannot do this for you, since {candidate.needs_edit}.")
    return "\n".join([*lines, _wrapped(candidate.rounding)]).strip()


def _flags_of_command(request: TrialRequest, candidate: Candidate) -> dict[str, Any]:
    """Those that the user gave `tune`, and that the candidate's trial had too."""
    given = {name: value for name, value in request.flags.items() if name not in request.guessed}
    if candidate.is_own:
        return given
    return {name: value for name, value in without_strategy(given).items() if name not in _LAYOUT_FLAGS}


def _command(tuning: Tuning, request: TrialRequest, candidate: Candidate) -> str | None:
    if candidate.run_flags is None and not candidate.is_own:
        return None
    words = [*launcher_for(tuning.flags), "accelerator-connector", "run"]
    flags = tuning.flags if candidate.is_own else without_strategy(tuning.flags) | dict(candidate.run_flags or {})
    for name, value in flags.items():
        # A comma tells one device's index from a count.
        text = ",".join(map(str, value)) + "," * (len(value) == 1) if isinstance(value, list | tuple) else str(value)
        words += [] if value is False else [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    return shlex.join([*words, *(["-m"] if request.is_module else []), *request.words])


def failure(tuning: Tuning) -> str:
    """For a search in which nothing was timed. It ends with the script's own error, if that has a traceback."""
    first = tuning.results[0]
    start = f"error: No layout could be timed. Under {first.candidate.flags},"
    rank, _, error = first.reason.partition(" failed with ")
    if error and error in first.output:
        return f"{start} {rank} failed:\n{first.output}"
    output = f"The script's last output:\n{first.output}\n\n" if first.output else ""
    return f"{output}{start} {first.reason.rstrip('.')}."


def as_json(tuning: Tuning, request: TrialRequest, is_complete: bool) -> dict[str, Any]:
    def layout(candidate: Candidate) -> dict[str, Any]:
        names = ("flags", "is_own", "allowed", "newly_shards", "rounding", "predicted_seconds", "predicted_memory")
        return {name: getattr(candidate, name) for name in names} | {"command": _command(tuning, request, candidate)}

    def trial(result: TrialResult) -> dict[str, Any]:
        timing = {name: getattr(result, name) if result.steps else None for name in ("seconds", "error", "runs")}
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
