"""Measures the figures that the speed model needs, for a CPU or a GPU that its table lacks."""

from collections.abc import Callable
from functools import partial
from math import log2
from statistics import median
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

from ...selection.speed.constants import CONSTANTS, Constants
from ...selection.speed.devices import DeviceFigures
from ...selection.speed.hardware import Hardware
from ...training.rank import LiveRank

_DTYPES = {"16": torch.float16, "bf16": torch.bfloat16, "32": torch.float32, "64": torch.float64}
#: The operators in one pass of one layer, which is what the speed model gives the host's time for.
_OPERATORS_IN_A_LAYER = 40
_REPEATS = 5


def measure_hardware(rank: LiveRank) -> tuple[Hardware, Constants, str]:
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
    network, network_latency = link, latency
    if ranks > 1 and dist.is_initialized():
        network, network_latency = link, latency = all_reduce(ranks, None)
        text += f", an all-reduce at {network / 1e9:,.2f} GB/s and {latency * 1e3:.2f} ms a call"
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
    return Hardware(figures, per_node, ranks, network), constants, note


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
