"""Which hooks of a model, a data module or a callback run. Any other is refused by name, never skipped."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from ..errors import ConfigurationError
from .module import defined_by_user, is_base_class
from .signatures import takes_positional

_STAGES = ("train", "validation", "test", "predict")
EVENTS = (
    *(
        f"on_{stage}_{part}{edge}"
        for stage in _STAGES
        for part in ("", "epoch_", "batch_")
        for edge in ("start", "end")
    ),
    "setup",
    "teardown",
    "on_fit_start",
    "on_fit_end",
    "on_sanity_check_start",
    "on_sanity_check_end",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "on_save_checkpoint",
    "on_load_checkpoint",
    "on_exception",
)
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

_OWN_LOOP = "Write the loop by hand with Runtime."
_NOT_HONOURED = {
    "backward": "Use on_before_backward or on_after_backward. " + _OWN_LOOP,
    "optimizer_step": "Use a scheduler, or on_before_optimizer_step. " + _OWN_LOOP,
    "optimizer_zero_grad": "Remove it: gradients are set to None after each step.",
    "configure_gradient_clipping": "Use Trainer(gradient_clip_val=..., gradient_clip_algorithm=...).",
    "configure_sharded_model": "Rename it to configure_model.",
    "tbptt_split_batch": _OWN_LOOP,
    **{f"{step}_step_end": f"Move its work into {step}_step." for step in ("training", "validation", "test")},
    "training_epoch_end": "Keep the outputs on the model, and use on_train_epoch_end.",
    "validation_epoch_end": "Keep the outputs on the model, and use on_validation_epoch_end.",
    "test_epoch_end": "Keep the outputs on the model, and use on_test_epoch_end.",
    **{f"on_{part}_{edge}": f"Use on_train_{part}_{edge}." for part in ("epoch", "batch") for edge in ("start", "end")},
}
_OUR_OWN = "Use the ModelCheckpoint and EarlyStopping of accelerator_connector.training.callbacks, or write a callback."


class Hooks:
    def __init__(self, trainer: object, module: nn.Module, callbacks: Sequence[object], datamodule: object) -> None:
        #: Event -> what to call, the callbacks first. Empty for most events, which keeps a step cheap.
        self.of: dict[str, list[Callable[..., Any]]] = {
            event: [partial(getattr(one, event), trainer, module) for one in callbacks if defined_by_user(one, event)]
            for event in EVENTS
        }
        for event in EVENTS:
            if defined_by_user(module, event):
                self.of[event].append(getattr(module, event))
        for event in ("setup", "teardown"):
            if defined_by_user(datamodule, event):
                self.of[event].insert(0, getattr(datamodule, event))
        self._transfer = {
            name: getattr(owner, name)
            for owner in (module, datamodule)
            for name in _TRANSFER_HOOKS
            if defined_by_user(owner, name)
        }

    def run(self, event: str, *args: Any) -> None:
        for hook in self.of[event]:
            hook(*args)

    def run_for_batch(self, event: str, args: tuple[Any, ...], loader_index: int) -> None:
        for hook in self.of[event]:
            hook(*args, loader_index) if takes_positional(hook, len(args) + 1) else hook(*args)

    def placing(self, place: Callable[[Any], Any], device: object, loader_index: int = 0) -> Callable[[Any], Any]:
        """`place`, with the user's transfer hooks around it."""
        if not self._transfer:
            return place
        before, transfer, after = (self._transfer.get(name) for name in _TRANSFER_HOOKS)

        def with_hooks(batch: Any) -> Any:
            batch = before(batch, loader_index) if before else batch
            batch = place(transfer(batch, device, loader_index) if transfer else batch)
            return after(batch, loader_index) if after else batch

        return with_hooks


def check_model(module: object, needs: Sequence[str]) -> None:
    kind = type(module).__name__
    if not isinstance(module, nn.Module):
        raise ConfigurationError(f"The model is a {kind}, not a torch.nn.Module.", "Pass the model object first.")
    for name in needs:
        if not defined_by_user(module, name):
            raise ConfigurationError(f"{kind} has no {name}().", f"Define {kind}.{name}; docs/training.md shows how.")
    if getattr(module, "automatic_optimization", True) is False and "training_step" in needs:
        raise ConfigurationError(f"{kind} sets automatic_optimization=False, which is not honoured.", _OWN_LOOP)
    check_hooks(module)


def check_callback(callback: object) -> None:
    kind = type(callback)
    if isinstance(callback, type) or not any(hasattr(callback, event) for event in EVENTS):
        raise ConfigurationError(f"callbacks has {callback!r}, which is not a callback object.", _OUR_OWN)
    for cls in kind.__mro__:
        if cls.__module__.startswith(("lightning.", "pytorch_lightning.")) and not is_base_class(cls):
            raise ConfigurationError(f"callbacks has Lightning's {cls.__name__}, which needs its Trainer.", _OUR_OWN)
    check_hooks(callback)


def check_hooks(owner: object) -> None:
    inherited = {name for cls in type(owner).__mro__ if is_base_class(cls) for name in vars(cls)}
    unknown = {name for name in inherited if name.startswith("on_")} - {*EVENTS, *_TRANSFER_HOOKS}
    fixes = {**dict.fromkeys(sorted(unknown), "Move its work to a hook in docs/training.md."), **_NOT_HONOURED}
    for name, fix in fixes.items():
        if defined_by_user(owner, name) and not isinstance(getattr(owner, name), nn.Module):
            raise ConfigurationError(f"{type(owner).__name__} defines the hook {name}, which is not honoured.", fix)
