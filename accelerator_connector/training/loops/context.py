"""What the loops are given for one call of `fit`, `validate`, `test` or `predict` on one rank."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from ..._compat import lightning
from ...errors import ConfigurationError
from ...launchers.watchdog.failures import print_notice
from ...selection.speed.layouts import Batching
from ...strategies.common.checks import is_sharded
from ...strategies.common.meta_device import is_on_meta
from ...strategies.engine import Engine
from ..checkpoints import finite, paths
from ..checkpoints.saver import saver
from ..data.loader import DistributedLoader
from ..metrics.collector import MetricCollector
from ..metrics.metric_objects import synced_by
from ..module import defined_by_user
from ..session import Session
from ..state import TrainerState
from . import foreign_callbacks
from .compiled import compiled_steps
from .hooks import Hooks
from .progress import make_progress


@dataclass(frozen=True)
class TrainerCall:
    """The arguments of one call. `stage` has Lightning's names: fit, validate, test or predict."""

    stage: str
    module: nn.Module
    #: The name of a `*_dataloader` hook -> what was passed in its place.
    loaders: Mapping[str, Any]
    datamodule: Any
    ckpt_path: Any
    keeps_outputs: bool = False
    #: What `torch.compile` returned for `module`, if the user passed that.
    compiled: nn.Module | None = None


class LoopSettings(Protocol):
    """The Trainer's arguments that the loops read. They are not copied, since a hook may change one during a call."""

    max_epochs: int | None
    max_steps: int
    min_epochs: int | None
    min_steps: int | None
    max_time: timedelta | None
    accumulate_grad_batches: int
    global_batch_size: int | None
    gradient_clip_val: float | None
    gradient_clip_algorithm: str
    limit_train_batches: int | float
    limit_val_batches: int | float
    limit_test_batches: int | float
    limit_predict_batches: int | float
    check_val_every_n_epoch: int | None
    val_check_interval: int | float
    num_sanity_val_steps: int
    fast_dev_run: int
    use_distributed_sampler: bool
    enable_progress_bar: bool
    enable_model_summary: bool
    inference_mode: bool
    log_every_n_steps: int
    default_root_dir: str
    callbacks: list[Any]
    loggers: list[Any]


@dataclass(eq=False)
class LoopContext:
    """Everything that the loops and the built-in callbacks may use during one call."""

    call: TrainerCall
    settings: LoopSettings
    state: TrainerState
    session: Session
    hooks: Hooks
    #: The Trainer's own methods, which a subclass may have overridden.
    save_checkpoint: Callable[..., None]
    print: Callable[..., None]

    def __post_init__(self) -> None:
        self.module, self.rank = self.call.module, self.session.join()
        self.metrics = MetricCollector(self.module, self.rank.collectives)
        self.progress = make_progress(self._shows_progress(), self.metrics)
        self.hooks.listeners.append(lambda _: setattr(self.progress, "enabled", self._shows_progress()))
        #: Has a fit call the loader hook of that name now, if it is still to come.
        self.require_loader: Callable[[str], None] = lambda hook: None
        #: A fit's: what `auto` may change about its batches, and the function that carries out what it chose.
        self.find_batching: Callable[[], Batching | None] = lambda: None
        self.follow_layout: Callable[[], None] = lambda: None
        #: Unwound when the call ends.
        self.cleanup = ExitStack()
        self._metric_sync = ExitStack()
        #: Returns the checkpoint entries that a fit resumes from. Other calls have none.
        self.resume_entries: Callable[[], dict[str, Any]] = dict
        #: The model's methods for optimizing, such as `manual_backward`, once a fit has set them up.
        self.optimization: dict[str, Callable[..., Any]] = {}
        #: The calls of `log` that a compiled step has made: the function, its arguments and its keywords.
        self.deferred_logs: list[tuple[Any, ...]] = []
        #: The engine left the weights sharded, since they may not fit on one rank.
        self.left_sharded = False
        self._engine_is_running = False

    def _shows_progress(self) -> bool:
        is_wanted = self.settings.enable_progress_bar and foreign_callbacks.allows_our_bar(self.settings.callbacks)
        return is_wanted and self.rank.is_global_zero

    @property
    def follows_lightnings_order(self) -> bool:
        """Whether loader hooks come as late as under Lightning."""
        return lightning.is_a(self.module, "LightningModule")

    @property
    def last_checkpoint_path(self) -> str:
        return paths.join(self.settings.default_root_dir, paths.LAST)

    def count_data_shards(self) -> None:
        """Makes logged values and the model's torchmetrics objects count each of the present data shards once."""
        groups = self.rank.groups
        self.metrics.shard_of = groups.shards.shard_of if groups else None
        self._metric_sync.close()
        self.cleanup.enter_context(self._metric_sync).enter_context(synced_by(self.rank.shards, self.module))

    @contextmanager
    def running_engine(self, optimizers: list[Optimizer], loop: Mapping[str, Any] | None = None) -> Iterator[Engine]:
        """Sets the model up under the strategy as `self.engine`, and releases it after the block."""
        too_big_to_gather = is_on_meta(self.module) or is_sharded(self.module)
        finite.note_infinities(self.module)
        self.rank.choose_layout(self.module, optimizers, loop or {}, self.find_batching())
        self.follow_layout()
        self.engine = self.rank.build_engine(self.module, optimizers, loop or {})
        self._engine_is_running = True
        try:
            with compiled_steps(self.call.compiled, self.engine):
                yield self.engine
        except BaseException:
            self.engine.abandon()
            if self.rank.device.type == "cuda" and self.rank.collectives.size == 1:
                self._leave_gpu()
            raise
        finally:
            self._engine_is_running = False
        self.left_sharded = self.engine.release(keep_shards=too_big_to_gather and self.rank.collectives.size > 1)

    def _leave_gpu(self) -> None:
        """After a failure, such as a lack of memory or Ctrl-C. On several ranks a GPU may be stuck in a collective."""
        notice = None
        try:
            self.metrics.finish_earlier_step()
        except Exception as error:  # It must not replace the failure that ends the call.
            notice = f"the last step's values could not be logged: {type(error).__name__}: {error}"
        with suppress(Exception):  # After an error of CUDA's own, every call fails, and there is nothing new to say.
            self.engine.move_optimizer_state_to_host()
            self.engine.make_whole()
            if notice:
                print_notice(notice)

    def engine_for(self, method: str) -> Engine:
        """The running engine, once every rank has called the Trainer's `method`."""
        if not self._engine_is_running:
            problem = f"{method} was called in a hook that runs before the model is set up, or after it is released."
            raise ConfigurationError(problem, "Call it between on_fit_start and on_fit_end, or after fit returns.")
        self.rank.job.named_barrier(method)
        return self.engine

    def save_unless_diverged(self, path: str, *arguments: Any, **switches: bool) -> bool:
        """`save_checkpoint`, or a warning and False if the weights are not finite."""
        # A subclass's method need not take a switch unless it is on.
        options = {name: True for name, is_on in switches.items() if is_on}
        return saver().save_unless_diverged(lambda: self.save_checkpoint(path, *arguments, **options))

    def find_loader(self, hook: str) -> Any:
        """What was passed for `hook`, or else what the data module's or the model's hook returns."""
        if (given := self.call.loaders.get(hook)) is not None:
            return given
        owner = self.loader_owner(hook)
        return None if owner is None else getattr(owner, hook)()

    def loader_owner(self, hook: str) -> Any:
        """Whose `hook` gives the loader. None if the call was passed one, or there is none."""
        owners = (self.call.datamodule, self.module) if self.call.loaders.get(hook) is None else ()
        return next((one for one in owners if defined_by_user(one, hook)), None)

    def required_loader(self, hook: str) -> Any:
        if (loader := self.find_loader(hook)) is None:
            fix = f"Pass a DataLoader, or define {hook}() on the model or on a data module."
            raise ConfigurationError(f"{self.call.stage}() was given no data.", fix)
        return loader

    def distribute(self, loader: Any) -> DistributedLoader:
        """Wraps a user's loader so that it gives this rank its batches, until the call ends."""
        rank, shards_itself = self.rank, not self.settings.use_distributed_sampler
        device = None if self.hooks.has_transfer_hooks else rank.device  # They get the batch on the host.
        ours = rank.distribute(loader, fillers=False, shards_itself=shards_itself, device=device)
        self.cleanup.callback(ours.close)
        return ours

    def log_deferred(self) -> None:
        while self.deferred_logs:
            log, args, options = self.deferred_logs.pop(0)
            log(*args, **options)

    def write_to_loggers(self, values: Mapping[str, float]) -> None:
        """Writes under the number of the latest optimizer step, counted from 0, or under a logged `step`."""
        self._write(self.state.current_epoch, self.state.global_step, values)

    def write_epoch_values(self, last_step: Mapping[str, float], epoch: Mapping[str, float]) -> None:
        """In one row, unless either has an x axis of its own."""
        for values in (last_step, epoch) if "step" in last_step or "step" in epoch else ({**last_step, **epoch},):
            self.write_to_loggers(values)

    def write_step_values(self) -> None:
        """Called on every rank. A GPU's are written after the next step, so that it has work while they are read."""
        if self.rank.device.type == "cuda":
            self.metrics.take_step_values_later(partial(self._write, self.state.current_epoch, self.state.global_step))
        else:
            self.write_to_loggers(self.metrics.take_step_values())

    def _write(self, epoch: int, steps: int, values: Mapping[str, float]) -> None:
        wanted = {name: value for name, value in values.items() if name not in self.metrics.not_for_loggers}
        step = wanted.pop("step", math.nan)
        if not (wanted and self.rank.is_global_zero):
            return
        if math.isfinite(step):
            row, step = wanted, int(step + 1e-6)  # The mean of equal numbers may be a rounding error below them.
        else:
            row, step = {"epoch": epoch, **wanted}, max(steps - 1, 0)
        for logger in self.settings.loggers:
            logger.log_metrics(dict(row), step)
