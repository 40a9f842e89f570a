"""What the ranking of a module rests on: one trace stands for other batches and degrees, and a size for a module."""

from itertools import product

import pytest
import torch
from torch import nn

from accelerator_connector import Machine, ModelSize, estimate_memory, estimate_speed
from accelerator_connector.strategies import FSDPStrategy
from tests.selection.situations import plan
from tests.selection.speed.test_ranking import keywords
from tests.sizing.test_advice import tokens

NODE = Machine(cuda=4, device_name="H100")
SHAPE = {"layers": 3, "hidden": 1024, "heads": 8, "kv_heads": 2, "ffn": 3584, "vocab": 16000}


def llama():
    transformers = pytest.importorskip("transformers")
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    config = transformers.LlamaConfig(**dict(zip((*names, "vocab_size"), SHAPE.values(), strict=True)))
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config), lambda size: tokens(size, 2048)


def convolutions():
    with torch.device("meta"):
        blocks = [nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU()) for _ in range(3)]
    return nn.Sequential(*blocks), lambda size: torch.empty(size, 256, 16, 16, device="meta")


def wide_layers():
    """Its weights' gradients are larger than its activations, and do not grow with the batch."""
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(3))), lambda size: torch.empty(size, 4096)


@pytest.mark.parametrize("build", [pytest.param(llama, marks=pytest.mark.slow), convolutions, wide_layers])
def test_a_rows_memory_is_that_of_a_trace_of_its_own_batch(build):
    model, batch = build()
    found = plan(machine=NODE, model=model, batch=batch(2), precision="bf16-mixed", accumulate_grad_batches=4)
    rows = found.memory.ranking.rows
    kinds = {
        (row.layout.batch_size == 2, "checkpointing" in row.flags, row.layout.degrees.ranks > 1): row for row in rows
    }
    assert {other for other, _, _ in kinds} == {True, False}
    for row in kinds.values():
        flags = {"accumulate_grad_batches": 4, **keywords(row)}
        own = batch(flags.pop("batch_size", 2))
        traced = estimate_memory(model, world_size=4, precision="bf16-mixed", batch=own, accelerator="cuda", **flags)
        assert row.memory.peak == pytest.approx(traced.peak, rel=0.05), row.flags
        assert row.memory.activations == pytest.approx(traced.activations, rel=0.05), row.flags


@pytest.mark.slow
def test_a_sizes_activations_are_those_of_the_real_layers():
    model, batch = llama()
    size = ModelSize(sum(each.numel() for each in model.parameters()), gated=True, **SHAPE)
    layouts = [("ddp", {}), ("fsdp", {"tensor_parallel": 2}), ("fsdp", {"context_parallel": 2})]
    layouts.append((FSDPStrategy(activation_checkpointing=True), {}))
    for (strategy, degrees), precision in product(layouts, ("bf16-mixed", "32-true")):
        job = {"strategy": strategy, "world_size": 4, "precision": precision, "accelerator": "cuda", **degrees}
        counted, traced = estimate_memory(size, batch=(4, 2048), **job), estimate_memory(model, batch=batch(4), **job)
        assert counted.peak == pytest.approx(traced.peak, rel=0.1), job


def test_samples_that_are_no_sequences_are_counted_as_they_are():
    model, batch = convolutions()
    ranking = plan(machine=NODE, model=model, batch=batch(8), strategy="ddp").memory.ranking
    row = next(row for row in ranking.rows if row.flags == "strategy='ddp'")
    model.example_batch = batch(1)
    alone = estimate_speed(model, machine=NODE, sequence_length=1, batch_size=8, strategy="ddp")
    assert ranking.unit == "samples" and row.speed.tokens_per_second == pytest.approx(alone.tokens_per_second)
    assert not any("parallel" in row.flags for row in ranking.rows)


def test_a_module_without_products_leaves_the_choice_to_memory():
    found = plan(machine=NODE, model=nn.LayerNorm(8), batch=torch.empty(4, 8))
    assert found.strategy == "ddp" and "no FLOPs to count" in found.decision("speed").reason


@pytest.mark.parametrize("sparse", [False, True])
def test_speed_takes_no_strategy_that_would_refuse_the_model(sparse):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(8, 8192, sparse=sparse), *(nn.Linear(8192, 8192) for _ in range(8)))
    job = {"machine": NODE, "num_nodes": 4, "precision": "bf16-mixed"}
    found = plan(model=model, batch=torch.zeros(1, 8, dtype=torch.long), **job)
    assert (found.strategy == "ddp") == sparse and found.memory.ranking
