"""Runs one step on fake tensors, which have shapes and no memory, and records how many bytes they would take."""

import inspect
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._compat import lightning
from .._compat.torch import FakeTensorMode
from .._compat.transformers_masks import without_packing
from .._utils.rng import HostRNGState, IsolatedRNG
from .._utils.signatures import takes_positional
from .._utils.trees import map_tensors, tensors_in, with_fields
from ..errors import ConfigurationError
from ..selection.machine import Machine
from ..selection.resolver import resolve
from ..strategies.common.batch_part import BatchPart, running
from ..strategies.common.precision import Precision
from ..strategies.fully_sharded.recompute import ActivationCheckpoint
from .manual_optimization import manual_methods
from .side_effects import BlockState
from .tracker import MemoryTracker

if TYPE_CHECKING:
    from .splitting import SplitPlans

_CONTAINERS = (list, set)
_MAPPINGS = (dict, OrderedDict, defaultdict)
# How far into a layer's attributes containers are copied. One may hold itself, which `map_tree` would follow for ever.
_DEEPEST = 3


def trace(
    module: nn.Module,
    batch: object,
    precision: str | None,
    accelerator: str,
    block_of: Mapping[Tensor, int],
    recomputed: Sequence[nn.Module],
    plans: "SplitPlans | None",
    tracker: MemoryTracker | None = None,
) -> MemoryTracker:
    """A step's record, for any degrees if it has `plans`. The module and the generators stay as they were."""
    types = Precision.of(resolve(precision=precision, env={}, machine=Machine()))
    # Fake GPU tensors would start CUDA, so until something else has, the CPU's kernels are used.
    device = torch.device("cuda" if accelerator == "cuda" and torch.cuda.is_initialized() else "cpu")
    fake, tracker = _FakeTensors(device), tracker or MemoryTracker()
    try:
        with IsolatedRNG(HostRNGState.now()), warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
            warnings.simplefilter("ignore")
            swapped = fake.swapped_into(module, types.for_model(module))
            with torch.inference_mode(False), torch.enable_grad(), swapped as fakes, fake.mode, ExitStack() as hooks:
                for block in recomputed:
                    ActivationCheckpoint(block)
                tracker.watch(fakes, block_of)
                if plans:
                    from .split_tracing import follow_splits

                    follow_splits(plans, tracker, hooks)
                if not (isinstance(batch, Mapping) and "position_ids" in batch):
                    hooks.enter_context(without_packing())
                inputs = map_tensors(batch, partial(fake.like, dtype=types.inputs))
                map_tensors(inputs, tracker.add_input)
                if is_manual := not getattr(module, "automatic_optimization", True):
                    vars(module).update(manual_methods(module, tracker))
                before = BlockState(recomputed)
                with tracker:
                    with types.autocast(device):
                        loss = _loss(_step(module, inputs))
                    tracker.end_phase()
                    if loss is not None and tracker.runs_backward and not is_manual:
                        loss.backward()
                    tracker.end_phase()
                tracker.changed_twice = before.changed(tracker.written)
    except Exception as failure:
        cause = f"{type(failure).__name__}: {next(iter(str(failure).strip().splitlines()), '')}"
        problem = f"{type(module).__name__} could not run the example batch on fake tensors ({cause})."
        fix = "Give a batch as training_step takes it, or else as forward does. "
        fix += "If the step depends on its tensors' values, which fake tensors lack, leave out the batch."
        raise ConfigurationError(problem, fix) from failure
    return tracker


def _step(module: Any, batch: Any) -> Any:
    if hasattr(module, "training_step"):
        return module.training_step(*((batch, 0) if takes_positional(module.training_step, 2) else (batch,)))
    if isinstance(batch, Mapping):
        return module(**batch)
    if not isinstance(batch, list | tuple):
        return module(batch)
    # A loader's batch ends with targets that `forward` may not take.
    accepted = [count for count in range(1, len(batch) + 1) if takes_positional(module.forward, count)]
    return module(*batch[: max(accepted, default=len(batch))])


def _loss(output: Any) -> Tensor | None:
    """The step's loss, or else one that reaches all of its outputs."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = tensors_in(output if named is None else named)
    sums = [tensor.sum().real for tensor in tensors if tensor.requires_grad]
    return sum(sums[1:], sums[0]) if sums else None


class _FakeTensors:
    """Makes fake tensors in place of real ones, on one device."""

    def __init__(self, device: torch.device) -> None:
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._device = device

    def like(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        kind = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        with self.mode:
            fake = torch.empty(tensor.shape, dtype=kind, device=self._device)
            return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake

    @contextmanager
    def swapped_into(self, module: nn.Module, types: Precision) -> Iterator[dict[Tensor, Tensor]]:
        """Swaps fakes for the module's tensors, and afterwards undoes whatever the step did to its attributes."""
        fakes: dict[Tensor, Tensor] = {}

        def with_fakes(value: Any, depth: int = 0) -> Any:
            if isinstance(value, Tensor):
                if value not in fakes:
                    fakes[value] = self.like(value, types.dtype_for(value))
                return fakes[value]
            if type(value) in _MAPPINGS and depth < _DEEPEST:
                return with_fields(value, {key: with_fakes(item, depth + 1) for key, item in value.items()})
            if type(value) in _CONTAINERS and depth < _DEEPEST:
                return type(value)(with_fakes(item, depth + 1) for item in value)
            return value

        kept = [(layer, dict(vars(layer))) for layer in module.modules()]
        # A closure or a scripted layer still reaches the real weights, and would give them fake gradients.
        gradients = {weight: weight.grad for weight in module.parameters()}
        try:
            module.zero_grad()
            for layer, attributes in kept:
                vars(layer).update({name: with_fakes(value) for name, value in attributes.items()})
                # The methods that a Trainer has injected would record fake values.
                for name in ("log", "log_dict", "print"):
                    if lightning.takes_trainer(layer) or callable(inspect.getattr_static(layer, name, None)):
                        vars(layer)[name] = lambda *args, **kwargs: None
                lightning.set_device(layer, self._device)
            with running(BatchPart(0, self._device)):
                yield fakes
        finally:
            for layer, attributes in kept:
                vars(layer).clear()
                vars(layer).update(attributes)
            for weight, gradient in gradients.items():
                weight.grad = gradient
