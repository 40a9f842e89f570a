"""Runs the user's script in a trial's rank."""

from collections.abc import Callable

from ..isolation import Isolation
from ..messages import TrialRequest
from .flags import override_flags
from .runtime import override_runtime
from .saves import override_saves
from .trainer import override_trainer
from .trial import TrialRank


def run_trial(request: TrialRequest, script: Callable[[], None], isolation: Isolation, events: int) -> int:
    """Returns the script's exit status, if it ends before the last timed step."""
    trial = TrialRank(request, events)
    for override in (override_flags, override_trainer, override_runtime, override_saves):
        override(trial)
    trial.count_steps()
    isolation.restrict_rank()
    try:
        script()
    except SystemExit as exit:
        if isinstance(exit.code, str):
            trial.fail(exit)
        return int(exit.code or 0)
    return 0
