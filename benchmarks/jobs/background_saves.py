"""How long training pauses for a save: `Runtime.save` with and without `background`, and torch's `async_save`.

All three save the same FSDP model with AdamW's state, again and again, in the same processes. A pause lasts until the
call has returned on every rank. Each save ends before the next begins. One of ours is loaded back, to check it.
"""

import argparse
import ctypes
import json
import math
import os
import shutil
import tempfile
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

from accelerator_connector import Runtime
from accelerator_connector.training.checkpoints.saver import saver

WIDTH = 1024
# A weight and AdamW's two moments, in fp32.
LAYER_MEGABYTES = 3 * 4 * WIDTH * WIDTH / 1e6


def as_torch_has_it(tensor):
    """The same memory without our subclass, which torch's side should not pay for."""
    if not isinstance(tensor, DTensor):
        return tensor
    return DTensor.from_local(tensor._local_tensor.detach(), tensor.device_mesh, tensor.placements)


def trained_state(runtime, megabytes):
    layers = math.ceil(megabytes / LAYER_MEGABYTES)
    plain = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    model, optimizer = runtime.setup(plain, torch.optim.AdamW(plain.parameters()))
    runtime.backward(model(torch.randn(2, WIDTH, device=runtime.device)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def tensors_of(state):
    tensors = {}
    for number, parameter in enumerate(state["optimizer"].param_groups[0]["params"]):
        parts = {"weight": parameter, **state["optimizer"].state[parameter]}
        tensors.update({f"{number}/{part}": as_torch_has_it(tensor) for part, tensor in parts.items()})
    return tensors


def check_loads_back(runtime, state, path):
    def shards():
        return [tensor.to_local() for tensor in tensors_of(state).values() if isinstance(tensor, DTensor)]

    sums = [shard.sum() for shard in shards()]
    for shard in shards():
        shard.zero_()
    runtime.load(path, state)
    assert [shard.sum() for shard in shards()] == sums


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that glibc has kept would hide the copy.
    return psutil.Process().memory_info().rss


def measure(runtime, arguments, folder):
    state = trained_state(runtime, arguments.megabytes)
    off_training = dist.new_group(backend="gloo")

    # Each starts a save, and returns the function that waits for it.
    def torch_async(path):
        return dcp.async_save(tensors, checkpoint_id=path, process_group=off_training).result

    def ours(path, background):
        runtime.save(path, state, background=background)
        return saver().wait

    sides = {
        "torch's async_save": torch_async,
        "our blocking save": lambda path: ours(path, background=False),
        "our background save": lambda path: ours(path, background=True),
    }
    before, extra = resident_bytes(), []
    for _ in range(arguments.repeats):
        ours(folder / "memory", background=True)()
        extra.append(round(runtime.all_reduce(resident_bytes() - before, "sum").item() / 1e6))
    check_loads_back(runtime, state, folder / "memory")
    tensors = tensors_of(state)

    pauses = {side: [] for side in sides}
    for repeat in range(arguments.repeats + 1):
        for side in sorted(sides, reverse=bool(repeat % 2)):
            runtime.barrier()
            began = time.perf_counter()
            wait = sides[side](folder / "timed")
            pause = time.perf_counter() - began
            wait()
            pauses[side].append(runtime.all_reduce(pause, "max").item())
            if runtime.is_global_zero:
                shutil.rmtree(folder / "timed")
                os.sync()
    megabytes = round(sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()) / 1e6)
    # The first round warms the sides up.
    pauses = {side: samples[1:] for side, samples in pauses.items()}
    return {"megabytes": megabytes, "extra_megabytes": extra, "pauses": pauses}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=1000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--folder", help="a folder on the disk to measure (default: the temporary folder)")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    runtime = Runtime(strategy="fsdp", accelerator=arguments.accelerator, devices=arguments.ranks)
    runtime.launch()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        result = measure(runtime, arguments, Path(runtime.broadcast(folder)))
        runtime.barrier()
    runtime.print(json.dumps(result))


if __name__ == "__main__":
    main()
