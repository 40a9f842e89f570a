"""What `tune` asks of a trial, and what the trial answers. Both travel as JSON."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ..selection.flags.parser import parse

#: The steps before the timed ones. They build buckets, fill caches and compare the ranks.
WARM_UP_STEPS = 3
#: The timed steps that a median and its error need.
FEWEST_STEPS = 2


@dataclass(frozen=True)
class Candidate:
    """A layout to time. One without a `family` keeps the script's strategy."""

    #: What to write in the script for it.
    flags: str
    family: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Further options, whose values are objects of the script's, such as a wrap policy.
    kept_options: Sequence[str] = ()
    #: The flags `tensor_parallel` and `context_parallel`, where they differ from the script's.
    degrees: Mapping[str, Any] = field(default_factory=dict)
    #: The micro-batch and the accumulation, where they differ from the script's.
    batch: Sequence[int] | None = None
    #: The flags of `run` that select it, where the script leaves them open.
    run_flags: Mapping[str, Any] | None = None
    #: Why `run` cannot select it.
    needs_edit: str = ""
    #: What it shards that the script's own layout keeps whole: "weights", "optimizer" or nothing.
    newly_shards: str = ""
    predicted_seconds: float | None = None
    predicted_memory: int | None = None
    #: Lower is simpler.
    complexity: Sequence[int] = ()
    #: It changes nothing that the script fixes, apart from the strategy.
    allowed: bool = True
    #: It is what the script runs under the command's flags.
    is_own: bool = False
    #: The Trainer's settings that count batches, where its batches need other counts than the script's.
    counts: Mapping[str, int] = field(default_factory=dict)
    #: A sentence on the settings that its batches cannot match exactly.
    rounding: str = ""


@dataclass(frozen=True)
class TrialRequest:
    """One run of the script."""

    #: The script or module, and its arguments.
    words: Sequence[str]
    is_module: bool
    #: The flags of `run`.
    flags: Mapping[str, Any]
    steps: int
    #: Folders that the script may really write in.
    writable: Sequence[str] = ()
    #: Those of the `flags` that are only a guess, until the script has said what it asks for.
    guessed: Sequence[str] = ()
    #: None leaves the script's own layout.
    candidate: Candidate | None = None
    #: Whether to rank the layouts too.
    ranks_layouts: bool = False
    #: The `writable` folders and their parents that did not exist before `tune`.
    made: Sequence[str] = ()
    #: Where the `steps` take less than this, more are timed.
    seconds: float = 0

    def text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def read(cls, text: str) -> "TrialRequest":
        values = json.loads(text)
        return cls(**{**values, "candidate": values["candidate"] and Candidate(**values["candidate"])})


def without_strategy(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags under their canonical names, since several old ones may name a strategy too."""
    return {name: setting.value for name, setting in parse(flags).settings.items() if name != "strategy"}


def send(descriptor: int, topic: str, **fields: Any) -> None:
    """Writes one event to `tune`, as a line."""
    line = memoryview(json.dumps({"topic": topic, **fields}).encode() + b"\n")
    while line:
        line = line[os.write(descriptor, line) :]
