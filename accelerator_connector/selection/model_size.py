"""A model that is known by its number of parameters, and a transformer's shape as far as that is given."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from .._utils.values import parse_number
from ..errors import ConfigurationError
from .flags.fixes import shown

_MOST_PARAMETERS = 10**15
_COUNT = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e\+?[0-9]{1,2})? *(k|m|b|bn|t|thousand|million|billion|trillion)?")
_GROUPED = re.compile(r"[0-9]{1,3}([,_ ][0-9]{3})+")
_SCALES = {"k": 3, "thousand": 3, "m": 6, "million": 6, "b": 9, "bn": 9, "billion": 9, "t": 12, "trillion": 12}
# Transformers have about 12 x layers x width^2 parameters, and are about 128 times as wide as they are deep.
_PARAMETERS_PER_LAYERS_CUBED = 12 * 128**2
_USUAL_VOCABULARY = 50_000
_GIVE_THE_SHAPE = "Its config, or a ModelSize with its shape, is more exact."


@dataclass(frozen=True, init=False)
class ModelSize:
    """A model known by its number of parameters, such as 7e9 or "7B". `trainable` is all of them unless given.

    The other fields are a transformer's shape, as far as it is known.
    """

    parameters: int
    trainable: int
    layers: int | None
    #: The width of the hidden states.
    hidden: int | None
    heads: int | None
    #: As many as `heads`, unless given.
    kv_heads: int | None
    #: The width of the MLP.
    ffn: int | None
    #: The MLP has three matrices, as Llama's has, and not two.
    gated: bool | None
    vocab: int | None

    def __init__(
        self,
        parameters: int | float | str,
        *,
        trainable: int | float | str | None = None,
        layers: int | None = None,
        hidden: int | None = None,
        heads: int | None = None,
        kv_heads: int | None = None,
        ffn: int | None = None,
        gated: bool | None = None,
        vocab: int | None = None,
    ) -> None:
        count = _checked("parameters", parameters, 1, _MOST_PARAMETERS)
        trained = count if trainable is None else _checked("trainable", trainable, 0, count)
        vars(self).update(parameters=count, trainable=trained, gated=gated)
        kv_heads = heads if kv_heads is None else kv_heads
        shape = {"layers": layers, "hidden": hidden, "heads": heads, "kv_heads": kv_heads, "ffn": ffn, "vocab": vocab}
        for name, value in shape.items():
            vars(self)[name] = None if value is None else _checked(name, value, 1, count, "Give one, or leave it out.")
        if not isinstance(gated, bool | None):
            raise ConfigurationError(f"The model's gated={shown(gated)} is not a bool.", "Use True or False.")
        if self.heads and self.kv_heads and self.heads % self.kv_heads:
            problem = f"The model's kv_heads={self.kv_heads} does not divide its heads={self.heads}."
            raise ConfigurationError(problem, "Give the num_key_value_heads and num_attention_heads of its config.")

    def __repr__(self) -> str:
        return f"ModelSize({', '.join(f'{name}={value}' for name, value in vars(self).items() if value is not None)})"


class TransformerShape(NamedTuple):
    """A `ModelSize`'s shape, in which what was left open follows from the number of parameters."""

    layers: int
    hidden: float
    key_width: float
    ffn: float
    #: The MLP's matrices that widen the hidden state: two if it is gated.
    widenings: int
    vocab: float
    #: The parameters of the output layer, and those of the blocks that one token uses.
    head: float
    blocks: float
    #: What was guessed.
    notes: tuple[str, ...]


def shape_of_size(size: ModelSize) -> TransformerShape:
    total, layers = size.parameters, layers_of(size)
    if size.hidden and not size.layers:
        layers = max(1, round(total / (12 * size.hidden**2)))
    hidden = size.hidden or math.sqrt(total / (12 * layers))
    key_width = hidden * size.kv_heads / size.heads if size.heads and size.kv_heads else hidden
    vocab = size.vocab or min(_USUAL_VOCABULARY, total / (3 * hidden))
    head, projections = min(vocab * hidden, total), 2 * hidden * (hidden + key_width)
    # With the embedding tied to the head, all other parameters are the blocks'.
    blocks, widenings = total - head, 2 if size.gated else 1
    ffn = size.ffn or max(blocks / layers - projections, 0) / ((widenings + 1) * hidden)
    if size.ffn and size.gated is None:
        widenings = 2 if layers * (projections + 3 * hidden * ffn) <= blocks else 1
    notes = []
    shape = {"layers": layers, "hidden": hidden, "ffn": ffn, "vocab": vocab}
    if guessed := [f"{name}={value:.0f}" for name, value in shape.items() if getattr(size, name) is None]:
        notes.append(f"The model is taken to be a dense transformer with {', '.join(guessed)}. {_GIVE_THE_SHAPE}")
    if size.layers and size.hidden and size.ffn:
        blocks = min(blocks, layers * (projections + (widenings + 1) * hidden * ffn))
        if total > 1.25 * (blocks + 2 * head):
            notes.append(
                f"By its shape, a token uses {count_text(round(blocks + head))} of the {count_text(total)} parameters. "
                "The rest are taken to be other experts, so ffn must be the width of all of a token's experts together."
            )
    return TransformerShape(layers, hidden, key_width, ffn, widenings, vocab, head, blocks, tuple(notes))


def with_adapters(size: ModelSize, rank: int) -> ModelSize:
    """The frozen model with LoRA on each matrix of its blocks, whose inputs and outputs add up to about 18 widths."""
    layers = layers_of(size)
    adapters = round(rank * layers * 18 * math.sqrt(size.parameters / (12 * layers)))
    return ModelSize(size.parameters + adapters, trainable=adapters)


def layers_of(size: ModelSize) -> int:
    return size.layers or max(12, round((size.parameters / _PARAMETERS_PER_LAYERS_CUBED) ** (1 / 3)))


def read_count(value: object) -> float | None:
    """A number, or text such as "7B", "1.5 billion", "7e9" or "124,000,000"."""
    if not isinstance(value, str):
        return parse_number(value) if hasattr(value, "__float__") else None
    text = " ".join(value.lower().split())
    found = _COUNT.fullmatch(re.sub("[,_ ]", "", text) if _GROUPED.fullmatch(text) else text)
    return found and float(round(float(found[1][:30] + (found[2] or "")) * 10 ** _SCALES.get(found[3], 0), 3))


def _checked(name: str, value: object, least: int, most: int, fix: str = "") -> int:
    count = read_count(value)
    if count is None or not least <= count <= most or not math.isclose(count, round(count), rel_tol=1e-4):
        problem = f"The model's {name}={shown(value)} is not a whole number from {least} to {most:,}."
        raise ConfigurationError(problem, fix or "Give a count, such as 7_000_000_000, '7B' or '124M'.")
    return round(count)


def count_text(count: int) -> str:
    for unit, scale in (("T", 10**12), ("B", 10**9), ("M", 10**6)):
        if count >= scale:
            return f"{count / scale:.4g}{unit}"
    return f"{count:,}"
