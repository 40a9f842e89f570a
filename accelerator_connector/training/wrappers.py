"""What `Runtime.setup` and `setup_dataloaders` hand back to a hand-written loop."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..errors import ConfigurationError
from ..strategies.engine import Engine
from .data.feed import Feed
from .module import defined_by_user
from .update import Update

if TYPE_CHECKING:
    from .runtime import Runtime

_USE_SAVE = "Use runtime.save(path, {...}) and runtime.load(path, {...}), on every rank."


class PreparedModel(nn.Module):
    """The user's model behind its strategy. Calls, also of the model's own methods, go through the strategy."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.module = engine.module
        self.training = engine.module.training
        self._engine = engine
        #: A forward call with gradients has not yet had its backward.
        self._awaits_backward = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("__call__", *args, **kwargs)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        if torch.is_grad_enabled():
            vars(self)["_awaits_backward"] = True
        if engine.site.precision.inputs is not None:
            args, kwargs = engine.place((args, kwargs))
        return engine.call(method, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = vars(self)["_modules"]["module"]
        if name == "module":
            return module
        value = getattr(module, name)
        return partial(self._call, name) if inspect.ismethod(value) and defined_by_user(module, name) else value

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._engine.optimizer is None:
            self.module.zero_grad()
        else:
            self._engine.zero_grad()

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)


class PreparedOptimizer(Optimizer):
    """The user's optimizer behind its strategy. Schedulers work on either."""

    def __init__(self, engine: Engine) -> None:
        # Optimizer.__init__ is left out: every attribute is the user's optimizer's.
        self._engine = engine
        self._update = Update(engine)
        #: Whether loss scaling skipped the last step, so that a scheduler should not advance.
        self.step_was_skipped = False
        self._had_backward = False
        self._settled = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_engine"].optimizer, name)

    def _settle(self) -> None:
        if not self._had_backward:
            raise ConfigurationError(
                "The optimizer was stepped, or its gradients clipped, with no runtime.backward through the model "
                "that runtime.setup returned. The gradients would not be those of all ranks.",
                "Call the model that setup returned, and replace loss.backward() with runtime.backward(loss).",
            )
        if not self._settled:
            self._update.settle()
            self._settled = True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._settle()
        self.step_was_skipped = not self._engine.step()
        self._had_backward = self._settled = False
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.zero_grad()
        self._update.forget()
        self._had_backward = self._settled = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigurationError("A parameter group was added after runtime.setup.", "Add every group before it.")

    def state_dict(self) -> dict[str, Any]:
        return self._whole("state_dict").state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._whole("load_state_dict").load_state_dict(state_dict)

    def _whole(self, method: str) -> Optimizer:
        if not self._engine.optimizer_is_whole:
            strategy = self._engine.site.plan.strategy
            raise ConfigurationError(f"Under {strategy!r}, optimizer.{method}() has only one rank's share.", _USE_SAVE)
        assert self._engine.optimizer is not None
        return self._engine.optimizer


class PreparedLoader:
    """This rank's batches of the user's loader, on its device."""

    def __init__(self, runtime: "Runtime", loader: Any, feed: Feed, place: Callable[[Any], Any] | None) -> None:
        self._runtime, self._loader, self._feed, self._place = runtime, loader, feed, place
        self._epoch = 0
        self._in_epoch = False
        #: The running batch repeats another, so that this rank keeps step. `backward` gives it no weight.
        self.is_filler = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_loader"], name)

    def __len__(self) -> int:
        if self._feed.rounds is None:
            raise TypeError("the length of this loader is not known")
        return self._feed.rounds

    def __iter__(self) -> Iterator[Any]:
        runtime, place = self._runtime, self._place
        engines = [model._engine for model in runtime._models]
        lockstep = any(engine.evaluates_in_lockstep for engine in engines)
        training = torch.is_grad_enabled() and any(engine.module.training for engine in engines)
        if not training:
            for engine in engines:
                engine.share_buffers()
        self._feed.fillers = True
        self._epoch += self._in_epoch  # the last pass was left early
        self._in_epoch = True
        outer_turn, joint_calls, first = runtime._turn, runtime._joint_calls, True
        try:
            for turn in self._feed.epoch(self._epoch):
                self.is_filler = not turn.size
                # A filler is only handed out where the loop's body needs this rank.
                if turn.size or lockstep or runtime._joint_calls != joint_calls or (first and training):
                    runtime._turn = turn
                    yield turn.batch if place is None else place(turn.batch)
                first = False
            self._epoch, self._in_epoch = self._epoch + 1, False
        finally:
            runtime._turn, self.is_filler = outer_turn, False

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "data": self._feed.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._in_epoch = state["epoch"], False
        self._feed.restore(state["data"])
