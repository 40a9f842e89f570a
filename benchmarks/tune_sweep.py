"""Compares the pick of `accelerator-connector tune` with a full sweep, for three models on 2 CPU ranks.

    python benchmarks/tune_sweep.py [--rounds 8] [--only mlp llama convolutions]

Each script starts from a plausible but poor layout. The sweep has its own clock. It fits under every layout in turn,
from the flags as tune prints them, and times the steps in a callback. It exits with 0 only if every pick is within 10%
of the sweep's best.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from accelerator_connector import Trainer, launch, strategies
from accelerator_connector.training.callbacks import Callback

TARGET = 1.10
WARM_UP, STEPS = 3, 8
#: A layout whose quickest step takes this many times as long as the best one's gets no further round.
CONTENDER = 1.6


class Classifier(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class LanguageModel(Classifier):
    def training_step(self, batch):
        return self.net(input_ids=batch[0], labels=batch[0]).loss


def mlp():
    """The optimizer's step and the traffic outweigh the passes."""
    blocks = [nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(6)]
    return Classifier(nn.Sequential(*blocks)), [torch.randn(512, 1024), torch.randint(1024, (512,))], 4, 32


def llama():
    import transformers

    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3, "vocab_size": 2048}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=2, use_cache=False)
    return LanguageModel(transformers.LlamaForCausalLM(config)), [torch.randint(2048, (256, 64))], 1, 8


def convolutions():
    """The passes outweigh all else."""
    blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU()) for _ in range(4)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    net = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.Sequential(*blocks), *head)
    return Classifier(net), [torch.randn(512, 3, 32, 32), torch.randint(10, (512,))], 1, 32


MODELS = {build.__name__: build for build in (mlp, llama, convolutions)}
OWN_STRATEGIES = {"mlp": "fsdp", "llama": "fsdp", "convolutions": "ddp"}


def train(name, batch_size=None, **options):
    torch.manual_seed(0)
    model, tensors, own_size, samples = MODELS[name]()
    loader = DataLoader(TensorDataset(*tensors), batch_size=batch_size or own_size)
    Trainer(accelerator="cpu", devices=2, global_batch_size=samples, **options).fit(model, loader)


class StepClock(Callback):
    """It uses no hook that sees gradients, since a sharding strategy would gather them for it."""

    def __init__(self):
        self.starts = {}

    def on_train_batch_start(self, trainer, *_):
        self.starts.setdefault(trainer.global_step, time.perf_counter())


def time_steps(name, flags):
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    clock, options = StepClock(), eval(f"dict({flags})", {"FSDPStrategy": strategies.FSDPStrategy})
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    train(name, **options, **quiet, max_steps=WARM_UP + STEPS + 1, callbacks=clock)
    return [end - start for start, end in pairwise([*clock.starts.values()][WARM_UP:])]


def sweep(name, layouts, rounds):
    """Each layout's median step. Every other round goes backwards, so that a drift favours none.

    Each fit has new ranks, as a job does. After other fits, glibc keeps freed memory, and a step can be a third faster.
    """
    steps = {flags: [] for flags in layouts}
    for number in range(rounds):
        for flags in layouts[:: (-1) ** number]:
            steps[flags] += max(launch(time_steps, name, flags, devices=2), key=statistics.median)
        quickest = min(min(steps[flags]) for flags in layouts)
        layouts = [flags for flags in layouts if min(steps[flags]) < CONTENDER * quickest]
    return {flags: statistics.median(seconds) for flags, seconds in steps.items()}


def compare(name, rounds):
    """The pick's time in the sweep, over the best one's."""
    command = [sys.executable, "-m", "accelerator_connector", "tune", "--json", "--devices", "2", __file__]
    report = json.loads(subprocess.run([*command, "--train", name], stdout=subprocess.PIPE, check=True).stdout)
    layouts = [row["flags"] for row in report["ranking"] if row["allowed"]]
    swept = sweep(name, layouts, rounds)
    tuned, pick = {trial["flags"]: trial["seconds"] for trial in report["trials"]}, report["pick"]["flags"]
    print(f"\n{name}: ms a step\n{'sweep':>8}{'tune':>8}{'predicted':>11}  layout")
    for row in sorted((row for row in report["ranking"] if row["allowed"]), key=lambda row: swept[row["flags"]]):
        flags = row["flags"]
        cells = [
            f"{one * 1e3:.1f}" if one else "-" for one in (swept[flags], tuned.get(flags), row["predicted_seconds"])
        ]
        marks = " (own)" * row["is_own"] + " (pick)" * (flags == pick)
        print(f"{cells[0]:>8}{cells[1]:>8}{cells[2]:>11}  {flags}{marks}")
    ratio = swept[pick] / min(swept.values())
    own = next(row["flags"] for row in report["ranking"] if row["is_own"])
    print(f"The pick is {swept[own] / swept[pick]:.2f} times as fast as the script's own layout.")
    print(f"The pick takes {ratio:.3f} of the best of {len(layouts)} layouts (target {TARGET:.2f}).", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--train", choices=MODELS, help="be the script that tune runs")
    arguments = parser.parse_args()
    if arguments.train:
        return train(arguments.train, strategy=OWN_STRATEGIES[arguments.train], max_epochs=100)
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        return int(max(compare(name, arguments.rounds) for name in arguments.only) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
