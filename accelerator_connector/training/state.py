"""The state that a Trainer owns and its loops update."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from time import monotonic
from typing import Any

from torch.optim import Optimizer

from ..selection.speed.layouts import Batching, Layout
from .checkpoints.paths import RunFolder
from .loops.optimizers import SchedulerConfig
from .timing.report import FitTiming


class CallStatus(str, Enum):
    """How the latest call went. The members are Lightning's, and equal to them."""

    INITIALIZING = "initializing"
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"


@dataclass
class TrainerState:
    """How far a Trainer has come, and what its latest call made. It lasts from one call to the next."""

    run_folder: RunFolder
    #: `accumulate_grad_batches` as the user gave it, which `global_batch_size` must agree with.
    requested_accumulation: int | None
    current_epoch: int = 0
    global_step: int = 0
    #: `global_step` before the latest round. Under manual optimization a round takes any number of steps.
    step_before_round: int = 0
    should_stop: bool = False
    sanity_checking: bool = False
    #: "train", "validation", "test" or "predict", while that loop runs.
    phase: str | None = None
    #: "fit", "validate", "test" or "predict": the running call, or the latest.
    stage: str | None = None
    status: CallStatus = CallStatus.INITIALIZING
    num_training_batches: float | None = None
    #: The running round's number in its epoch, or the latest one's.
    round: int = -1
    #: An epoch's batches are being read, with the limits and the accumulation that it began with.
    in_batches: bool = False
    has_validated: bool = False
    #: When this fit's training would have begun, by `monotonic`, had it never been resumed.
    training_began: float = 0.0
    #: An evaluation's phase -> the loaders as they were given, and the batches of each on a rank.
    evaluation_loaders: dict[str, Any] = field(default_factory=dict)
    evaluation_batches: dict[str, list[float]] = field(default_factory=dict)
    #: The latest value of each logged name, when the last call ended.
    logged_values: dict[str, float] = field(default_factory=dict)
    names_on_bar: set[str] = field(default_factory=set)
    #: The checkpoint that the running call, or the latest, has loaded.
    ckpt_path: str | None = None
    #: A call has loaded a file of Lightning's, so others may stand where this Trainer saves.
    follows_lightning: bool = False
    #: The checkpoints of the weights as they were last saved or loaded, each with `global_step` at that time.
    latest_checkpoints: dict[str, int] = field(default_factory=dict)
    #: The checkpoint that the user named as `ckpt_path`. No callback removes it.
    protected_checkpoint: str | None = None
    optimizers: list[Optimizer] = field(default_factory=list)
    lr_scheduler_configs: list[SchedulerConfig] = field(default_factory=list)
    train_dataloader: Any = None
    #: A fit runs as if its loader had this one's batch size, and the Trainer its accumulation.
    forced_layout: Layout | None = None
    #: On rank 0, the latest fit's batches before `auto` changed any, and whether its loader takes another size.
    batching: Batching | None = None
    can_rebatch: bool = False
    fit_timing: FitTiming | None = None

    def __getstate__(self) -> dict[str, Any]:
        loaders: dict[str, Any] = {"train_dataloader": None, "evaluation_loaders": {}}
        return {**vars(self), **loaders, "optimizers": [], "lr_scheduler_configs": []}

    def begin_fit(self) -> None:
        self.current_epoch = self.global_step = self.step_before_round = 0
        self.should_stop = self.has_validated = False
        self.training_began, self.fit_timing = 0.0, None
        self.num_training_batches, self.round, self.latest_checkpoints = None, -1, {}
        self.train_dataloader, self.evaluation_loaders, self.evaluation_batches = None, {}, {}
        self.batching, self.can_rebatch = None, False

    @property
    def seconds_trained(self) -> float:
        return monotonic() - self.training_began if self.training_began else 0.0

    def note_saved(self, path: str) -> None:
        same = {earlier: step for earlier, step in self.latest_checkpoints.items() if step == self.global_step}
        self.latest_checkpoints = {**same, path: self.global_step}

    def passed_multiple_of(self, steps: int) -> bool:
        """Whether the latest round took `global_step` to a multiple of `steps`, or past one."""
        return self.global_step // steps > self.step_before_round // steps

    @contextmanager
    def in_phase(self, phase: str) -> Iterator[None]:
        outer, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = outer
