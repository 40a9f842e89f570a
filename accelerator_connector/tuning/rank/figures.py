"""Measures the figures that the speed model needs, for a CPU or a GPU that its table lacks."""

from collections.abc import Callable
from functools import partial
from math import log2
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from ...selection.speed.constants import CONSTANTS, Constants
from ...selection.speed.devices import DeviceFigures
from ...selection.speed.estimate import SpeedEstimate
from ...selection.speed.hardware import Hardware
from ...training.rank import LiveRank

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}
#: The operators in one pass of one layer, which is what the speed model gives the host's time for.
_OPERATORS_IN_A_LAYER = 40
_REPEATS = 5
_BLOCKS = 4


class SpeedFigures(NamedTuple):
    """What predicts a step's time on the trial's ranks."""

    hardware: Hardware
    constants: Constants = CONSTANTS
    #: The host's time for FSDP's hooks, for one block and micro-batch. The fitted constants need none.
    block_seconds: float = 0
    is_cpu: bool = False

    def seconds(self, speed: SpeedEstimate) -> float:
        work, _, layout = speed.inputs
        hooks = bool(layout.traffic.gathers) * layout.accumulate_grad_batches * work.layers * self.block_seconds
        # A GPU computes meanwhile.
        return speed.step_seconds + (hooks if self.is_cpu else max(0, hooks - speed.parts.compute))


def measure_figures(rank: LiveRank) -> tuple[SpeedFigures, str]:
    """On every rank at once, as they share a node in training too. Also returns a sentence that gives the figures."""
    plan, device, ranks = rank.plan, rank.device, rank.collectives.size
    is_cpu, timed = device.type == "cpu", partial(_seconds, rank)
    dtype = _DTYPES[plan.precision.partition("-")[0]]
    # A CPU without half-precision units takes seconds for a large product.
    side, elements = (512 if dtype.itemsize > 2 else 256, 1 << 23) if is_cpu else (4096, 1 << 25)
    matrix, vector = torch.ones(side, side, dtype=dtype, device=device), torch.zeros(elements, device=device)
    teraflops = 2 * side**3 / timed(lambda: matrix @ matrix) / 1e12
    memory = 2 * vector.nbytes / timed(lambda: vector.add_(1)) / 1e9
    small = torch.zeros(1, device=device, requires_grad=True)
    launch = timed(lambda: [small + 1 for _ in range(_OPERATORS_IN_A_LAYER)])
    text = f"{teraflops * 1e3:,.0f} GFLOP/s, {memory:,.1f} GB/s of memory"

    def all_reduce(size: int, group: Any) -> tuple[float, float]:
        """Its bytes a second on a link, and its latency."""
        message = vector[: elements // 4]
        latency = timed(lambda: dist.all_reduce(vector[:1], group=group))
        return 2 * (size - 1) / size * message.nbytes / timed(lambda: dist.all_reduce(message, group=group)), latency

    nodes = plan.num_nodes or 1
    per_node, link, latency = ranks // nodes, memory * 1e9, 0.0
    network, network_latency, block = link, latency, 0.0
    if ranks > 1 and dist.is_initialized():
        network, network_latency = link, latency = all_reduce(ranks, None)
        text += f", an all-reduce at {network / 1e9:,.2f} GB/s and {latency * 1e3:.2f} ms a call"
        if is_cpu or dist.get_backend() == "nccl":
            block = _block_seconds(rank)
            text += f", {block * 1e3:.2f} ms for each of FSDP's blocks"
        if 1 < per_node < ranks:
            link, latency = all_reduce(per_node, dist.new_subgroups(per_node)[0])
    name = "CPU" if is_cpu else plan.machine.device_name or f"{device.type} device"
    figures = DeviceFigures(name, "", 0, teraflops, teraflops, teraflops, memory, link / 1e9, memory, 0)
    constants = CONSTANTS._replace(
        matmul_efficiency=1,
        link_efficiency=1,
        network_efficiency=1,
        launch_seconds=launch,
        link_latency=latency / 2 / max(1, per_node - 1),
        network_latency=network_latency / 2 / max(1, log2(nodes)),
        exposed_share=1 if is_cpu else CONSTANTS.exposed_share,  # The cores that compute also send.
    )
    note = f"The predictions use figures that were measured on the ranks, as there are none for the {name}: {text}."
    return SpeedFigures(Hardware(figures, per_node, ranks, network), constants, block, is_cpu), note


def _block_seconds(rank: LiveRank) -> float:
    """The passes of one block under torch's FSDP, whose weights are too few to take any time."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    width, device = rank.collectives.size, rank.device
    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    model = nn.Sequential(*(nn.LayerNorm(width, device=device) for _ in range(_BLOCKS)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    with torch.enable_grad():
        return _seconds(rank, lambda: model(torch.ones(1, width, device=device)).sum().backward()) / _BLOCKS


def _seconds(rank: LiveRank, work: Callable[[], object]) -> float:
    """The median of a few calls, after one that is not counted."""
    rank.collectives.barrier()
    times = []
    for _ in range(1 + _REPEATS):
        start = perf_counter()
        work()
        if rank.device.type != "cpu":
            torch.accelerator.synchronize(rank.device)
        times.append(perf_counter() - start)
    return median(times[1:])
