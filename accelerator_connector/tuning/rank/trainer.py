"""Makes a Trainer's fit in a trial: from the start, with a short validation, and without logs or its last hooks."""

import tempfile
from copy import copy
from dataclasses import replace
from typing import Any

from ...selection.catalog import STRATEGIES
from ...selection.degrees import Degrees
from ...selection.speed.layouts import Batching, Layout
from ...sizing.check import chosen_batch_size
from ...training.data.batches import count_samples
from ...training.data.distributor import MicroBatch
from ...training.loops.context import TrainerCall
from ...training.loops.evaluation import EvaluationLoop
from ...training.loops.fit import FitLoop
from ...training.loops.layout_conditions import with_freedoms
from ...training.loops.manual_step import ManualStep
from ...training.loops.training_step import TrainingStep
from ...training.trainer.trainer import Trainer
from .logger import TrialLogger
from .methods import around
from .trial import TrialRank


def override_trainer(trial: TrialRank) -> None:
    loops: list[FitLoop] = []

    @around(Trainer, "__init__")
    def build(original: Any, trainer: Trainer, **options: Any) -> None:
        original(trainer, **options)
        _silence_loggers(trainer)  # Scripts write to trainer.logger before the fit too.

    @around(Trainer, "_run_on_rank")
    def run(original: Any, trainer: Trainer, call: TrainerCall, *args: Any) -> Any:
        _silence_loggers(trainer)
        if call.stage != "fit":
            return original(trainer, call, *args)
        trainer.enable_progress_bar, trainer.default_root_dir = False, tempfile.gettempdir()
        if (candidate := trial.request.candidate) and candidate.batch:
            trainer._state.forced_layout = Layout(STRATEGIES["ddp"], Degrees(), *candidate.batch)
        vars(trainer).update(candidate.counts if candidate else {})
        # A finished run would have no step left, and the weights' values do not change the speed.
        return original(trainer, replace(call, ckpt_path=None), *args)

    @around(Trainer, "fit")
    def fit(original: Any, *args: Any, **options: Any) -> None:
        try:
            original(*args, **options)
        except BaseException as error:  # The script may answer it by saving, or by another fit.
            trial.fail(error)

    @around(FitLoop, "_train")
    def train(original: Any, loop: FitLoop) -> None:
        loops.append(loop)
        original(loop)
        trial.finish()

    @around(FitLoop, "_run_round")
    def count_batch(original: Any, loop: FitLoop, micro_batch: MicroBatch) -> None:
        is_counted = micro_batch.closes_window and loop._data.loader.batch_size
        trial.clock.add_batch(micro_batch.window_samples if is_counted else 0)
        original(loop, micro_batch)

    @around(EvaluationLoop, "run")
    def evaluate(original: Any, loop: EvaluationLoop, *args: Any, **options: Any) -> Any:
        """Hooks and schedulers may need its results, so one batch runs."""
        is_prediction = loop._context.call.stage == "predict"
        return original(loop, *args, **options | ({} if is_prediction else {"at_most": 1}))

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
        validation = loop._data._validation
        batching = with_freedoms(batching, context, loop._data.loader, validation.loaders if validation else ())
    trial.rank_layouts(batch, batching, (chosen_batch_size(context.rank.plan) or batching.batch_size, accumulation))
