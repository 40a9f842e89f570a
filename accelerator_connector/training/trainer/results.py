"""What a Trainer keeps of a finished call, and what comes back from ranks that ran in other processes."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.torch_rnn import drop_weak_references
from ...distributed.collectives import SingleProcessCollectives
from ...distributed.gather import gather
from ...selection.plan import Plan
from ...strategies.common.meta_device import allocate
from ...strategies.common.names import plain_name
from ...strategies.common.precision import Precision
from ...strategies.common.pretrained import mark_as_read
from ...strategies.engine import Engine, LocalEngine, Site
from ..callbacks.base import callback_states, load_callback_states
from ..checkpoints.state import gather_weights
from ..loggers import FolderLogger
from ..loops.context import LoopContext, LoopSettings, TrainerCall
from ..module import configure_model, defined_by_user
from ..rank import LiveRank
from ..session import Session
from ..state import TrainerState
from . import predictions
from .unsaved_tensors import fill_unsaved, unsaved_tensors

_PROGRESS = (
    *("current_epoch", "global_step", "logged_values", "names_on_bar", "ckpt_path", "latest_checkpoints"),
    *("should_stop", "num_training_batches", "evaluation_batches", "batching", "can_rebatch", "fit_timing"),
)


@dataclass
class CallSummary:
    """A call's return value and the Trainer's state after it. It is equal on all ranks."""

    result: list[Any]
    #: The fields of `TrainerState` that the call changed.
    progress: dict[str, Any]
    callback_states: dict[str, Any]
    run_folder: str | None
    logger_folders: list[str | None]
    #: What the ranks decided when they compared the model's size with their devices' memory.
    memory: Any

    @classmethod
    def of(cls, context: LoopContext, result: list[Any]) -> "CallSummary":
        settings, state = context.settings, context.state
        return cls(
            result,
            {name: getattr(state, name) for name in _PROGRESS},
            callback_states(settings.callbacks),
            state.run_folder.path,
            [logger.log_dir if isinstance(logger, FolderLogger) else None for logger in settings.loggers],
            context.rank.plan.memory,
        )

    def apply_to(self, settings: LoopSettings, state: TrainerState) -> None:
        vars(state).update(self.progress)
        state.run_folder.path = self.run_folder
        load_callback_states(settings.callbacks, self.callback_states)
        for logger, folder in zip(settings.loggers, self.logger_folders, strict=False):  # A hook may add some.
            if folder is not None and isinstance(logger, FolderLogger):
                logger.log_dir = folder


@dataclass
class CallOutput:
    """What a node's first rank returns to the script."""

    summary: CallSummary
    #: The whole weights if they changed, and a finished fit's other checkpoint entries.
    weights: dict[str, Any] | None = None
    entries: dict[str, Any] | None = None
    unsaved: dict[str, Any] = field(default_factory=dict)


@dataclass
class FinishedCall:
    """What `save_checkpoint` and `full_state_dict` need after a call has returned."""

    call: TrainerCall
    changed_weights: bool = False
    #: This process's part of the checkpoint entries that a fit resumes from.
    entries: dict[str, Any] | None = None
    #: The engine, if it left the weights sharded.
    sharded_engine: Engine | None = None

    def after(self, earlier: "FinishedCall | None") -> "FinishedCall":
        """An evaluation of the same weights keeps the earlier fit's entries, so that the fit can still be saved."""
        if self.changed_weights or earlier is None or earlier.call.module is not self.call.module:
            return self
        return replace(self, entries=earlier.entries)

    def engine(self, plan: Plan) -> Engine:
        """An engine to read the weights from."""
        site = Site(plan, torch.device("cpu"), SingleProcessCollectives(), Precision.of(plan), shard=(0, 1))
        return self.sharded_engine or LocalEngine(self.call.module, None, site)

    def full_state_dict(self, session: Session) -> dict[str, Any]:
        collect = partial(gather_weights, self.engine(session.plan), keep=session.plan.global_rank == 0)
        if self.sharded_engine is None:
            return collect(SingleProcessCollectives())
        return session.run_collective("full_state_dict", collect)

    def output_for_caller(self, summary: CallSummary, rank: LiveRank) -> CallOutput | None:
        """Gathers what changed on each node's first rank. Called on every rank, and None on the others."""
        output, is_first = CallOutput(summary), rank.plan.local_rank == 0
        if is_first and self.call.keeps_outputs:
            output.summary = replace(summary, result=predictions.for_caller(summary.result))
        if self.changed_weights:
            holders = rank.collectives if self.sharded_engine else SingleProcessCollectives()
            output.weights = gather_weights(self.engine(rank.plan), holders, is_first)
            output.unsaved = unsaved_tensors(self.call.module)
            output.entries = self.entries and gather(self.entries, rank.collectives, is_first)
        return output if is_first else None


def copy_weights_back(call: TrainerCall, weights: dict[str, Any], unsaved: dict[str, Any]) -> None:
    """Puts the ranks' weights in the script's model, building the layers that only the ranks have built so far."""
    module: Any = call.module
    if weights.keys() - {plain_name(key) for key in module.state_dict()} and defined_by_user(module, "setup"):
        if defined_by_user(call.datamodule, "setup"):
            call.datamodule.setup(call.stage)
        module.setup(call.stage)
    configure_model(module)
    drop_weak_references(module)
    own_tensors = {id(tensor) for tensor in chain(module.parameters(), module.buffers())}
    derived = {}
    for key, tensor in module.state_dict(keep_vars=True).items():
        if id(tensor) in own_tensors:
            _assign(tensor, weights[plain_name(key)])
        else:
            derived[key] = weights[plain_name(key)]
    mark_as_read(module)
    fill_unsaved(module, unsaved)
    if derived:
        module.load_state_dict(derived, strict=False)


def _assign(tensor: Tensor, values: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        tensor.materialize(values.shape)
    if tensor.is_meta:
        allocate(tensor, values)
    else:
        tensor.data = values.to(tensor.device)
