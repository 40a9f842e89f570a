"""A recomputed block trains as a plain one does, or else `auto` does not recompute it."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

from accelerator_connector import Machine, resolve, seed_everything
from accelerator_connector.strategies.fully_sharded.recompute import ActivationCheckpoint


class Block(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.first, self.second, self.effect = nn.Linear(8, 8), nn.Linear(8, 8), effect
        self.calls, self.seen, self.total = 0, [], torch.zeros(8)
        self.register_buffer("average", torch.zeros(8))

    def forward(self, inputs):
        return self.second(self.effect(self, self.first(inputs)).tanh()).tanh()


def in_place(block, hidden):
    scaled = hidden * (1 + block.average)
    block.average.data.lerp_(hidden.detach().mean(0), 0.5)
    return scaled


def assigned(block, hidden):
    block.average = (block.average + hidden.detach().mean(0)) / 2
    return hidden * block.average


def counted(block, hidden):
    block.calls += 1
    return hidden / block.calls


def cached(block, hidden):
    if not hasattr(block, "is_cached"):
        block.average, block.is_cached = torch.rand(8), True
    return hidden * block.average


REPEATABLE = {
    "a buffer in place": in_place,
    "an assigned buffer": assigned,
    "a counter": counted,
    "a cache": cached,
    "Python's generator": lambda block, hidden: hidden * random.uniform(0.5, 1.5),
    "NumPy's generator": lambda block, hidden: hidden * np.random.uniform(0.5, 1.5),
}


@pytest.mark.parametrize("name", REPEATABLE)
def test_a_recomputation_repeats_the_forward_and_leaves_nothing(name):
    def train(recomputes):
        seed_everything(0)
        model = nn.Sequential(Block(REPEATABLE[name]), Block(REPEATABLE[name]))
        for block in model if recomputes else ():
            ActivationCheckpoint(block)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for inputs in torch.randn(3, 4, 8):
            optimizer.zero_grad()
            model(model(inputs)).square().mean().backward()
            optimizer.step()
        return model.state_dict(), model[0].calls, random.random(), np.random.random()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_a_compiled_model_runs_its_recomputed_blocks():
    def train(recomputes):
        seed_everything(0)
        model = nn.Sequential(Block(in_place), nn.Linear(8, 1))
        if recomputes:
            ActivationCheckpoint(model[0])
        (torch.compile(model, backend="eager") if recomputes else model)(torch.randn(4, 8)).sum().backward()
        return model[0].average, model[0].first.weight.grad

    torch.testing.assert_close(train(True), train(False))


def test_a_copy_of_a_recomputed_block_uses_its_own_state():
    ActivationCheckpoint(block := Block(counted))
    for other in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        other(torch.ones(4, 8)).sum().backward()
        assert (block.calls, other.calls) == (0, 1)


def drawing(block, hidden):
    return hidden * block.generator.random()


@pytest.mark.parametrize(
    ("effect", "cause"),
    [
        (in_place, None),
        (lambda block, hidden: block.seen.append(0) or hidden, "Block.seen"),
        (lambda block, hidden: hidden + block.total.add_(1), "Block.total"),
        (drawing, "Block.generator"),
    ],
)
def test_auto_ranks_checkpointing_only_for_blocks_that_it_repeats(effect, cause):
    model = nn.Sequential(*[Block(effect) for _ in range(3)])
    for block in model if effect is drawing else ():
        block.generator = random.Random(0)
    machine = Machine(device_name="H100", device_memory="80GB")
    plan = resolve(model=model, batch=torch.ones(4, 8), devices=2, accelerator="cpu", machine=machine, env={})
    ranking = plan.memory.ranking
    assert any("activation_checkpointing" in row.flags for row in ranking.rows) == (cause is None)
    assert cause is None or cause in " ".join(ranking.notes)
