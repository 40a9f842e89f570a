"""The options with which `explain` is told of a model, and what it assumes where they are left out."""

import argparse
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from math import ceil
from typing import TYPE_CHECKING, Any

from .._utils.values import parse_int
from ..errors import ConfigurationError
from ..selection.degrees import Degrees
from ..selection.flags.fixes import Flags, shown, with_proven_fix
from ..selection.flags.parser import parse
from .flags import Once, spellings

if TYPE_CHECKING:
    from ..selection.memory.choice import Workload
    from ..selection.memory.model import ModelDescription

_STEP_OPTIONS = ("accumulate_grad_batches", "global_batch_size")
MODEL_OPTIONS = ("model", "optimizer", "batch", "lora", "activation_checkpointing", *_STEP_OPTIONS)

_Describe = Callable[[Mapping[str, Any]], "ModelDescription"]
_SIZE_IN_BYTES = re.compile(r"[0-9.]+ *[kmgt]i?b")
# A frozen base is loaded in the type that a mixed precision computes in.
_HALF_TYPES = {"bf16-mixed": "bfloat16", "16-mixed": "float16"}
_LORA_RANK = "16"
_MOST_LORA_RANK = 4096


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("memory and speed")
    group.add_argument("--model", action=Once, help="a size such as 7B, or a Hugging Face model's name or folder")
    group.add_argument("--optimizer", metavar="NAME", action=Once, help="adam (default), sgd, sgd_momentum, ...")
    group.add_argument("--batch", metavar="SAMPLESxTOKENS", action=Once, help="one data shard's, such as 4x2048")
    summary = f"train adapters on a frozen model; the rank is {_LORA_RANK} if left out"
    group.add_argument("--lora", metavar="RANK", nargs="?", const=_LORA_RANK, action=Once, help=summary)
    names = spellings("activation_checkpointing")
    group.add_argument(*names, action="store_const", const=True, help="recompute each block in the backward pass")
    summaries = ("the batches in a step", "the samples in a step, which lets auto vary the degrees and the batch")
    for name, summary in zip(_STEP_OPTIONS, summaries, strict=True):
        group.add_argument(*spellings(name), metavar="N", action=Once, help=summary)


def read_workload(arguments: argparse.Namespace, flags: Flags) -> "Workload | None":
    given = [name for name in MODEL_OPTIONS if getattr(arguments, name) is not None]
    if not given:
        return None
    from ..planning import with_step
    from ..selection.memory.choice import Workload
    from ..selection.memory.optimizers import kind_of
    from ..selection.memory.remedies import HOW_TO_CHECKPOINT

    shape, rank = _batch_shape(arguments.batch), _lora_rank(arguments.lora)
    if arguments.model is None:
        problem = f"--{given[0].replace('_', '-')} was given, but no model to size it for."
        raise ConfigurationError(problem, "Give --model too, or leave it out.")
    # A typo is refused before the slow imports.
    kind_of(arguments.optimizer)
    try:
        request = parse(flags)
    except ConfigurationError as refusal:
        raise with_proven_fix(refusal, flags, parse) from None
    precision = request.value("precision")
    model = (arguments.model.strip(), arguments.optimizer, shape)
    degrees = Degrees(request.value("tensor_parallel", 1), request.value("context_parallel", 1))
    checkpoints = bool(arguments.activation_checkpointing)

    def build(rank: int | None, precision: str | None) -> _Describe:
        return _from_size(*model, rank, precision) or _from_config(*model, rank, precision, degrees, checkpoints)

    describe = build(rank, precision)
    notes = [f"LoRA has rank {rank}, on every linear layer of the blocks."] if rank else []
    notes += [f"Each block is recomputed, as with {HOW_TO_CHECKPOINT}."] if checkpoints else []

    def described(options: Mapping[str, Any]) -> "ModelDescription":
        found = describe(options)
        found.checkpointing_is_a_flag, found.checkpoints = True, checkpoints
        found.notes, found.has_lora = (*found.notes, *notes), bool(rank)
        found.with_lora = cache(lambda precision: build(rank or int(_LORA_RANK), precision)(options))
        return found

    step = [getattr(arguments, name) for name in _STEP_OPTIONS]
    return Workload(described) if step == [None, None] else with_step(Workload(described), *step)


def _from_size(
    text: str, optimizer: str | None, shape: tuple[int, int] | None, rank: int | None, precision: str | None
) -> _Describe | None:
    from ..selection.memory.sized import SizeDescription
    from ..selection.model_size import ModelSize, read_count, with_adapters

    if _SIZE_IN_BYTES.fullmatch(text.lower()):
        raise ConfigurationError(f"--model {shown(text)} is in bytes.", "Give the number of parameters, such as 7B.")
    if read_count(text) is None:
        return None
    size = with_adapters(ModelSize(text), rank) if rank else ModelSize(text)
    return lambda _: SizeDescription(size, optimizer, shape, precision if precision in _HALF_TYPES else None)


def _from_config(
    text: str,
    optimizer: str | None,
    shape: tuple[int, int] | None,
    rank: int | None,
    precision: str | None,
    degrees: Degrees,
    checkpoints: bool,
) -> _Describe:
    from ..sizing.pretrained import add_lora, example_batch, from_config, ordinary_length

    model = from_config(text)
    from ..sizing.modules import ModuleDescription

    if rank:
        add_lora(model, rank, _HALF_TYPES.get(precision or "", "float32"))
    describe = partial(ModuleDescription, model, optimizer)
    if shape or (length := ordinary_length(model)) is None:
        return partial(describe, shape and example_batch(model, *shape))
    tokens = ceil(length / degrees.context) * degrees.context

    def with_one_sequence(options: Mapping[str, Any]) -> "ModelDescription":
        found = describe(example_batch(model, 1, tokens), options)
        try:
            found.phases(precision, "cpu", checkpoints, degrees)
        except ConfigurationError as refusal:  # The user gave no batch, and so has none to correct.
            found, note = describe(None, options), refusal.problem
        else:
            note = f"One sequence of {tokens:,} tokens is assumed; give --batch for yours."
        found.notes = (*found.notes, note)
        return found

    return with_one_sequence


def _batch_shape(text: str | None) -> tuple[int, int] | None:
    from ..selection.memory.sized import samples_and_tokens

    shape = samples_and_tokens(text)
    if text is not None and shape is None:
        problem = f"--batch {shown(text)} is not a number of samples and of tokens."
        raise ConfigurationError(problem, "Give both, as in --batch 4x2048.")
    return shape


def _lora_rank(text: str | None) -> int | None:
    rank = parse_int(text)
    if text is not None and not 1 <= (rank or 0) <= _MOST_LORA_RANK:
        problem = f"--lora {shown(text)} is not a rank from 1 to {_MOST_LORA_RANK:,}."
        raise ConfigurationError(problem, f"Give one, as in --lora {_LORA_RANK}.")
    return rank
