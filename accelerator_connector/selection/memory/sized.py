"""Describes a `ModelSize` for the memory arithmetic. Its activations are counted as for Llama's layers."""

import re

from ...errors import ConfigurationError
from ..degrees import Degrees, Shape, Splittable
from ..flags.fixes import shown
from ..model_size import ModelSize, layers_of, shape_of_size
from ..speed.work import ModelWork, work_of_size
from .model import ModelDescription, StepPhase, Weight
from .optimizers import NO_COST, default_cost, needs_of, notes_on

_BATCH = re.compile(r"([0-9]{1,7}) *[x*,\u00d7] *([0-9]{1,8})")
_FLOAT32 = 4
#: Precision -> the bytes of a number in the products, and in the hidden states between them.
_ITEMSIZES = {"32-true": (4, 4), "64-true": (8, 8), "16-mixed": (2, 4), "bf16-mixed": (2, 4)}


class SizeDescription(ModelDescription):
    """`batch` is samples and tokens. `frozen_for` is the mixed precision whose half type the frozen weights have."""

    def __init__(self, size: ModelSize, optimizer: object, batch: object, frozen_for: str | None = None) -> None:
        trained = Weight(size.trainable, (), 4, True, True, default_cost(optimizer))
        rest = size.parameters - size.trainable
        frozen = Weight(rest, (), 2 if frozen_for else 4, True, False, NO_COST, stays_under=frozen_for)
        super().__init__([trained, frozen] if rest else [trained], notes_on(optimizer), layers_of(size))
        self.shape, self.optimizer_needs = Shape(size.heads, size.kv_heads, size.ffn), needs_of(optimizer)
        self._size, self._frozen_for, self._tokens = size, frozen_for, None
        if batch is not None:
            if (found := samples_and_tokens(batch)) is None:
                problem = f"A model that is known only by its size cannot run batch={shown(batch)}."
                fix = (
                    "Give the samples and tokens, as in batch=(4, 2048). Or give the model itself, on the meta device."
                )
                raise ConfigurationError(problem, fix)
            (self.samples, self._tokens), self.can_checkpoint = found, True
            self._transformer = shape = shape_of_size(size)
            self.outside_share = min(2 * shape.head, size.parameters - shape.blocks) / size.parameters
            self.notes += shape.notes

    def splittable(self, is_complete: bool = True, counts_tokens: bool = True) -> Splittable:
        return super().splittable()._replace(tokens=self._tokens)

    def work(self) -> ModelWork:
        return work_of_size(self._size, self._tokens) if self._tokens else super().work()

    def phases(
        self, precision: str | None, accelerator: str, checkpointing: bool, degrees: Degrees
    ) -> tuple[StepPhase, ...] | None:
        """The forward pass, and the backward passes of the loss, of the last block and of the first."""
        if not (self.samples and self._tokens):
            return None
        shape, size, recomputes = self._transformer, self._size, checkpointing or self.checkpoints
        hidden, tokens = shape.hidden, self.samples * self._tokens / degrees.context
        product, state = _ITEMSIZES.get(precision or "32-true", (2, 2))
        autocasts = product < state
        # A norm keeps its input in float32, its result before the weight, and that after it for each product.
        norms = hidden * (2 * (_FLOAT32 + state) + (3 + shape.widenings if autocasts else 2) * product)
        # Queries, keys, values and the output, which context parallel keeps twice; the MLP's element-wise steps.
        inner = (2 + (degrees.context > 1)) * hidden + 2 * shape.key_width + 2 * shape.widenings * shape.ffn
        block = tokens * (norms + inner * product / degrees.tensor)
        kept = shape.layers * (tokens * hidden * state if recomputes else block)
        head, logits = tokens * hidden * (_FLOAT32 + state + product), tokens * shape.vocab / degrees.tensor
        gradients = tokens * (2 * shape.ffn / degrees.tensor * product + hidden * state)
        one_block, outside = (1 - self.outside_share) / shape.layers, self.outside_share
        cast = size.trainable if self._frozen_for == precision else size.parameters
        casts = autocasts * cast * product / degrees.tensor

        def phase(sample_bytes: float, cast_share: float, done: float, in_a_block: bool) -> StepPhase:
            unreduced = size.trainable / degrees.tensor * min(done, outside + one_block)
            return StepPhase(sample_bytes + casts * cast_share, done, unreduced, in_a_block, sample_bytes)

        return (
            phase(kept + head + logits * (2 * _FLOAT32 + product * (product < _FLOAT32)), 1, 0, False),
            phase(kept + head + logits * 3 * _FLOAT32, outside if recomputes else 1, 0, False),
            phase(kept + block * recomputes + gradients, one_block if recomputes else 1, outside / 2 + one_block, True),
            phase(block + gradients, one_block, 1, True),
        )


def samples_and_tokens(batch: object) -> tuple[int, int] | None:
    """From a pair, or from text such as "4x2048"."""
    text = "x".join(map(str, batch)) if isinstance(batch, tuple | list) and len(batch) == 2 else batch
    found = _BATCH.fullmatch(text.strip().lower()) if isinstance(text, str) else None
    return (int(found[1]), int(found[2])) if found and int(found[1]) and int(found[2]) else None
