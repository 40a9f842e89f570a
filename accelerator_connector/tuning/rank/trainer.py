"""Makes a Trainer's fit in a trial: from the start, without limits, validation, checkpoints or logs."""

import tempfile
from copy import copy
from dataclasses import replace
from typing import Any

from ...selection.catalog import STRATEGIES
from ...selection.degrees import Degrees
from ...selection.speed.layouts import Batching, Layout
from ...sizing.check import chosen_batch_size
from ...training.callbacks.foreign import monitors_among
from ...training.data.batches import count_samples
from ...training.loops.context import TrainerCall
from ...training.loops.fit import FitLoop
from ...training.loops.layout_conditions import with_freedoms
from ...training.loops.limits import FitLimits
from ...training.loops.manual_step import ManualStep
from ...training.loops.training_step import TrainingStep
from ...training.trainer import arguments
from ...training.trainer.trainer import Trainer
from .logger import TrialLogger
from .methods import around, skip
from .trial import TrialRank


def override_trainer(trial: TrialRank) -> None:
    loops: list[FitLoop] = []
    skip(Trainer, "save_checkpoint")

    @around(Trainer, "__init__")
    def build(original: Any, trainer: Trainer, **options: Any) -> None:
        original(trainer, **options)
        _silence_loggers(trainer)  # Scripts write to trainer.logger before the fit too.

    @around(Trainer, "_run_on_rank")
    def run(original: Any, trainer: Trainer, call: TrainerCall, *args: Any) -> Any:
        callbacks = trainer.callbacks
        trainer.callbacks = [one for one in callbacks if not (arguments.is_saver(one) or monitors_among([one]))]
        _silence_loggers(trainer)
        if call.stage != "fit":  # The script may read its results, so one batch runs.
            trainer.limit_val_batches = trainer.limit_test_batches = 1
            output = original(trainer, call, *args)
            trainer.callbacks = callbacks
            return output
        trainer.limit_val_batches = trainer.num_sanity_val_steps = 0
        trainer.enable_progress_bar, trainer.default_root_dir = False, tempfile.gettempdir()
        if (candidate := trial.request.candidate) and candidate.batch:
            trainer._state.forced_layout = Layout(STRATEGIES["ddp"], Degrees(), *candidate.batch)
        # A finished run would have no step left, and the weights' values do not change the speed.
        return original(trainer, replace(call, ckpt_path=None), *args)

    @around(Trainer, "fit")
    def fit(original: Any, *args: Any, **options: Any) -> None:
        try:
            original(*args, **options)
        except BaseException as error:  # The script may answer it by saving, or by another fit.
            trial.fail(error)
        trial.finish()

    # The limits themselves stay, since a schedule may be computed from them.
    @around(FitLimits, "must_end")
    def never(*_: Any) -> bool:
        return False

    @around(FitLimits, "allow_another_epoch")
    def another_epoch(original: Any, limits: FitLimits) -> bool:
        original(limits)
        return limits._data.batch_limit != 0

    @around(FitLoop, "_run_batches")
    def repeat_batches(original: Any, loop: FitLoop) -> None:
        """The epoch never ends, as its hooks and schedulers may need the validation's results."""
        loops.append(loop)
        while True:
            original(loop)

    for kind in (TrainingStep, ManualStep) if trial.request.ranks_layouts else ():

        @around(kind, "run")
        def run_round(original: Any, step: Any, batch: Any, *args: Any, **options: Any) -> Any:
            if trial.skeleton is not None:
                _rank_layouts(trial, loops[-1], batch)
            return original(step, batch, *args, **options)


def _silence_loggers(trainer: Trainer) -> None:
    trainer.loggers = [TrialLogger() for _ in trainer.loggers]


def _rank_layouts(trial: TrialRank, loop: FitLoop, batch: Any) -> None:
    assert trial.skeleton is not None
    context, accumulation = copy(loop._context), loop._context.settings.accumulate_grad_batches
    batching = context.state.batching or Batching(count_samples(batch), accumulation)
    if batching.global_batch_size and context.rank.is_global_zero:
        # The batch and the degrees may change where `auto` could change them, had it this batch as an example.
        context.module = trial.skeleton.module
        vars(context.module)["example_batch"] = batch
        batching = with_freedoms(batching, context, loop._data.loader, ())
    trial.rank_layouts(batch, batching, (chosen_batch_size(context.rank.plan) or batching.batch_size, accumulation))
