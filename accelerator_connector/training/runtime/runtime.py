"""The Runtime, which runs a hand-written training loop under a strategy."""

import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._compat.torch import uncompiled
from ..._utils.trees import place
from ...connector import AcceleratorConnector, ConnectorKeywords, shows_keywords
from ...errors import ConfigurationError
from ...selection.plan import Plan
from ...strategies import Strategy
from ..checkpoints import finite, storage
from ..checkpoints.saver import saver
from ..checkpoints.state import gather_weights
from ..session import Forwarded, Session
from ..settings import listed, non_negative, switch
from ..steps.agreement import refuse_different_settings, refuse_drift
from ..steps.by_hand import LoopWords, ModelByHand, backward_by_hand, plain_optimizer
from . import checkpointing
from .gathering import gather_for_metrics
from .log import RuntimeLog
from .prepared_loader import PreparedLoader
from .prepared_model import PreparedModel
from .stopping import StopRequest
from .tracking import LoopTracker, TrackedModel
from .turns import first_rank_first

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
_WORDS = LoopWords(
    "runtime.backward", "Call runtime.setup(model, first, second), and step the optimizers that it returns."
)
#: Fabric's methods that we do not have, and what to do instead.
_FABRIC_ONLY = {
    **dict.fromkeys(("setup_module", "setup_optimizers"), "Call runtime.setup(model, optimizer), under FSDP too."),
    **dict.fromkeys(("init_module", "sharded_model"), 'Build the model as usual, or under `torch.device("meta")`.'),
    "call": "Call your callback yourself.",
    "seed_everything": "Use accelerator_connector.seed_everything.",
    "load_raw": "Call model.load_state_dict before runtime.setup.",
}


class Runtime:
    """Runs a hand-written loop under the strategy that its flags resolve to. Its methods have Fabric's names."""

    @shows_keywords(ConnectorKeywords)
    def __init__(
        self,
        connector: AcceleratorConnector | None = None,
        *,
        loggers: Any = None,
        **flags: "Unpack[ConnectorKeywords]",
    ) -> None:
        known = ConnectorKeywords.__annotations__
        given = [name for name, value in flags.items() if value is not None or name not in known]
        if connector is not None and (given or not isinstance(connector, AcceleratorConnector)):
            problem = f"Runtime got {', '.join([type(connector).__name__, *given])}."
            raise ConfigurationError(problem, "Give it either an AcceleratorConnector, or flags as keywords.")
        self._session = Session(connector or AcceleratorConnector(**flags))
        self._tracker = LoopTracker()
        self._stop = StopRequest()
        self._log = RuntimeLog(loggers)

    def __getstate__(self) -> dict[str, Any]:
        return {"_session": self._session, "_tracker": self._tracker, "_stop": StopRequest(), "_log": self._log}

    if not TYPE_CHECKING:  # A type checker would otherwise accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name in _FABRIC_ONLY:
                raise AttributeError(f"Runtime has no {name}. {_FABRIC_ONLY[name]}")
            return object.__getattribute__(self, name)

    # Where it runs. All of this is known right after construction.

    plan = Forwarded[Plan]("_session")
    strategy = Forwarded[Strategy]("_session")
    device = Forwarded[torch.device]("_session")
    global_rank = Forwarded[int]("plan")
    local_rank = Forwarded[int]("plan")
    node_rank = Forwarded[int | None]("plan")
    world_size = Forwarded[int]("plan")

    @property
    def is_global_zero(self) -> bool:
        return self.plan.global_rank == 0

    def print(self, *args: Any, **kwargs: Any) -> None:
        """`print`, on rank 0 alone."""
        if self.is_global_zero:
            print(*args, **kwargs)

    # Logging. Rank 0's values are written, and no other rank need call.

    loggers = Forwarded[list[Any]]("_log")

    @property
    def logger(self) -> Any:
        return self.loggers[0] if self.loggers else None

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        self.log_dict({name: value}, step)

    def log_dict(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Gives numbers, or tensors of one element, to each logger. Nothing is reduced over the ranks."""
        if self.is_global_zero:
            self._log.write(metrics, step)

    # Starting and setting up.

    def launch(self, function: Callable[..., T] | None = None, *args: Any, **kwargs: Any) -> T | None:
        """Starts the ranks. With a function, runs `function(runtime, *args, **kwargs)` on each.

        Returns this process's result, or where the ranks are other processes, that of the node's first rank.
        """
        if function is None:
            self._session.join()
            return None
        if self._session.rank is not None:
            return function(self, *args, **kwargs)
        return self._session.run(partial(self._run_on_rank, function, args, kwargs), holders=[*args, *kwargs.values()])

    def _run_on_rank(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        try:
            with self._log.finishing():
                return function(self, *args, **kwargs)
        finally:
            self._tracker.reset()

    def setup(self, model: nn.Module, *optimizers: Optimizer) -> Any:
        """Returns the model, or the model and its optimizers, to use from here on."""
        _check_setup(model, optimizers)
        self._session.refuse_if_alone()
        rank = self._session.join()
        with rank.job.watch():
            finite.note_infinities(uncompiled(model))
            engine = rank.setup(model, optimizers)
            try:
                refuse_different_settings(engine, {})
                tracked = TrackedModel(ModelByHand(engine, rank.job, _WORDS))
            except BaseException:
                engine.abandon()
                raise
        wrappers = (PreparedModel(self._tracker, tracked, rank.groups), *tracked.by_hand.optimizers)
        self._tracker.add(tracked, model, *optimizers, *wrappers)
        if rank.groups:  # torchmetrics would count each rank, also without a prepared loader.
            self._tracker.sync_metrics(rank.shards)
        return wrappers if optimizers else wrappers[0]

    def setup_dataloaders(
        self, *loaders: Any, use_distributed_sampler: bool = True, move_to_device: bool = True
    ) -> Any:
        """Returns each loader as one that gives this rank its share. `batch_size` is per rank."""
        self._session.refuse_if_alone()
        rank = self._session.join()
        move = self.to_device if move_to_device and rank.device.type != "cpu" else None
        shards_itself = not use_distributed_sampler
        prepared = [PreparedLoader(self._session, self._tracker, loader, shards_itself, move) for loader in loaders]
        return prepared[0] if len(prepared) == 1 else prepared

    # A training step.

    def to_device(self, batch: Any) -> Any:
        return place(batch, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision that the model's calls run in, for work outside them such as the loss."""
        return self._session.join().precision.autocast(self.device)

    def no_backward_sync(self, model: nn.Module, enabled: bool = True) -> AbstractContextManager[Any]:
        """Covers a forward and its backward that only accumulate."""
        return self._tracked(model).engine.no_sync() if enabled else nullcontext()

    def backward(self, loss: Tensor, *, weight: Any = None, **options: Any) -> None:
        """Runs backward from the mean loss of this rank's batch, which counts by its share of all ranks' samples.

        With `weight`, the step's gradient is the weighted mean of all losses, over the ranks and since the last step.
        """
        self._session.count_collective_call()
        tracker, models = self._tracker, self._tracker.trained_by(loss)
        if not models:
            raise ConfigurationError(
                "runtime.backward was called with no model and optimizer to train.",
                "Call `model, optimizer = runtime.setup(model, optimizer)` first, and use what it returns.",
            )
        first = models[0].by_hand
        if (shards := first.gradients.data_shards) == 1:
            samples = total = int(not self._session.on_filler)  # A collate function may have left no sample.
        else:  # Without a prepared loader, every data shard counts alike.
            samples, total = tracker.batches.samples_for_backward(loss, weight is not None) or (1, shards)
        if first.outside.losses_to_search and isinstance(loss, Tensor):
            first.outside.search(loss, tracker.is_set_up)
        by_hand = [model.by_hand for model in models] if len(models) > 1 else [first]
        backward_by_hand(loss, by_hand, samples, total, weight, **options)
        tracker.backwards += 1
        for model in models:
            model.awaits_backward = bool(options and options.get("retain_graph"))
        self._stop.step()

    def clip_gradients(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        clip_val: float | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
    ) -> Tensor | None:
        """Clips the gradients of one optimizer, or of a list of them, by value or by their norm, which it returns."""
        tracked = self._tracked(model)
        optimizers = [plain_optimizer(one) for one in listed(optimizer)]
        if (clip_val is None) == (max_norm is None) or not all(one in tracked.engine.optimizers for one in optimizers):
            problem = f"clip_gradients got clip_val={clip_val!r} and max_norm={max_norm!r}."
            raise ConfigurationError(problem, "Give one of them, for a model that was set up with its optimizer.")
        optimizers = optimizers or list(tracked.engine.optimizers)
        if max_norm is None:
            return tracked.by_hand.clip(optimizers, "value", non_negative("clip_val", clip_val))
        return tracked.by_hand.clip(optimizers, "norm", non_negative("max_norm", max_norm), float(norm_type))

    # Stopping, checkpoints and collectives.

    def stoppable(self) -> AbstractContextManager[None]:
        """In this block a stop signal only sets `should_stop`. The program then exits where the block ends."""
        return self._stop.listening(self._session.join().job)

    @property
    def should_stop(self) -> bool:
        """Whether a stop signal has come in a `stoppable` block. It turns True in the same `backward` on all ranks."""
        return self._stop.has_come

    def save(
        self,
        path: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        background: bool = False,
        exclude_pretrained: bool = False,
    ) -> None:
        """Writes models, optimizers, objects with a `state_dict`, plain values and the random state. On every rank.

        With `background`, it returns once the state is copied. `exclude_pretrained` leaves out the frozen weights
        that are still as `load_pretrained` read them.
        """
        excludes = switch("exclude_pretrained", exclude_pretrained, default=False)
        background = switch("background", background, default=False)
        rank = self._session.begin_collective("save")
        for engine in dict.fromkeys(one.engine for one in map(self._tracker.find, state.values()) if one):
            refuse_drift(engine)
        if self.should_stop:  # An earlier save's failure must not cost the last one.
            saver().wait_or_warn()
        tree = checkpointing.to_tree(state, self._tracker, path, rank)
        weights = checkpointing.weight_paths(state, self._tracker)
        frozen = checkpointing.frozen_paths(state, self._tracker) if excludes else None
        saver().save(path, tree, weights, rank.collectives, rank.job if background else None, frozen)

    def load(self, path: str | os.PathLike[str], state: MutableMapping[str, Any] | None = None) -> dict[str, Any]:
        """Loads into the objects in `state`, replaces its plain values, and returns the checkpoint's other entries."""
        rank = self._session.begin_collective("load")
        saver().wait()
        tree = storage.read(path, rank.collectives)
        return checkpointing.from_tree(tree, {} if state is None else state, self._tracker, path, rank)

    def full_state_dict(self, model: nn.Module) -> dict[str, Any]:
        """Plain CPU weights on rank 0, and an empty dict elsewhere. Called on every rank."""
        engine, rank = self._tracked(model).engine, self._session.begin_collective("full_state_dict")
        return gather_weights(engine, rank.collectives, self.is_global_zero)

    def barrier(self, name: str | None = None) -> None:
        self._session.barrier()

    def rank_zero_first(self, local: bool = False) -> AbstractContextManager[None]:
        """Rank 0, or with `local` each node's first rank, runs the block before the others, however long it takes."""
        return first_rank_first(self._session, switch("local", local, default=False))

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Rank `src`'s object, with its tensors on this rank's device."""
        return self._session.broadcast(obj, src)

    def all_reduce(self, data: Any, reduce_op: Any = "mean") -> Any:
        """Reduces a number or tensor, or each in a dict, list or tuple. The argument is left as it was."""
        return self._session.all_reduce(data, reduce_op)

    def all_gather(self, data: Any, sync_grads: bool | None = None) -> Any:
        """Stacks every rank's number or tensor along a new first dimension, or each in a dict, list or tuple.

        With `sync_grads`, gradients flow back through the result.
        """
        return self._session.all_gather(data, sync_grads)

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        """All ranks' results of the running batch, or of the pass that has ended, in the loader's order.

        Tensors are concatenated and lists of other objects joined, also inside dicts and tuples. Filler batches are
        left out. With `use_gather_object`, a list holds samples even if they are tensors.
        """
        shards, is_filler = self._session.begin_collective().shards, self._session.on_filler
        return gather_for_metrics(data, use_gather_object, is_filler, self._tracker.last_pass, shards, self.device)

    def _tracked(self, model: nn.Module) -> TrackedModel:
        if not isinstance(model, nn.Module) or (tracked := self._tracker.find(model)) is None:
            raise ConfigurationError(f"This {type(model).__name__} was not set up.", "Pass it to runtime.setup first.")
        return tracked


def _check_setup(model: object, optimizers: tuple[Any, ...]) -> None:
    if not isinstance(model, nn.Module) or isinstance(uncompiled(model), PreparedModel):
        raise ConfigurationError(f"setup got a {type(model).__name__}.", "Pass a plain nn.Module, once.")
    are_plain = all(isinstance(one, Optimizer) and one is plain_optimizer(one) for one in optimizers)
    if not are_plain or len(set(optimizers)) < len(optimizers):
        problem = f"setup got {' and '.join(type(one).__name__ for one in optimizers)} after the model."
        fix = "Pass each of its optimizers once, and call setup once for each model. Schedulers need no setup."
        raise ConfigurationError(problem, fix)
