"""The small job, as each library's users write it: a 64-128-10 MLP, SGD, 16 samples a rank.

python small.py SIDE RANKS ACCELERATOR                     one step, for timing the whole process
torchrun ... small.py all RANKS ACCELERATOR ROUNDS DATA    each side's seconds a step, interleaved, as JSON
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH_SIZE, WARM_UP, TIMED_STEPS = 16, 20, 200
QUIET = {"max_epochs": 1, "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


class OwnDataset(TensorDataset):
    """Like any class of a user's, it is read a sample at a time on every side."""


DATASETS = {"tensors": TensorDataset, "samples": OwnDataset}


class Job:
    def __init__(self, ranks, accelerator, steps, data="tensors"):
        torch.manual_seed(0)
        samples = BATCH_SIZE * ranks * steps
        self.data = DATASETS[data](torch.randn(samples, 64), torch.randint(10, (samples,)))
        self.network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.flags = {"accelerator": accelerator, "devices": ranks}
        self.ranks, self.on_gpu = ranks, accelerator == "cuda"
        self.times = []

    def loader(self, **options):
        return DataLoader(self.data, BATCH_SIZE, **options)

    def optimizer(self):
        return torch.optim.SGD(self.network.parameters(), lr=0.01)

    def loss(self, model, batch):
        self.times.append(time.perf_counter())
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def module(self, base):
        job = self

        class Module(base):
            def __init__(self):
                super().__init__()
                self.network = job.network

            def training_step(self, batch, batch_idx):
                loss = job.loss(self.network, batch)
                self.log("loss", loss)
                return loss

            def configure_optimizers(self):
                return job.optimizer()

        return Module()


def by_hand(job):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if job.on_gpu else torch.device("cpu")
    model, sampler = job.network.to(device), None
    if job.ranks > 1:
        if not dist.is_initialized():
            dist.init_process_group("nccl" if job.on_gpu else "gloo")
        model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(job.data, shuffle=False)
    optimizer = job.optimizer()
    for batch in job.loader(sampler=sampler):
        optimizer.zero_grad()
        job.loss(model, [tensor.to(device) for tensor in batch] if job.on_gpu else batch).backward()
        optimizer.step()


def lightning(job):
    import lightning

    trainer = lightning.Trainer(**job.flags, **QUIET, enable_model_summary=False)
    trainer.fit(job.module(lightning.LightningModule), job.loader())


def accelerate(job):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not job.on_gpu)
    loop(job, *accelerator.prepare(job.network, job.optimizer(), job.loader()), accelerator.backward)


def fabric(job):
    from lightning.fabric import Fabric

    loop_on(job, Fabric(**job.flags))


def trainer(job):
    from accelerator_connector import Trainer, TrainModule

    Trainer(**job.flags, **QUIET).fit(job.module(TrainModule), job.loader())


def runtime(job):
    from accelerator_connector import Runtime

    loop_on(job, Runtime(**job.flags))


def loop_on(job, helper):
    helper.launch()
    loop(job, *helper.setup(job.network, job.optimizer()), helper.setup_dataloaders(job.loader()), helper.backward)


def loop(job, model, optimizer, loader, backward):
    for batch in loader:
        optimizer.zero_grad()
        backward(job.loss(model, batch))
        optimizer.step()


# The sides of a ratio run next to each other, since the machine's speed drifts.
SIDES = {side.__name__: side for side in (lightning, fabric, accelerate, trainer, by_hand, runtime)}


def seconds_a_step(side, ranks, accelerator, data):
    job = Job(ranks, accelerator, WARM_UP + TIMED_STEPS + 1, data)
    SIDES[side](job)
    assert len(job.times) == WARM_UP + TIMED_STEPS + 1, f"{side} took {len(job.times)} steps"
    return (job.times[-1] - job.times[WARM_UP]) / TIMED_STEPS


def interleave(ranks, accelerator, rounds, data):
    samples = {side: [] for side in SIDES}
    for turn in range(rounds + 1):
        for side in reversed(SIDES) if turn % 2 else SIDES:
            samples[side].append(seconds_a_step(side, ranks, accelerator, data))
    if os.environ["RANK"] == "0":
        print(json.dumps({side: times[1:] for side, times in samples.items()}))


if __name__ == "__main__":
    side, ranks, accelerator = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    if side == "all":
        interleave(ranks, accelerator, int(sys.argv[4]), sys.argv[5])
    else:
        SIDES[side](one_step := Job(ranks, accelerator, steps=1))
        assert len(one_step.times) == 1
        if side in ("by_hand", "accelerate") and dist.is_initialized():
            dist.destroy_process_group()
