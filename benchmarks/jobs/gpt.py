"""A GPT of 7.9 million parameters with AdamW, under each back end: by hand, and through the Trainer.

torchrun ... gpt.py speed STRATEGY ACCELERATOR ROUNDS          each side's tokens a second, interleaved, as JSON
torchrun ... gpt.py memory STRATEGY ACCELERATOR SIDE STEPS     the largest peak of any rank, in bytes
"""

import gc
import json
import os
import resource
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY, WIDTH, HEADS, LAYERS, LENGTH = 2048, 384, 6, 4, 64
BATCH_SIZE, WARM_UP, TIMED_STEPS = 4, 2, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden):
        parts = self.attend(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*parts, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.mix(hidden)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.times = []

    def forward(self, tokens):
        if tokens.is_cuda:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        hidden = self.tokens(tokens[:, :-1]) + self.positions.weight
        for block in self.blocks:
            hidden = block(hidden)
        logits = functional.linear(self.norm(hidden), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def stepping(model, optimizer, zero_grad):
    def step(tokens):
        model(tokens).backward()
        optimizer.step()
        zero_grad()

    return step


def ddp(model, device):
    optimizer = model.configure_optimizers()
    return stepping(nn.parallel.DistributedDataParallel(model), optimizer, optimizer.zero_grad)


def ddp_sharded(model, device):
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(model.parameters(), optim=torch.optim.AdamW, lr=3e-4)
    wrapped = ShardedDataParallel(model, optimizer)
    return stepping(wrapped, optimizer, wrapped.zero_grad)


def fsdp(model, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = model.configure_optimizers()
    return stepping(model, optimizer, optimizer.zero_grad)


def deepspeed_stage_2(model, device):
    import deepspeed

    # As under the Trainer: gloo, rather than an op that takes minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {"train_micro_batch_size_per_gpu": BATCH_SIZE, "zero_optimization": {"stage": 2}}
    engine = deepspeed.initialize(model=model, optimizer=model.configure_optimizers(), config=config)[0]

    def step(tokens):
        engine.backward(engine(tokens))
        engine.step()

    return step


BY_HAND = {wrap.__name__: wrap for wrap in (ddp, ddp_sharded, fsdp, deepspeed_stage_2)}


def by_hand(model, data, strategy, device):
    step = BY_HAND[strategy](model.to(device), device)
    for (tokens,) in DataLoader(data, BATCH_SIZE, sampler=DistributedSampler(data, shuffle=False)):
        step(tokens.to(device))


def trainer(model, data, strategy, device):
    from accelerator_connector import Trainer

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(strategy=strategy, accelerator=device.type, max_epochs=1, **quiet).fit(model, DataLoader(data, BATCH_SIZE))


SIDES = {"by_hand": by_hand, "trainer": trainer}


def train(side, strategy, device, steps):
    """Returns the time at which each step began."""
    gc.collect()
    torch.manual_seed(0)
    data = TensorDataset(torch.randint(VOCABULARY, (steps * BATCH_SIZE * dist.get_world_size(), LENGTH + 1)))
    SIDES[side](model := GPT(), data, strategy, device)
    assert len(model.times) == steps, f"{side} took {len(model.times)} steps"
    return model.times


def speed(strategy, device, rounds):
    tokens = TIMED_STEPS * BATCH_SIZE * LENGTH * dist.get_world_size()
    samples = {side: [] for side in SIDES}
    for turn in range(int(rounds) + 1):
        for side in reversed(SIDES) if turn % 2 else SIDES:
            times = train(side, strategy, device, WARM_UP + TIMED_STEPS + 1)
            samples[side].append(tokens / (times[-1] - times[WARM_UP]))
    return {side: rates[1:] for side, rates in samples.items()}


def memory(strategy, device, side, steps):
    train(side, strategy, device, int(steps))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.tensor(torch.cuda.max_memory_allocated() if device.type == "cuda" else resident, device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


if __name__ == "__main__":
    measure, strategy, accelerator, *rest = sys.argv[1:]
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if accelerator == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    result = {"speed": speed, "memory": memory}[measure](strategy, device, *rest)
    if dist.get_rank() == 0:
        print(json.dumps(result))
    dist.destroy_process_group()
