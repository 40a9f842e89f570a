"""The base class of the objects that run a strategy on a rank."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, filterfalse
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.torch import move_gradient_hooks, multiply_all
from .._utils.trees import map_leaves, place
from ..distributed.shards import StoredTensor, TensorShard
from ..errors import ConfigurationError
from .common.batchnorm import SyncedBatchNorm
from .common.checks import changed_after_setup, refuse_lazy, refuse_sharded
from .common.gradient_norms import norm_of
from .common.half_weights import HalfWeights
from .common.loading import load_weights
from .common.meta_device import materialize
from .common.names import (
    StateLayout,
    drop_parameters,
    group_names,
    named_parameters,
    named_state,
    optimizer_parameters,
    rebind_optimizer,
)
from .common.replicas import broadcast_when_initialised, copy_buffers
from .common.site import Site as Site

#: Turns a training step's output into the loss to run backward on, weighted by its share of the step's samples.
WeighLoss = Callable[[Any], Tensor]
#: Marks a parameter group that a resumed run must add again. It is part of the checkpoint format.
ADDED_IN_TRAINING = "added_in_training"
_PARAMETERS = itemgetter("params")


class Engine:
    """Runs one model on one rank: forward, backward, the optimizer step, and saving and loading state.

    This class trains on one device, and a subclass overrides only what its back end does differently.
    An engine must step on the mean, over the data shards, of the gradients of the losses that it was given.
    """

    #: True if every rank must make every forward call. A rank with no batch then runs a filler batch, not `idle`.
    trains_in_lockstep = False
    evaluates_in_lockstep = False
    #: True if the user's optimizer holds the state of all parameters, as it would in one process.
    optimizer_is_whole = True
    #: True if each `.grad` holds its parameter's gradient after `settle_gradients`, so that any optimizer can step.
    gradients_are_whole = True
    shards_weights = False
    #: True if it applies the plan's `tensor_parallel` and `context_parallel`.
    applies_degrees = False
    #: True if it runs the user's step on parts of a batch, in its own way. Such a step cannot optimize by hand.
    splits_steps = False
    #: True if it overrides `train_batch`, since its back end does not run forward and backward apart.
    fuses_backward = False
    #: True if an optimizer's closure may run forward and backward again during `update_weights`.
    evaluates_within_step = True
    #: False if its `add_optimizer` refuses.
    takes_several_optimizers = True
    #: True if parameters may appear after set-up: those of lazy layers, and of layers that are added.
    takes_new_parameters = False
    #: Two numbers outside the model, whose `.grad` travels in the gradients' own message and comes back averaged.
    #: None if the back end has no room for them.
    counts: nn.Parameter | None = None

    def __init__(self, module: nn.Module, optimizer: Optimizer | None, site: Site) -> None:
        self.module = module
        #: The optimizer that is being stepped, saved or loaded. It is the user's own object, as schedulers write to it.
        self.optimizer = optimizer
        self.site = site
        self.scaler = site.scaler
        self.names = StateLayout.of(module, optimizer)
        #: Each of the model's optimizers -> the names of the parameters in each of its groups.
        self.optimizers = {} if optimizer is None else {optimizer: self.names.groups}
        #: The names of the parameters that the user had before set-up, which may replace them.
        self.original_names: MutableMapping[Tensor, str] = {one: name for name, one in named_parameters(module).items()}
        self.batchnorm: SyncedBatchNorm | None = None
        #: False inside `no_sync`.
        self.syncing = True
        #: Closed by `abandon`.
        self.cleanup = ExitStack()
        first = next(chain(module.parameters(), module.buffers()), None)
        #: The device that the model returns to at the end.
        self._home = torch.device("cpu") if first is None or first.is_meta else first.device
        self._moves_batches = site.device.type != "cpu" or site.precision.inputs is not None
        self._has_context = bool(site.precision.compute or site.precision.default)
        self._selected: tuple[Optimizer, ...] = tuple(self.optimizers)
        #: Empty until the end of set-up.
        self._known_parameters: set[Tensor] = set()
        self._half = HalfWeights(self.follow_conversion)
        self._group_sizes: list[list[int]] | None = None
        self._overflowed = self._scale_is_due = False
        if not self.takes_new_parameters:
            refuse_lazy(module, site.plan.strategy)
        if self.splits_steps and not site.loop.get("automatic_optimization", True):
            problem = f"automatic_optimization=False, but {site.plan.strategy!r} runs a step on parts of its batch."
            raise ConfigurationError(problem, "Return the loss from training_step, or use strategy='ddp' or 'fsdp'.")

    # Set-up, for a strategy's `setup` to call in its own order.

    def place_module(self) -> None:
        """Puts the whole model on the device, with rank 0's values."""
        refuse_sharded(self.module, self.site.plan.strategy)
        materialize(self.module)
        self.site.precision.convert(self.module)
        self.module.to(self.site.device)
        self.adopt_parameters()
        collectives = self.site.collectives
        for tensor in filterfalse(is_lazy, chain(self.module.parameters(), self.module.buffers())):
            collectives.broadcast(tensor)
        for handle in broadcast_when_initialised(self.module, collectives) if collectives.size > 1 else ():
            self.cleanup.enter_context(handle)
            self.trains_in_lockstep = self.evaluates_in_lockstep = True
        self.sync_batchnorm()

    def adopt_parameters(self) -> None:
        """Makes the optimizers, and any state that they have, follow parameters that moved or were replaced."""
        for optimizer in self.optimizers:
            self.adopt_optimizer(optimizer)

    def adopt_optimizer(self, optimizer: Optimizer) -> None:
        rebind_optimizer(optimizer, self.module, self.optimizers[optimizer])
        if optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """Takes a further optimizer after set-up, or takes one again whose parameter groups have changed."""
        self._half.check()
        live = named_parameters(self.module)
        if optimizer in self.optimizers:
            self.refuse_replaced_parameters()
            drop_parameters(optimizer, self._known_parameters - set(live.values()))
        groups = group_names(self.module, optimizer, self.original_names)
        for name in chain(*groups):
            is_replaced = self._known_parameters and live[name] not in self._known_parameters
            if name not in self.names.shapes | self.names.tied or (is_replaced and self.takes_new_parameters):
                self._add_parameter(name, live[name])
        self.optimizers[optimizer] = groups
        self.adopt_optimizer(optimizer)

    def _add_parameter(self, name: str, parameter: Tensor) -> None:
        if not self.takes_new_parameters:
            problem = f"{name!r} was added to the model after set-up, which {self.site.plan.strategy!r} cannot follow."
            raise ConfigurationError(problem, "Build the layer beforehand and freeze it, or use strategy='ddp'.")
        parameter.data = parameter.data.to(self.site.device, self.site.precision.dtype_for(parameter))
        self.site.collectives.broadcast(parameter)
        self.names.shapes[name] = tuple(parameter.shape)
        self._known_parameters.add(parameter)

    def refuse_replaced_parameters(self) -> None:
        """Refuses a model that has lost a trained parameter since set-up, unless the engine takes new ones."""
        if self.takes_new_parameters:
            return
        live = {getattr(one, "shard", one) for one in self.module.parameters()}
        for optimizer, groups in self.optimizers.items():
            for name, parameter in zip(chain(*groups), optimizer_parameters(optimizer), strict=False):
                if parameter in self._known_parameters and parameter not in live:
                    raise changed_after_setup(repr(name), self.site.plan.strategy)

    def follow_groups(self) -> None:
        """Takes up the parameter groups that were added since the last call."""
        sizes = []
        for optimizer in self.optimizers:  # Every step comes here, and a comprehension is a call.
            sizes.append([*map(len, map(_PARAMETERS, optimizer.param_groups))])
        before, self._group_sizes = self._group_sizes, sizes
        if before is None:
            self._end_setup()
        elif before != sizes:
            for optimizer, earlier, now in zip(list(self.optimizers), before, sizes, strict=True):
                for group in optimizer.param_groups[len(earlier) :]:
                    group[ADDED_IN_TRAINING] = True
                if earlier != now:
                    self.add_optimizer(optimizer)
                    now[:] = [len(group["params"]) for group in optimizer.param_groups]

    def _end_setup(self) -> None:
        """A parameter that set-up replaced hands on its hooks, and must not be kept alive."""
        live, names = named_parameters(self.module), self.original_names
        self._known_parameters = set(live.values())
        if self.takes_several_optimizers:  # The others cannot train a parameter that was frozen at set-up.
            self._half.watch({name: one for name, one in live.items() if self.site.precision.stays_half(one)})
            self.cleanup.callback(self._half.remove)
        replaced = WeakIdKeyDictionary(
            {one: names.pop(one) for one in list(names) if one not in self._known_parameters}
        )
        self.original_names = ChainMap(names, replaced)
        for parameter, name in replaced.items():
            if name in live:
                move_gradient_hooks(parameter, live[name])

    def follow_conversion(self, parameter: Tensor) -> None:
        """Called once a frozen parameter in half precision has become float32. Adagrad has state for it already."""
        for state in (optimizer.state.get(parameter, {}) for optimizer in self.optimizers):
            half = (key for key, one in state.items() if getattr(one, "dtype", None) == self.site.precision.compute)
            state.update({key: state[key].float() for key in half})

    def carry_counts(self, always: bool = False) -> None:
        """For an engine that averages `counts` with the gradients. Only the Trainer's automatic loop sends any."""
        trained = (one.dtype for one in self.module.parameters() if one.requires_grad)
        if always or (self.site.shard[1] > 1 and self.site.loop.get("automatic_optimization")):
            self.counts = nn.Parameter(torch.zeros(2, dtype=next(trained, None), device=self.site.device))

    def sync_batchnorm(self) -> None:
        if (collectives := self.site.collectives).size > 1:
            copies = collectives.size // self.site.shard[1]
            self.batchnorm = SyncedBatchNorm(self.module, collectives, self.site.plan.sync_batchnorm, copies) or None
            self.trains_in_lockstep |= bool(self.batchnorm)

    # Forward and backward.

    def place(self, batch: Any) -> Any:
        return place(batch, self.site.device, self.site.precision.inputs) if self._moves_batches else batch

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """`forward`, in the precision's context, such as autocast."""
        if not self._has_context:
            return self.forward(method, *args, **kwargs)
        self._half.check()
        with self.site.precision.autocast(self.site.device):
            return self.forward(method, *args, **kwargs)

    def call_manual_step(self, *args: Any) -> Any:
        """Runs a `training_step` that calls backward and steps its optimizers itself."""
        return self.call("training_step", *args)

    def forward(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a method of the user's module, such as "training_step"."""
        return getattr(self.module, method)(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Wraps a forward and its backward whose gradients only accumulate, and need not be reduced yet."""
        before = self.syncing
        self.set_syncing(False)
        try:
            yield
        finally:
            self.set_syncing(before)

    def set_syncing(self, enabled: bool) -> None:
        self.syncing = enabled

    def check_weight(self, weight: float) -> None:
        """Refuses a hand-written loop's `weight` that the latest forward call's loss cannot be a mean over."""

    def prepare_backward(self, loss: Tensor) -> Tensor:
        """Called before each backward that will run through this model. Returns the loss to start it from."""
        return loss

    def backward(self, loss: Tensor, **options: Any) -> None:
        (loss if self.scaler is None else loss * self.scaler.scale).backward(**options)

    def finish_backward(self) -> None:
        """Called after each backward that ran through this model, also one that another engine started."""

    def train_batch(self, arguments: tuple[Any, ...], weigh: WeighLoss) -> Any:
        """`training_step(*arguments)` and its backward, for an engine that `fuses_backward`."""
        raise NotImplementedError

    def idle(self) -> None:
        """Called in place of a backward on a rank that has no loss, to join the other ranks' collectives.

        In lockstep it is called only if no rank has one.
        """

    def owns(self, leaf: Tensor) -> bool:
        """Whether a leaf of an autograd graph is one of this model's parameters."""
        return leaf in self.original_names

    # The optimizer step, in this order: `settle_gradients`, any clipping, `step`, `zero_grad`.

    def select(self, *optimizers: Optimizer) -> None:
        """Chooses the optimizers that the methods below work on. With none, they cover the whole model."""
        self._selected = optimizers
        if optimizers and len(self.optimizers) > 1:
            self.optimizer = optimizers[0]

    def selected_parameters(self) -> list[Tensor]:
        return optimizer_parameters(*self._selected) if self._selected else list(self.module.parameters())

    def gradients(self) -> list[Tensor]:
        """The reduced gradients that this rank holds, as plain tensors."""
        return [parameter.grad for parameter in self.selected_parameters() if parameter.grad is not None]

    def show_gradients(self) -> None:
        """Makes the settled gradients readable as `.grad`, if that takes work. Called on every rank, for a hook."""

    def gradient_norm(self, order: float) -> Tensor:
        """The norm of the whole model's gradient, equal on all ranks."""
        return norm_of(self.gradients(), order)

    def settle_gradients(self, factor: float) -> None:
        """Makes the gradients final: multiplies them by `factor`, and undoes loss scaling."""
        if self.scaler is not None:
            factor /= self.scaler.scale
        if factor != 1:
            self.scale_gradients(factor)
        if self.scaler is not None:
            self.select(*self.optimizers)  # Nothing clears the gradient of a parameter that no optimizer has.
            # A loop may have kept the gradient of an earlier backward in this step, and add it again.
            earlier, self._scale_is_due = self._overflowed and self._scale_is_due, True
            self._overflowed = not self.gradient_norm(2).isfinite() or earlier

    def scale_gradients(self, factor: float | Tensor) -> None:
        if gradients := self.gradients():
            multiply_all(gradients, factor.to(gradients[0].device) if isinstance(factor, Tensor) else factor)

    def clip_by_norm(self, limit: float, order: float = 2.0) -> Tensor:
        norm = self.gradient_norm(order)
        self.scale_gradients((limit / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def clip_by_value(self, limit: float) -> None:
        for gradient in self.gradients():
            gradient.clamp_(-limit, limit)

    def step(self) -> bool:
        """Updates the weights. False if loss scaling skipped the step, on every rank alike."""
        self._half.check()
        if self.scaler is not None and self._scale_is_due:  # Several optimizers may step on one backward.
            self.scaler.update(self._overflowed)
            self._scale_is_due = False
        if not self._overflowed:
            self.update_weights()
        return not self._overflowed

    def update_weights(self) -> None:
        assert self.optimizer is not None
        self.optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self._selected:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        if not self._selected:
            for parameter in self.module.parameters():
                parameter.grad = None

    def broadcast_buffers(self) -> None:
        """Gives every rank the buffers of rank 0. Done before evaluating, so that no training step pays for it."""
        copy_buffers(self.module, self.site.collectives)

    def replicated_weights(self) -> dict[str, Tensor]:
        """The parameters that every rank holds whole, by name."""
        return {} if self.shards_weights else {k: v for k, v in named_parameters(self.module).items() if not is_lazy(v)}

    # Saving. Nothing is gathered or copied.

    def local_shard(self, tensor: Tensor) -> TensorShard | Tensor:
        return tensor if is_lazy(tensor) or tensor.is_sparse else TensorShard.whole(tensor)

    def weights(self) -> dict[str, Any]:
        """This rank's part of the model's state, by name. Buffers are plain tensors, so rank 0's are kept."""
        return {
            name: self.local_shard(value) if isinstance(value, nn.Parameter) else value
            for name, value in named_state(self.module).items()
            if name not in self.names.tied
        }

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        """This rank's part of the optimizer's state, by parameter name."""
        assert self.optimizer is not None
        state = self.optimizer.state
        return {
            name: map_leaves(dict(state[parameter]), Tensor, self.local_shard)
            for name, parameter in named_parameters(self.module).items()
            if state.get(parameter)
        }

    def scaler_state(self) -> dict[str, Any] | None:
        return None if self.scaler is None else {"scale": self.scaler.scale, "good_steps": self.scaler.good_steps}

    # Loading. The caller has checked the checkpoint against `names`.

    def read_like(self, live: Tensor, stored: StoredTensor) -> Tensor:
        """Reads the part of `stored` that matches this rank's part of the tensor `live`, laid out like it."""
        return stored.whole()

    def load_weights(self, stored: Mapping[str, Any]) -> None:
        with self._half.loading(stored):
            load_weights(self.module, stored, self.names.tied, self.read_like)

    def load_optimizer_state(self, stored: Mapping[str, Mapping[str, Any]]) -> None:
        """Replaces the state of the parameters in this rank's optimizer."""
        assert self.optimizer is not None
        name_of = {id(parameter): name for name, parameter in named_parameters(self.module).items()}
        state = {
            index: map_leaves(dict(stored[name_of[id(live)]]), StoredTensor, partial(self.read_like, live))
            for index, live in enumerate(optimizer_parameters(self.optimizer))
            if name_of[id(live)] in stored
        }
        self.optimizer.load_state_dict({"state": state, "param_groups": self.optimizer.state_dict()["param_groups"]})

    def load_scaler_state(self, stored: Mapping[str, Any]) -> None:
        if self.scaler is not None:
            self.scaler.scale, self.scaler.good_steps = stored["scale"], stored["good_steps"]

    # Tear-down. Tensor shards that `optimizer_state` returned earlier stay valid.

    def release(self, keep_shards: bool) -> bool:
        """Leaves a plain module with whole weights, on its original device. Called on every rank.

        With `keep_shards` the model may be too big for one rank: an engine that shards weights then leaves them
        sharded, keeps `weights` working, and returns True. Its strategy's `setup` takes such a module again.
        """
        self.broadcast_buffers()
        self.abandon()
        if not (stays_sharded := keep_shards and self.shards_weights):
            self.make_whole()
        return stays_sharded

    def move_optimizer_state_to_host(self) -> None:
        """After the last step."""
        for optimizer in self.optimizers:
            for state in optimizer.state.values():
                state.update(map_leaves(dict(state), Tensor, lambda values: values.cpu()))

    def make_whole(self) -> None:
        self.module.to(self._home)

    def abandon(self) -> None:
        """The part of `release` that needs no other rank, such as removing hooks. After a failure only this runs."""
        if self.batchnorm is not None:
            self.batchnorm.remove()
        self.cleanup.close()
        self.module.zero_grad()


class LocalEngine(Engine):
    """The engine that averages nothing: that of one device, and of evaluation where every rank has the whole model."""

    takes_new_parameters = True

    def __init__(self, module: nn.Module, optimizer: Optimizer | None, site: Site) -> None:
        super().__init__(module, optimizer, site)
        self.gradients_are_whole = site.shard[1] == 1
