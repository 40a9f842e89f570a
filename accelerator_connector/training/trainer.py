"""The Trainer's calls, and the state that models and callbacks read from it."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..errors import ConfigurationError
from ..launchers.start import once, runs_here
from ..selection.plan import Plan
from ..strategies import Strategy
from ..strategies.collectives import Alone, Collectives
from ..strategies.gather import gather_weights
from . import folders
from .arguments import Arguments
from .callbacks import ModelCheckpoint
from .callbacks.base import Monitor
from .calls import Finished, checkpoint_tree, perform
from .checkpoints import storage
from .evaluation import KINDS
from .hooks import check_hooks, check_model
from .module import introduce
from .optimizers import Schedule
from .outcome import Summary, take_weights
from .run import Run, Task
from .runtime import Placed, Runtime

T = TypeVar("T")
_Path = str | os.PathLike[str]
_NEEDS = {"fit": ("training_step", "configure_optimizers"), "validate": ("validation_step",), "test": ("test_step",)}


class Trainer(Arguments, Placed):
    """Trains a model under the strategy that its flags and the environment resolve to. See docs/training.md."""

    def _start(self, flags: dict[str, Any]) -> None:
        self._runtime = Runtime(**flags)
        self.current_epoch = self.global_step = 0
        self.should_stop = self.sanity_checking = False
        self.optimizers: list[Optimizer] = []
        self.lr_scheduler_configs: list[Schedule] = []
        self.datamodule: Any = None
        self._run: Run | None = None
        self._finished: Finished | None = None
        self._values: dict[str, float] = {}
        self._folder: str | None = None
        self._protected_checkpoint: str | None = None
        self._rounds: int | None = None
        self._phase: str | None = None
        self._has_announced = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None, "_finished": None, "optimizers": [], "lr_scheduler_configs": []}

    def fit(
        self,
        model: nn.Module,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: _Path | None = None,
    ) -> None:
        """Trains from the model's present weights with a new optimizer, or goes on from `ckpt_path`."""
        self._call(
            "fit", model, datamodule, ckpt_path, train_dataloader=train_dataloaders, val_dataloader=val_dataloaders
        )

    def validate(
        self,
        model: nn.Module | None = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = False,
        datamodule: Any = None,
    ) -> list[dict[str, float]]:
        """What `validation_step` logged, over all samples: a dict for each loader."""
        return self._shown(self._call("validate", model, datamodule, ckpt_path, val_dataloader=dataloaders), verbose)

    def test(
        self,
        model: nn.Module | None = None,
        dataloaders: Any = None,
        ckpt_path: _Path | None = None,
        verbose: bool = False,
        datamodule: Any = None,
    ) -> list[dict[str, float]]:
        """What `test_step` logged, over all samples: a dict for each loader."""
        return self._shown(self._call("test", model, datamodule, ckpt_path, test_dataloader=dataloaders), verbose)

    def predict(
        self,
        model: nn.Module | None = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        *,
        ckpt_path: _Path | None = None,
    ) -> list[Any]:
        """The output of `predict_step`, or else of `forward`, for each batch in the loader's order, on every rank."""
        outputs: list[Any] = self._call("predict", model, datamodule, ckpt_path, predict_dataloader=dataloaders)
        return outputs

    def save_checkpoint(self, path: _Path, weights_only: bool = False) -> None:
        """Called on every rank, during or after a call."""
        if self._run is None:
            once(self.plan, partial(self._save_finished, path, weights_only))
            return
        run = self._run_with_engine("save_checkpoint")
        entries = None if weights_only else run.entries()
        storage.write(path, checkpoint_tree(self, run.task, run.engine, entries), run.rank.collectives)

    def full_state_dict(self) -> dict[str, Any]:
        """Plain CPU weights under the model's own keys on rank 0, and an empty dict elsewhere. Called on every rank."""
        if self._run is not None:
            run = self._run_with_engine("full_state_dict")
            return gather_weights(run.engine, run.rank.collectives, self.is_global_zero)
        finished = self._last_call("full_state_dict")
        engine = finished.engine_or_plain(self.plan)
        if finished.engine is None:
            return gather_weights(engine, Alone(), self.is_global_zero)
        return self._with_all_ranks("full_state_dict", partial(gather_weights, engine, keep=self.is_global_zero))

    @property
    def plan(self) -> Plan:
        return self._runtime.plan

    @property
    def strategy(self) -> Strategy:
        return self._runtime.strategy

    training_type_plugin = strategy

    @property
    def num_nodes(self) -> int | None:
        return self.plan.num_nodes

    @property
    def num_devices(self) -> int:
        return len(self.plan.devices)

    @property
    def precision(self) -> str:
        return self.plan.precision

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The latest value of everything logged. That of a running step is this rank's own."""
        values = self._values if self._run is None else self._run.metrics.latest()
        return {name: torch.tensor(value) for name, value in values.items()}

    logged_metrics = callback_metrics

    @property
    def logger(self) -> Any:
        return self.loggers[0] if self.loggers else None

    @property
    def log_dir(self) -> str:
        return getattr(self.logger, "log_dir", None) or self._folder or self.default_root_dir

    @property
    def checkpoint_callback(self) -> ModelCheckpoint | None:
        return next((callback for callback in self.callbacks if isinstance(callback, ModelCheckpoint)), None)

    @property
    def training(self) -> bool:
        return self._phase == "train"

    @property
    def validating(self) -> bool:
        return self._phase == "validation" and not self.sanity_checking

    @property
    def testing(self) -> bool:
        return self._phase == "test"

    @property
    def num_training_batches(self) -> float:
        return math.inf if self._rounds is None else self._rounds

    @property
    def estimated_stepping_batches(self) -> float:
        """The optimizer steps of the whole fit. Known from `configure_optimizers` on."""
        by_steps = math.inf if self.max_steps < 0 else self.max_steps
        if self._rounds is None or self.max_epochs is None or self.max_epochs < 0:
            return by_steps
        return min(by_steps, math.ceil(self._rounds / self.accumulate_grad_batches) * self.max_epochs)

    def _call(self, stage: str, model: nn.Module | None, datamodule: Any, ckpt_path: Any, **loaders: Any) -> Any:
        if self._run is not None:
            raise ConfigurationError(f"{stage}() was called inside {self._run.task.stage}().", "Call it afterwards.")
        task = self._task(stage, model, datamodule, ckpt_path, loaders)
        self.datamodule = task.datamodule
        self._add_callbacks_of(task.module)
        introduce(self, task.module)
        if stage == "fit":
            self.current_epoch = self.global_step = 0
            self.should_stop = False
            for callback in self.callbacks:
                if isinstance(callback, Monitor):
                    callback.begin_fit()
        earlier = self._finished
        # Predictions may be too big to keep for the script's other copies, and making them writes nothing.
        summary = self._launch(task) if stage == "predict" else once(self.plan, partial(self._launch, task))
        if self._finished is earlier:  # Another process made the call.
            summary.apply_to(self)
            self._finished = Finished(task)
        return summary.result

    def _task(self, stage: str, model: Any, datamodule: Any, ckpt_path: Any, loaders: dict[str, Any]) -> Task:
        model = self._last_call(f"{stage}() without a model").task.module if model is None else model
        check_model(model, _NEEDS.get(stage, ()))
        first_hook = next(iter(loaders))
        if datamodule is None and hasattr(loaders[first_hook], first_hook):
            datamodule, loaders[first_hook] = loaders[first_hook], None
        if datamodule is not None and any(loader is not None for loader in loaders.values()):
            raise ConfigurationError(f"{stage}() was given both loaders and a data module.", "Pass one or the other.")
        if datamodule is None and loaders[first_hook] is None and stage in KINDS:
            datamodule = self.datamodule
        check_hooks(datamodule)
        return Task(stage, model, loaders, datamodule, ckpt_path)

    def _launch(self, task: Task) -> Summary:
        if self.is_global_zero and not self._has_announced:
            print(self.plan.summary(), file=sys.stderr, flush=True)
        self._has_announced = True
        in_caller = runs_here(self.plan)
        outcome = self._runtime._run(partial(perform, self, task, in_caller), stoppable=task.stage == "fit")[0]
        assert outcome is not None
        if not in_caller:
            outcome.summary.apply_to(self)
            if outcome.weights is not None:
                take_weights(task, outcome.weights)
            self._finish(Finished(task, entries=outcome.entries), changed=outcome.weights is not None)
        return outcome.summary

    def _finish(self, finished: Finished, changed: bool) -> None:
        earlier = self._finished
        if not changed and earlier is not None and earlier.task.module is finished.task.module:
            finished.entries = earlier.entries
        self._finished = finished

    def _save_finished(self, path: _Path, weights_only: bool) -> None:
        finished = self._last_call("save_checkpoint")
        entries = None if weights_only else finished.entries
        tree = checkpoint_tree(self, finished.task, finished.engine_or_plain(self.plan), entries)
        if runs_here(self.plan) and self.world_size > 1:
            self._with_all_ranks("save_checkpoint", partial(storage.write, path, tree))
        elif self.is_global_zero:
            storage.write(path, tree, Alone())

    def _with_all_ranks(self, name: str, work: Callable[[Collectives], T]) -> T:
        return self._runtime._run(lambda runtime: work(runtime._meet(name).collectives))[0]

    def _run_with_engine(self, name: str) -> Run:
        if self._run is None or not self._run.is_set_up:
            raise ConfigurationError(
                f"{name} was called in a hook that runs before the model is set up, or after it is released.",
                "Call it between on_fit_start and on_fit_end, or after fit returns.",
            )
        self._run.rank.job.meet(name)
        return self._run

    def _last_call(self, name: str) -> Finished:
        if self._finished is None:
            raise ConfigurationError(f"{name} needs a model, and this Trainer has not run one.", "Call fit first.")
        return self._finished

    def _shown(self, results: list[dict[str, float]], verbose: bool) -> list[dict[str, float]]:
        for values in results if verbose else ():
            self.print("\n".join(f"{name}: {value:.6g}" for name, value in values.items()))
        return results

    @property
    def _last_checkpoint_path(self) -> str:
        return folders.join(self.default_root_dir, folders.LAST)

    def _claim_folder(self) -> str:
        """This Trainer's run folder, made on first use. Called on every rank."""
        if self._folder is None:
            parent = folders.join(self.default_root_dir, folders.RUNS)
            self._folder = self._runtime.broadcast(folders.new_version(parent) if self.is_global_zero else "")
        return self._folder

    @contextmanager
    def _in_phase(self, phase: str) -> Iterator[None]:
        outer, self._phase = self._phase, phase
        try:
            yield
        finally:
            self._phase = outer
