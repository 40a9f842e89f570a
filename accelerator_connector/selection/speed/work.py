"""What a model computes and moves for each token, and how that follows from a `ModelSize`."""

from typing import NamedTuple

from ..model_size import ModelSize, shape_of_size

#: Fused attention's backward has five products, where its forward has two.
ATTENTION_BACKWARD = 2.5


class Flops(NamedTuple):
    """FLOPs for each token."""

    forward: float = 0
    backward: float = 0
    #: The part of `forward` that activation checkpointing repeats.
    in_blocks: float = 0


class ModelWork(NamedTuple):
    """A whole model at one sequence length. `sizing.flops` counts the same for an nn.Module."""

    parameters: float
    trained: float
    layers: float
    sequence_length: int
    #: The products with weights, of which a token meets only its own experts'; and those between tokens.
    matmul: Flops
    attention: Flops
    #: A token's elements: in one hidden state, in the outputs of all layers' matrices, and in its logits.
    hidden: float
    inner: float
    logits: float
    #: Its elements in one layer's queries, and in one layer's keys; and the heads of those keys.
    query_width: float
    key_width: float
    kv_heads: int | None = None
    notes: tuple[str, ...] = ()


def work_of_size(size: ModelSize, sequence_length: int) -> ModelWork:
    """A decoder with causal attention."""
    total, shape = size.parameters, shape_of_size(size)
    layers, hidden, key_width, ffn, widenings, vocab, head, blocks, notes = shape
    forward, pairs = 2 * (blocks + head), 2 * layers * hidden * sequence_length
    if size.trainable < total:
        notes += ("The trained weights are taken to lie in every layer, as adapters do.",)
    return ModelWork(
        total,
        size.trainable,
        layers,
        sequence_length,
        # A frozen matrix still passes the gradient back to its input.
        matmul=Flops(forward, forward * (1 + size.trainable / total), 2 * blocks),
        attention=Flops(pairs, ATTENTION_BACKWARD * pairs, pairs),
        hidden=hidden,
        inner=layers * (3 * hidden + 2 * key_width + widenings * ffn),
        logits=vocab,
        query_width=hidden,
        key_width=key_width,
        kv_heads=size.kv_heads,
        notes=notes,
    )
