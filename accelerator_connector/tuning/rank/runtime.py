"""Makes a hand-written loop in a trial: nothing is logged, a validation is short, and nothing runs after it."""

import inspect
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import torch

from ...selection.speed.layouts import Batching
from ...training.data.batches import count_samples
from ...training.data.distributor import MicroBatch
from ...training.runtime.log import RuntimeLog
from ...training.runtime.prepared_loader import PreparedLoader
from ...training.runtime.prepared_model import PreparedModel
from ...training.runtime.runtime import Runtime
from ...training.steps.by_hand import PreparedOptimizer
from .logger import TrialLogger
from .loop_end import LoopWatch
from .methods import around
from .trial import TrialRank

_NO_BATCH = object()


def override_runtime(trial: TrialRank) -> None:
    @around(RuntimeLog, "__init__")
    def open_log(original: Any, log: RuntimeLog, loggers: Any) -> None:
        original(log, loggers)
        log.loggers = [TrialLogger() for _ in log.loggers]

    # A Trainer that optimizes by hand uses some of the same classes.
    @around(Runtime, "setup")
    def stop_waiting(original: Any, *args: Any, **options: Any) -> Any:
        stop_waiting()
        _follow_loop(trial, LoopWatch(lambda error: trial.fail(error) if error else trial.finish()))
        return original(*args, **options)


def _follow_loop(trial: TrialRank, watch: LoopWatch) -> None:
    first_inputs: list[Any] = []
    # The latest batch's samples, until a backward shows that it is one to train on.
    fetched: list[int] = []

    @around(PreparedLoader, "_total_samples")
    def note_batch(original: Any, loader: PreparedLoader, micro_batch: MicroBatch) -> Any:
        fetched[:] = [micro_batch.window_samples if loader._distributed.batch_size else 0]
        return original(loader, micro_batch)

    @around(PreparedLoader, "__iter__")
    def batches(original: Any, loader: PreparedLoader) -> Iterator[Any]:
        tracker = loader._tracker
        backwards, evaluations = tracker.backwards, tracker.evaluations
        with closing(original(loader)) as epoch:
            while (batch := watch.paused()(next)(epoch, _NO_BATCH)) is not _NO_BATCH:
                yield batch
                if tracker.trainable and tracker.evaluations > evaluations and tracker.backwards == backwards:
                    return  # A validation gets one batch, since the script may divide by their number.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note_inputs(model: PreparedModel, method: str, args: Any, kwargs: Any) -> None:
        if trial.skeleton and model.module is trial.skeleton.original and torch.is_grad_enabled():
            by_name = dict(zip(inspect.signature(model.module.forward).parameters, args, strict=False))
            first_inputs.append(args[0] if method == "training_step" and args else by_name | kwargs if kwargs else args)

    @around(PreparedModel, "_call")
    def call(original: Any, model: PreparedModel, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if trial.skeleton is not None and not first_inputs:
            note_inputs(model, method, args, kwargs)
        return (original if torch.compiler.is_compiling() else watch.paused()(original))(model, method, *args, **kwargs)

    @around(Runtime, "backward")
    def backward(original: Any, *args: Any, **options: Any) -> None:
        if fetched:
            trial.clock.add_batch(fetched.pop())
        watch.paused()(original)(*args, **options)

    @around(PreparedOptimizer, "step")
    def step(original: Any, optimizer: PreparedOptimizer, *args: Any, **options: Any) -> Any:
        if trial.skeleton is not None:  # Only now is it known how many batches the loop accumulates.
            batch = first_inputs.pop() if first_inputs else None
            running = count_samples(batch), max(1, optimizer._model.settings["the number of backward calls"])
            trial.rank_layouts(batch, Batching(*running), running)
        if not trial.clock.steps_taken:
            watch.start()
        return watch.paused()(original)(optimizer, *args, **options)
