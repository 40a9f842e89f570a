"""Scores `estimate_speed` against published training runs, and refits its constants.

    python benchmarks/speed_model.py RUNS.csv [--quick] [--refit]

docs/benchmarks.md names the sources and the file's columns. Fitting needs scipy, and about a minute.
The status is 1 if a source misses its target.
"""

import argparse
import csv
import math
import sys
import timeit
from collections import defaultdict
from itertools import combinations
from statistics import mean, median
from typing import NamedTuple

from accelerator_connector import Machine, ModelSize, estimate_speed
from accelerator_connector.selection.speed.constants import CONSTANTS, Constants
from accelerator_connector.selection.speed.estimate import SpeedEstimate
from accelerator_connector.selection.speed.step import step_parts

TARGETS = {"llm-foundry": 0.07, "modalities": 0.15, "ultrascale-playbook": 0.20}
STRATEGIES = {
    "none": "ddp",
    "zero1": "deepspeed_stage_1",
    "zero2": "deepspeed_stage_2",
    "full": "fsdp",
    "hybrid": "fsdp_hybrid",
}
PRECISIONS = {"fp16-mixed": "16-mixed"}
# Every fit starts from the middle of these physical ranges and is drawn towards it, so none sees the shipped values.
RANGES = {
    "matmul_flops_per_byte": (1000, 10000),
    # The runs' own attention kernels are older than torch's, and would take this lower.
    "attention_flops_per_byte": (130, 600),
    "hidden_accesses": (5, 80),
    "inner_accesses": (1, 9),
    "logit_accesses": (1.5, 15),
    "weight_accesses": (1, 9),
    "optimizer_accesses": (7, 24),
    "launch_seconds": (3e-4, 3e-3),
    "link_efficiency": (0.5, 0.9),
    "network_efficiency": (0.3, 0.95),
    "link_latency": (1e-6, 1e-5),
    "network_latency": (5e-6, 1e-4),
    "exposed_share": (0.1, 0.8),
}
# The pull towards the middle, and the error beyond which a run counts less and less.
PULL, OUTLIER = 0.02, 0.1


class Run(NamedTuple):
    source: str
    #: Runs with the same model, hardware and tokens in a step are one sweep over layouts.
    sweep: tuple
    tokens_per_second: float
    estimate: SpeedEstimate

    def ratio(self, constants=None):
        """Predicted over measured speed. Without constants, as the public function gave it."""
        seconds = sum(step_parts(*self.estimate.inputs, constants)) if constants else self.estimate.step_seconds
        return self.estimate.tokens_per_step / seconds / self.tokens_per_second


def read_run(row):
    def number(name):
        return int(row[name]) if row[name] else None

    shape = {name: number(name) for name in ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab")}
    model = ModelSize(number("parameters"), gated=row["gated_mlp"] == "1" if row["gated_mlp"] else None, **shape)
    gpus, per_node = number("gpus"), number("gpus_per_node")
    machine = Machine(
        cuda=per_node,
        device_name=row["gpu"],
        device_memory=row["gpu_memory_gb"] + "GB" if row["gpu_memory_gb"] else None,
        network=row["internode_gbps"] + "Gbps" if row["internode_gbps"] else None,
    )
    # DeepSpeed takes no degrees here. DDP is nearest to ZeRO 1, since both send their gradients once a step.
    as_ddp = row["sharding"] == "zero1" and number("tp") * number("cp") > 1
    estimate = estimate_speed(
        model,
        machine=machine,
        sequence_length=number("seq_len"),
        batch_size=number("micro_batch"),
        accumulate_grad_batches=number("grad_accum"),
        activation_checkpointing=row["activation_checkpointing"] == "full",
        strategy="ddp" if as_ddp else STRATEGIES[row["sharding"]],
        precision=PRECISIONS.get(row["precision"], row["precision"]),
        devices=min(gpus, per_node),
        num_nodes=math.ceil(gpus / per_node),
        tensor_parallel=number("tp"),
        context_parallel=number("cp"),
    )
    sweep = (model, machine, gpus, row["seq_len"], estimate.tokens_per_step)
    return Run(row["source"], sweep, float(row["tokens_per_s_per_gpu"]) * gpus, estimate)


def origin(run):
    """vtrain-single and vtrain-multi come from one program, so they are weighed and left out together."""
    return run.source.removesuffix("-single").removesuffix("-multi")


def fit(runs):
    """The constants with the least robust error in log speed. Every origin weighs the same."""
    import numpy
    from scipy.optimize import least_squares

    low, high = numpy.log(list(RANGES.values())).T
    origins = [origin(run) for run in runs]
    counts = {name: origins.count(name) for name in set(origins)}
    weights = numpy.array([1 / (len(counts) * counts[name]) for name in origins])

    def constants(places):
        values = numpy.exp((low + high) / 2 + places * (high - low) / 2)
        return Constants(**dict(zip(RANGES, values.tolist(), strict=True)))

    def residuals(places):
        tried = constants(places)
        errors = numpy.log([run.ratio(tried) for run in runs])
        robust = numpy.sign(errors) * OUTLIER * numpy.sqrt(weights * numpy.log1p((errors / OUTLIER) ** 2))
        return numpy.concatenate([robust, PULL * places / math.sqrt(len(places))])

    # It starts just off zero, since the first step's size follows the start's.
    return constants(least_squares(residuals, numpy.full(len(RANGES), 0.1), bounds=(-1, 1), ftol=1e-4).x)


def median_error(runs, constants=None):
    return median(abs(run.ratio(constants) - 1) for run in runs)


def sweep_losses(runs, constants=None):
    """For each sweep of four layouts or more, the speed that the first pick loses, and the best of the first three."""
    sweeps = defaultdict(lambda: defaultdict(list))
    for run in runs:
        sweeps[run.sweep][run.estimate.inputs].append(run)
    for layouts in sweeps.values():
        if len(layouts) >= 4:
            # Runs that the model cannot tell apart are one layout, at their mean speed.
            ranked = sorted(layouts.values(), key=lambda same: -same[0].ratio(constants) * same[0].tokens_per_second)
            speeds = [mean(run.tokens_per_second for run in same) for same in ranked]
            yield 1 - speeds[0] / max(speeds), 1 - max(speeds[:3]) / max(speeds)


def ratio_errors(runs):
    """For each pair of layouts in a sweep, the error of their speeds' ratio as a share of the faster one's `error`."""
    sweeps = defaultdict(list)
    for run in sorted(runs, key=lambda run: -run.estimate.tokens_per_second):
        sweeps[run.sweep].append(run)
    for layouts in sweeps.values():
        # Only those near the top are ever compared for a choice.
        near = [run for run in layouts if run.estimate.tokens_per_second > 0.6 * layouts[0].estimate.tokens_per_second]
        for faster, slower in combinations(near, 2):
            if faster.estimate.inputs != slower.estimate.inputs:
                yield abs(faster.ratio() / slower.ratio() - 1) / faster.estimate.error


def print_table(header, rows):
    for cells in (header.split(" | "), ["---"] * len(header.split(" | ")), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
    print()


def report(runs, left_out):
    """Prints the tables, and says whether every target is met. `left_out` has the fit without each origin."""
    errors, sweeps, pairs, met = [], [], [], True
    for source in sorted({run.source for run in runs}):
        own = [run for run in runs if run.source == source]
        error, target, without = median_error(own), TARGETS.get(source), left_out.get(origin(own[0]))
        met &= not target or error <= target
        verdict = f"{target:.0%}: {'met' if error <= target else 'missed'}" if target else ""
        ninth = sorted(abs(run.ratio() - 1) for run in own)[int(0.9 * len(own))]
        within = mean(abs(run.ratio(without) - 1) <= run.estimate.error for run in own)
        unseen = [f"{median_error(own, without):.1%}", f"{within:.0%}"] if without else ["", ""]
        errors.append([source, len(own), f"{error:.1%}", verdict, f"{ninth:.0%}", *unseen])
        if shares := list(ratio_errors(own)):
            pairs.append([source, len(shares), f"{median(shares):.2f}"])
        for name, constants in [(source, None), *[(f"{source}, left out", without)] * bool(without)]:
            if losses := list(sweep_losses(own, constants)):
                cells = [f"{mean(each):.1%} ({max(each):.0%})" for each in zip(*losses, strict=True)]
                sweeps.append([name, len(losses), *cells])
    header = "source | runs | median error | target | 90th percentile | left out: median error | within `error`"
    print_table(header, errors)
    print_table("source | sweeps | the first pick loses: mean (worst) | the best of three", sweeps)
    print_table("source | pairs of layouts | median error of their ratio, as a share of `error`", pairs)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("csv", help="the measured runs")
    parser.add_argument("--quick", action="store_true", help="skip the fits that leave a source out")
    parser.add_argument("--refit", action="store_true", help="also print the constants that fit all runs best")
    arguments = parser.parse_args()
    with open(arguments.csv, newline="", encoding="utf-8-sig") as file:
        runs = [read_run(row) for row in csv.DictReader(file)]
    origins = set(map(origin, runs))
    left_out = () if arguments.quick or len(origins) < 2 else origins
    met = report(runs, {name: fit([run for run in runs if origin(run) != name]) for name in left_out})
    seconds = min(timeit.repeat(lambda: [step_parts(*run.estimate.inputs) for run in runs], number=1, repeat=5))
    print(f"One layout takes {seconds / len(runs) * 1e6:.1f} microseconds.")
    if arguments.refit:
        fitted = fit(runs)
        rows = [[name, *(f"{getattr(each, name):.3g}" for each in (CONSTANTS, fitted))] for name in RANGES]
        print_table("constant | shipped | refitted", rows)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
