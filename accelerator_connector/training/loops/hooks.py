"""Finds and runs the hooks of a model, a data module and callbacks. One that would not run is refused by name."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import nn

from ..._compat.lightning import USE_CONNECT
from ..._utils.signatures import takes_positional
from ...errors import ConfigurationError
from ..module import defined_by_user, is_base_class
from . import foreign_callbacks

Hook = Callable[..., Any]
_EVALUATIONS = ("validation", "test", "predict")
#: Event -> its arguments. A callback's hook gets the trainer and the model in front of them.
EVENTS: dict[str, tuple[str, ...]] = {
    **{
        f"on_{stage}_{part}{edge}": ()
        for stage in ("train", *_EVALUATIONS)
        for part in ("", "epoch_")
        for edge in ("start", "end")
    },
    **{f"on_{stage}_batch_start": ("batch", "batch_idx") for stage in ("train", *_EVALUATIONS)},
    **{f"on_{stage}_batch_end": ("outputs", "batch", "batch_idx") for stage in ("train", *_EVALUATIONS)},
    "setup": ("stage",),
    "teardown": ("stage",),
    "on_fit_start": (),
    "on_fit_end": (),
    "on_sanity_check_start": (),
    "on_sanity_check_end": (),
    "on_before_backward": ("loss",),
    "on_after_backward": (),
    "on_before_optimizer_step": ("optimizer",),
    "on_before_zero_grad": ("optimizer",),
    "on_save_checkpoint": ("checkpoint",),
    "on_load_checkpoint": ("checkpoint",),
    "on_exception": ("exception",),
}
#: These run for each micro-batch of training.
BATCH_EVENTS = ("on_train_batch_start", "on_before_backward", "on_after_backward", "on_train_batch_end")
_PACKAGE = __name__.partition(".")[0]
_DATA_MODULE_EVENTS = ("setup", "teardown", "on_exception")
_WITH_LOADER_INDEX = {f"on_{stage}_batch_{edge}" for stage in _EVALUATIONS for edge in ("start", "end")}
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

_USE_RUNTIME = "Set automatic_optimization = False and step by hand, or write the loop with Runtime."
#: The hooks of Lightning 2 that do not run here, with what to do instead.
_LIGHTNING_ONLY = {
    "backward": "Use on_before_backward or on_after_backward. " + _USE_RUNTIME,
    "optimizer_step": "Use a scheduler, or on_before_optimizer_step. " + _USE_RUNTIME,
    "optimizer_zero_grad": "Remove it: gradients are set to None after each step.",
    "configure_gradient_clipping": "Use Trainer(gradient_clip_val=..., gradient_clip_algorithm=...).",
    "configure_sharded_model": "Rename it to configure_model.",
    **{
        f"on_{stage}_model_{mode}": f"Set the layers' modes in on_{stage}_start or on_{stage}_end."
        for stage in _EVALUATIONS
        for mode in ("eval", "train")
    },
    "on_validation_model_zero_grad": "Remove it: gradients are set to None before each validation.",
}
_NOT_HONOURED = {
    **{name: f"{fix} {USE_CONNECT}" for name, fix in _LIGHTNING_ONLY.items()},
    "tbptt_split_batch": _USE_RUNTIME,
    **{f"{step}_step_end": f"Move its work into {step}_step." for step in ("training", "validation", "test")},
    "training_epoch_end": "Keep the outputs on the model, and use on_train_epoch_end.",
    "validation_epoch_end": "Keep the outputs on the model, and use on_validation_epoch_end.",
    "test_epoch_end": "Keep the outputs on the model, and use on_test_epoch_end.",
    **{f"on_{part}_{edge}": f"Use on_train_{part}_{edge}." for part in ("epoch", "batch") for edge in ("start", "end")},
    **dict.fromkeys(("on_init_start", "on_init_end", "on_before_accelerator_backend_setup"), "Use setup."),
    "on_configure_sharded_model": "Use setup.",
    **dict.fromkeys(("on_pretrain_routine_start", "on_pretrain_routine_end"), "Use on_fit_start."),
    "on_post_move_to_device": "Use on_fit_start.",
    "on_keyboard_interrupt": "Use on_exception.",
    "on_hpc_save": "Use on_save_checkpoint.",
    "on_hpc_load": "Use on_load_checkpoint.",
    "get_progress_bar_dict": "Use self.log(..., prog_bar=True).",
}
_USE_OURS = "Use the ModelCheckpoint and EarlyStopping of accelerator_connector.training.callbacks, or write your own."


class Hooks:
    """The user's hooks for one call, by event. They follow `trainer.callbacks`, which a hook may change."""

    def __init__(self, trainer: Any, module: nn.Module, datamodule: Any) -> None:
        self.trainer, self.module, self.datamodule = trainer, module, datamodule
        #: Event -> what to call, the callbacks first. Empty for most events, which keeps a step cheap.
        self.by_event: dict[str, list[Hook]] = {}
        #: Each is called with the callbacks that are new, when the list has changed.
        self.listeners: list[Callable[[list[Any]], None]] = []
        self._stage: str | None = None
        self._collect()
        self._transfer = {
            name: getattr(owner, name)
            for owner in (module, datamodule)
            for name in _TRANSFER_HOOKS
            if defined_by_user(owner, name)
        }

    def _collect(self) -> None:
        self.callbacks: list[Any] = list(self.trainer.callbacks)
        ordered = sorted(self.callbacks, key=foreign_callbacks.is_checkpoint)
        skipped = [foreign_callbacks.skipped_events(one, EVENTS) for one in ordered]
        for event in EVENTS:
            running = [one for one, events in zip(ordered, skipped, strict=True) if event not in events]
            hooks = self.by_event[event] = self.of_callbacks(running, event)
            if defined_by_user(self.module, event):
                hooks.append(getattr(self.module, event))
            if event in _DATA_MODULE_EVENTS and defined_by_user(self.datamodule, event):
                hooks.insert(0, getattr(self.datamodule, event))

    def of_callbacks(self, callbacks: Sequence[Any], event: str) -> list[Hook]:
        owners = [one for one in callbacks if defined_by_user(one, event)]
        return [partial(getattr(one, event), self.trainer, self.module) for one in owners]

    def users_own(self, events: Iterable[str]) -> str | None:
        """The name of a hook for one of `events` that is not this library's."""
        for event in events:
            for hook in self.by_event[event]:
                function = getattr(hook, "func", hook)
                if str(getattr(function, "__module__", "")).partition(".")[0] != _PACKAGE:
                    return str(getattr(function, "__qualname__", event))
        return None

    def follow_callbacks(self) -> None:
        """Takes up a change to the list. A callback that is added after `setup` gets that hook at once."""
        while self.trainer.callbacks != self.callbacks:
            added = [one for one in self.trainer.callbacks if not any(one is known for known in self.callbacks)]
            for callback in added:
                check_callback(callback)
            self._collect()
            for listener in self.listeners:
                listener(added)
            running = [one for one in added if "setup" not in foreign_callbacks.skipped_events(one, EVENTS)]
            for hook in self.of_callbacks(running, "setup") if self._stage else ():
                hook(self._stage)

    def run_setup(self, stage: str) -> None:
        self.follow_callbacks()
        self._stage = stage
        self.run("setup", stage)

    def run(self, event: str, *args: Any) -> None:
        self.follow_callbacks()
        if hooks := self.by_event[event]:
            for hook in hooks:
                hook(*args)
            self.follow_callbacks()

    def for_loader(self, event: str, loader_index: int) -> list[Hook]:
        """An evaluation's batch hooks, with `dataloader_idx` filled in for those that take it."""

        def with_index(hook: Hook, *args: Any) -> Any:
            return hook(*args, loader_index)

        count = len(EVENTS[event]) + 1
        return [partial(with_index, hook) if takes_positional(hook, count) else hook for hook in self.by_event[event]]

    @property
    def has_transfer_hooks(self) -> bool:
        return bool(self._transfer)

    def with_transfer_hooks(self, place: Hook, device: object, loader_index: int = 0) -> Hook:
        """`place`, with the user's transfer hooks around it."""
        if not self._transfer:
            return place
        before, transfer, after = (self._transfer.get(name) for name in _TRANSFER_HOOKS)

        def with_hooks(batch: Any) -> Any:
            batch = before(batch, loader_index) if before else batch
            batch = place(transfer(batch, device, loader_index) if transfer else batch)
            return after(batch, loader_index) if after else batch

        return with_hooks


def check_model(module: object, required_methods: Sequence[str]) -> None:
    name = type(module).__name__
    if not isinstance(module, nn.Module):
        raise ConfigurationError(f"The model is a {name}, not a torch.nn.Module.", "Pass the model object first.")
    for method in required_methods:
        if not defined_by_user(module, method):
            problem = f"{name} has no {method}()."
            raise ConfigurationError(problem, f"Define {name}.{method}; docs/training.md shows how.")
    _check_steps(module)
    _check_hooks(module)


def check_callback(callback: object) -> None:
    if isinstance(callback, type) or not any(hasattr(callback, event) for event in EVENTS):
        raise ConfigurationError(f"callbacks has {callback!r}, which is not a callback object.", _USE_OURS)
    foreign_callbacks.check(callback)
    _check_hooks(callback, ("trainer", "model"))


def check_data_module(datamodule: object) -> None:
    for event in EVENTS.keys() - _DATA_MODULE_EVENTS:
        if defined_by_user(datamodule, event):
            problem = f"{type(datamodule).__name__} defines the hook {event}, which is not honoured on a data module."
            fix = "Use state_dict and load_state_dict." if "checkpoint" in event else "Move it to a callback."
            raise ConfigurationError(problem, f"{fix} {USE_CONNECT}" if "checkpoint" in event else fix)
    _check_hooks(datamodule)


def _check_steps(module: nn.Module) -> None:
    for name in (f"{stage}_step" for stage in ("training", *_EVALUATIONS)):
        parameters = inspect.signature(getattr(module, name)).parameters if defined_by_user(module, name) else ()
        for parameter in {"dataloader_iter", "optimizer_idx", "hiddens"}.intersection(parameters):
            problem = f"{type(module).__name__}.{name} takes {parameter}, which is not honoured."
            fix = f"Take (batch, batch_idx). {_USE_RUNTIME}"
            raise ConfigurationError(problem, f"{fix} {USE_CONNECT}" if parameter == "dataloader_iter" else fix)


def _check_hooks(owner: object, leading: tuple[str, ...] = ()) -> None:
    inherited = {name for cls in type(owner).__mro__ if is_base_class(cls) for name in vars(cls)}
    unknown = {name for name in inherited if name.startswith("on_")} - {*EVENTS, *_TRANSFER_HOOKS}
    fixes = dict.fromkeys(sorted(unknown), f"Move its work to a hook in docs/training.md. {USE_CONNECT}")
    fixes.update(_NOT_HONOURED)
    for name, fix in fixes.items():
        if defined_by_user(owner, name) and not isinstance(getattr(owner, name), nn.Module):
            raise ConfigurationError(f"{type(owner).__name__} defines the hook {name}, which is not honoured.", fix)
    # A hook that cannot be called would otherwise fail only after an epoch's work, or a whole fit's.
    for event in (event for event in EVENTS if defined_by_user(owner, event)):
        arguments = (*leading, *EVENTS[event])
        counts = (len(arguments), len(arguments) + (event in _WITH_LOADER_INDEX))
        if not any(takes_positional(getattr(owner, event), count) for count in counts):
            problem = f"{type(owner).__name__}.{event} does not take the arguments that this hook is given."
            fix = f"Define it as {event}({', '.join(['self', *arguments])}), or rename it if it is not meant as a hook."
            raise ConfigurationError(problem, fix)
