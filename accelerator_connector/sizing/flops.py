"""Counts an nn.Module's work for each token, by running it on fake tensors."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat.torch import GROUPED_MM_OPERATOR
from .._compat.transformers import pretrained_models
from .._utils.trees import first_input, tensors_in
from ..errors import ConfigurationError
from ..selection.memory.model import Weight
from ..selection.model_size import ModelSize, count_text
from ..selection.speed.work import ATTENTION_BACKWARD, Flops, ModelWork, work_of_size
from ..strategies.common.blocks import find_blocks
from .splitting import shape_of
from .tracing import trace
from .tracker import MemoryTracker

aten = torch.ops.aten
# Each product -> where its two factors start among its arguments.
_PRODUCTS = {aten.mm.default: 0, aten.addmm.default: 1, GROUPED_MM_OPERATOR: 0}
_BATCHED_PRODUCTS = {aten.bmm.default: 0, aten.baddbmm.default: 1}
_MATRICES_IN_A_LAYER = 4


class FlopCounter(MemoryTracker):
    """Counts the forward pass. Backward repeats a product for each of its factors that needs a gradient.

    torch's own counter gives nothing for the CPU's attention, and ignores a causal mask.
    """

    runs_backward = False

    def __init__(self) -> None:
        super().__init__()
        self.matmul = self.attention = Flops()
        #: How many blocks are running.
        self.depth = 0
        #: The input width and the output's elements of each product with a weight, and whether it ran in a block.
        self.products: list[tuple[int, int, bool]] = []
        #: The query width, key width and key heads of each fused attention.
        self.attentions: list[tuple[int, int, int]] = []
        #: The output's elements of each product between activations, as attention that is not fused has two.
        self.scores: list[int] = []
        #: The elements of weights that fused kernels used.
        self.uncounted = 0
        self._weights: dict[torch.UntypedStorage, int] = {}

    def watch(self, fakes: Mapping[Tensor, Tensor], block_of: Mapping[Tensor, int]) -> None:
        super().watch(fakes, block_of)
        matrices = [fake for real, fake in fakes.items() if _is_matrix(real)]
        self._weights = {fake.untyped_storage(): fake.numel() for fake in matrices}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._count(func, args, kwargs or {}, result)
        return result

    def _count(self, func: Any, args: Any, kwargs: Mapping[str, Any], result: Any) -> None:
        if (at := _PRODUCTS.get(func, _BATCHED_PRODUCTS.get(func))) is not None:
            factors = args[at : at + 2]
            flops = 2 * result.numel() * factors[0].size(-1)
            if func in _PRODUCTS or any(each.untyped_storage() in self._weights for each in factors):
                self._add_product(flops, factors, factors[0].size(-1), result)
            else:
                self.attention = self._with(self.attention, flops, _gradients(factors))
                self.scores += [result.numel()] * bool(self.depth)
        elif func is aten.convolution.default:
            is_transposed = args[6]
            flops = 2 * (args[0] if is_transposed else result).numel() * args[1].shape[1:].numel()
            self._add_product(flops, args[:2], args[0].size(1), result)
        elif "scaled_dot_product" in func.name():
            query, key, value = args[:3]
            # `is_causal` is the first bool of most kernels, and follows `compute_log_sumexp` in those with a bias.
            flags = [each for each in args if isinstance(each, bool)][0 if "flash" in func.name() else 1 :]
            share = 0.5 if kwargs.get("is_causal", flags and flags[0]) else 1
            flops = 2 * query.shape[:-1].numel() * key.size(-2) * (query.size(-1) + value.size(-1))
            self.attention = self._with(self.attention, share * flops, ATTENTION_BACKWARD * bool(_gradients(args[:3])))
            self.attentions.append((query.size(1) * query.size(-1), key.size(1) * key.size(-1), key.size(1)))
        elif "rnn" in func.name():  # Each step of the sequence meets each weight once.
            flops = 2 * args[0].shape[:-1].numel() * self._elements_of_weights(args)
            self._add_product(flops, tensors_in(args)[:2], args[0].size(-1), result[0])
        elif any(name in func.name() for name in ("trilinear", "transformer", "multi_head")):
            self.uncounted += self._elements_of_weights(args)

    def _elements_of_weights(self, args: Any) -> int:
        return sum(self._weights.get(each.untyped_storage(), 0) for each in tensors_in(args))

    def _add_product(self, flops: float, factors: Any, width: int, result: Tensor) -> None:
        self.matmul = self._with(self.matmul, flops, _gradients(factors))
        self.products.append((width, result.numel(), self.depth > 0))

    def _with(self, total: Flops, flops: float, backward: float) -> Flops:
        in_blocks = total.in_blocks + flops * (self.depth > 0)
        return Flops(total.forward + flops, total.backward + flops * backward, in_blocks)


def work_of_module(module: Any, weights: Sequence[Weight], sequence_length: int) -> ModelWork:
    """The module's work, counted on its `example_batch` or a made-up one. A Hugging Face config is the last resort."""
    (total, trained), failures = _counts(weights), []
    for runs, batch, note in _batches(module, sequence_length):
        try:
            return _work(_counted(runs, batch), batch, total, trained, sequence_length, note)
        except ConfigurationError as failure:
            failures.append(failure.problem)
    problem = next(iter(failures), f"No batch can be made up for {type(module).__name__}.")
    if size := _size_in_config(module, total, trained):
        work = work_of_size(size, sequence_length)
        return work._replace(notes=(f"{problem} So its config's shape is used.", *work.notes))
    raise ConfigurationError(problem, "Give the module an example_batch, or give a ModelSize.")


def work_of_batch(module: nn.Module, weights: Sequence[Weight], batch: object) -> ModelWork:
    """The module's work on this batch as it is. A sample that is no sequence counts as one token."""
    return _work(_counted(module, batch), batch, *_counts(weights), None, "")


def _counts(weights: Sequence[Weight]) -> tuple[int, int]:
    return sum(each.elements for each in weights), sum(each.elements for each in weights if each.trained)


def _batches(module: Any, length: int) -> Iterator[tuple[nn.Module, Any, str]]:
    """What to try in turn: the part of the module to run, a batch for it, and what that assumes."""
    if (example := getattr(module, "example_batch", None)) is not None:
        yield module, example, ""
        return
    ids = torch.empty((1, length), dtype=torch.long, device="meta")
    if len(models := pretrained_models(module)) == 1 and models[0].main_input_name == "input_ids":
        is_whole = len(list(models[0].parameters())) == len(list(module.parameters()))
        more = {"decoder_input_ids": ids} if getattr(models[0].config, "is_encoder_decoder", False) else {}
        note = "" if is_whole else f"Only the FLOPs of {type(models[0]).__name__} count. Give an example_batch."
        yield models[0], {"input_ids": ids, **more}, note
        return
    layers = [each for each in module.modules() if any(map(_is_matrix, each.parameters(recurse=False)))]
    first = next((each for each in layers if isinstance(each, nn.Embedding)), layers[0] if layers else None)
    # With as many samples as tokens, it makes no difference which of the two a model takes first.
    if isinstance(first, nn.Embedding):
        inputs, kind = ids.expand(length, -1), "token ids"
    elif first and (width := getattr(first, "in_features", None) or getattr(first, "embed_dim", None)):
        inputs = torch.empty((length, length, width), dtype=next(first.parameters()).dtype, device="meta")
        kind = f"vectors of {width} numbers"
    else:
        return
    for batch in (inputs, (inputs, inputs), {"input_ids": inputs, "labels": inputs}):
        yield module, batch, f"A sample is taken to be {length} {kind}. If it is not, give the module an example_batch."


def _counted(module: nn.Module, batch: object) -> FlopCounter:
    counter = FlopCounter()

    def move(steps: int) -> None:
        counter.depth += steps

    with ExitStack() as undo:
        # In evaluation mode nothing is recomputed, and no dropout keeps the CPU from the fused attention of a GPU.
        for layer in module.modules():
            undo.callback(setattr, layer, "training", layer.training)
            layer.training = False
        for block in find_blocks(module):
            undo.enter_context(block.register_forward_pre_hook(lambda *_: move(1)))
            undo.enter_context(block.register_forward_hook(lambda *_: move(-1)))
        trace(module, batch, None, "cpu", {}, (), None, counter)
    return counter


def _work(counter: FlopCounter, batch: Any, total: int, trained: int, length: int | None, note: str) -> ModelWork:
    if not counter.products:
        raise ConfigurationError("The module ran no matrix product or convolution, so it has no FLOPs to count.")
    if (first := first_input(batch)) is None:
        raise ConfigurationError("The example_batch has no tensor that shows its number of samples.")
    samples, notes = len(first), [note] if note else []
    # Token ids and sequences of vectors show their length. Any other sample, such as an image, is taken as it is.
    is_sequence = first.dim() == (3 if first.is_floating_point() else 2)
    traced = first.size(1) if is_sequence else length or 1
    tokens = samples * traced
    if length and not is_sequence:
        notes.append(f"Each sample of the example_batch counts as sequence_length={length} tokens.")
    length = length or traced
    if counter.uncounted:
        notes.append(f"The FLOPs of {count_text(counter.uncounted)} weights in fused layers are left out.")
    hidden = Counter(width for width, _, _ in counter.products).most_common(1)[0][0]
    _, last, in_a_block = counter.products[-1]
    logits, scores = 0 if in_a_block else last, sum(counter.scores) * length / traced
    query_width, key_width, kv_heads = max(counter.attentions, default=(hidden, hidden, None))
    return ModelWork(
        total,
        trained,
        len(counter.attentions) + len(counter.scores) // 2 or max(1, len(counter.products) / _MATRICES_IN_A_LAYER),
        length,
        Flops(*(flops / tokens for flops in counter.matmul)),
        Flops(*(flops / tokens * length / traced for flops in counter.attention)),
        hidden=hidden,
        inner=(sum(elements for _, elements, _ in counter.products) - logits + scores) / tokens,
        logits=logits / tokens,
        query_width=query_width,
        key_width=key_width,
        kv_heads=kv_heads,
        notes=tuple(notes),
    )


def _is_matrix(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and (is_lazy(weight) or weight.dim() > 1)


def _gradients(factors: Any) -> int:
    return sum(each.requires_grad for each in factors) if torch.is_grad_enabled() else 0


def _size_in_config(module: nn.Module, total: int, trained: int) -> ModelSize | None:
    config: Any = next((layer.config for layer in module.modules() if "config" in vars(layer)), None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config

    def count(name: str) -> Any:
        return getattr(config, name, None)

    if not (count("num_hidden_layers") and count("hidden_size")):
        return None
    heads, kv_heads, ffn = shape_of(config)
    if experts := count("num_experts_per_tok"):
        width = count("moe_intermediate_size") or ffn or 0
        ffn = width * (experts + (count("n_shared_experts") or 0)) + (count("shared_expert_intermediate_size") or 0)
    shape = {"layers": count("num_hidden_layers"), "hidden": count("hidden_size"), "vocab": count("vocab_size")}
    return ModelSize(total, trainable=trained, heads=heads, kv_heads=kv_heads, ffn=ffn or None, **shape)
