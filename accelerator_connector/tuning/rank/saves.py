"""Makes a trial's checkpoints empty folders. Real ones could fill the temporary disk, or go to an object store."""

import os
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ...training.checkpoints import paths, storage
from ...training.runtime.runtime import Runtime
from ...training.trainer.trainer import Trainer
from .methods import around, skip
from .trial import TrialRank


def override_saves(trial: TrialRank) -> None:
    last_values: dict[str, Any] = {}
    skip(storage, "remove")
    skip(paths, "check_shared")  # Each node has its own view of the files, and an object store would be written.

    def leave_folder(path: Any, local_rank: int) -> None:
        location = paths.absolute("path", path)
        # Where writes are real, the next run would take it for a checkpoint.
        real = ("/dev", *trial.request.writable)
        is_real = any(Path(location).resolve().is_relative_to(Path(one).resolve()) for one in real)
        if not (local_rank or is_real or "://" in location or os.path.lexists(location)):
            os.makedirs(location, exist_ok=True)

    @around(Trainer, "save_checkpoint")
    def save_checkpoint(original: Any, trainer: Trainer, path: Any, *args: Any, **options: Any) -> None:
        leave_folder(path, trainer.local_rank)
        if context := trainer._running:
            context.rank.job.named_barrier("save_checkpoint")

    @around(Runtime, "save")
    def save(original: Any, runtime: Runtime, path: Any, state: Any, **options: Any) -> None:
        last_values.update(state)
        leave_folder(path, runtime.local_rank)
        runtime.barrier()

    @around(Runtime, "load")
    def load(original: Any, runtime: Runtime, path: Any, state: Any = None) -> Any:
        if last_values and os.path.isdir(path) and not os.listdir(path):
            return {key: value for key, value in last_values.items() if key not in (state or {})}
        trial.tell("loaded", path=str(path))
        if not any(isinstance(value, Optimizer) for value in (state or {}).values()):
            return original(runtime, path, state)
        # A resume loads only the models, since a run that had finished would have no step left.
        models = {key: value for key, value in state.items() if isinstance(value, nn.Module)}
        return {key: value for key, value in original(runtime, path, models).items() if key not in state}
