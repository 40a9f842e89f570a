"""A model as the memory arithmetic sees it: its weights, and the other tensors in each phase of a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import ConfigurationError
from ..degrees import Degrees, Shape, Splittable
from ..model_size import count_text
from ..speed.work import ModelWork
from .optimizers import OptimizerCost

#: The block number of weights that are in no block, such as a transformer's embeddings.
OUTSIDE = -1


class Weight(NamedTuple):
    """One parameter tensor, or many that are known only by their total size."""

    elements: int
    #: Empty for a number, and for many tensors. Both are taken to divide evenly.
    shape: tuple[int, ...]
    #: Bytes an element, as the model was built.
    itemsize: int
    #: A precision changes the type of floating-point weights only.
    floating: bool
    trained: bool
    cost: OptimizerCost
    block: int = OUTSIDE
    #: Its place in the optimizer's groups.
    order: int = 0
    #: The mixed precision that leaves it in half precision, since it is frozen.
    stays_under: str | None = None
    #: Tensor parallel has cut it. FSDP then takes its first dimension, however that pads.
    is_split: bool = False

    def split(self, dimension: int | None, ranks: int) -> "Weight":
        """The largest part, if it is cut along a dimension."""
        if dimension is None:
            return self
        shape = tuple(math.ceil(size / ranks) if at == dimension else size for at, size in enumerate(self.shape))
        elements = math.prod(shape) if shape else math.ceil(self.elements / ranks)
        return self._replace(elements=elements, shape=shape, is_split=True)


class StepPhase(NamedTuple):
    """The peak of the forward pass, or of the time between two gradients in the backward pass."""

    #: Activations, and what the backward pass is working on.
    live_bytes: float
    #: The fraction of all gradients that has been computed.
    gradient_fraction: float
    #: The elements of those gradients that belong to no block, or to the block that is running.
    unreduced_elements: float
    in_a_block: bool
    #: The part of `live_bytes` that grows with the samples in the batch.
    sample_bytes: float = 0


@dataclass(eq=False)
class ModelDescription:
    """A model's weights, without their values. `sized` and `sizing.modules` have the subclasses."""

    weights: list[Weight]
    notes: tuple[str, ...] = ()
    #: The number of equal blocks that the weights stand for, where they do not name their own.
    equal_blocks: int = 0
    #: The share of such weights that lies outside those blocks.
    outside_share: float = 0
    #: Bytes of the module's buffers, such as batch norm's statistics.
    buffers: int = 0
    name: str = ""
    shape: Shape = field(default_factory=Shape)
    #: Each is a value of the optimizer table's `needs`.
    optimizer_needs: tuple[str, ...] = ()
    #: False if it has weights that sharding strategies refuse.
    can_shard: bool = True
    #: The samples in the example batch, where that is known.
    samples: int | None = None
    #: The precision in which it computes where none is given.
    own_precision: str = "32-true"
    #: It has blocks to recompute, and a batch to measure that with.
    can_checkpoint: bool = False
    #: It recomputes its blocks under any strategy.
    checkpoints: bool = False
    #: The caller has a flag for that, as `explain` has, so a remedy needs no strategy object.
    checkpointing_is_a_flag: bool = False
    #: Gives it with LoRA and for a precision, which decides the frozen base's type. Only `explain` can.
    with_lora: "Callable[[str], ModelDescription] | None" = None
    has_lora: bool = False

    def __str__(self) -> str:
        total = sum(weight.elements for weight in self.weights)
        trained = sum(weight.elements for weight in self.weights if weight.trained)
        counts = f"{count_text(total)} parameters" + (f", {count_text(trained)} trained" if trained < total else "")
        return f"{self.name} ({counts})" if self.name else counts

    def splittable(self, is_complete: bool = True, counts_tokens: bool = True) -> Splittable:
        return Splittable(shapes=(self.shape,), mixes_by_attention=self.shape.heads is not None)

    def tensor_part(self, ranks: int) -> list[Weight]:
        """The weights on one rank of a tensor group."""
        return [weight.split(0, ranks) for weight in self.weights]

    def phases(
        self, precision: str | None, accelerator: str, checkpointing: bool, degrees: Degrees
    ) -> tuple[StepPhase, ...] | None:
        """The phases of one step, the forward pass's first. None without an example batch."""
        return None

    def work(self) -> ModelWork:
        """What it computes for each token of the example batch."""
        raise ConfigurationError("No batch was given.", "Give --batch to explain, or the module an example_batch.")


def size_text(size: float) -> str:
    """In powers of 1,000, as GPUs are sold."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale * 0.9995:
            amount = size / scale
            return f"{amount:.3g} {unit}" if amount < 999.5 else f"{amount:,.0f} {unit}"
    return f"{size:.0f} bytes"
