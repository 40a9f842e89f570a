"""The public `resolve` and the estimates. They take a model in any form, and import torch only for an nn.Module."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ._utils.values import parse_bool, parse_int
from .errors import ConfigurationError
from .selection import rules
from .selection.catalog import FAMILIES, STRATEGIES
from .selection.degrees import Degrees, Ranks, check_ranks, check_split
from .selection.flags.fixes import Refused, shown, with_first_fix, with_proven_fix
from .selection.flags.parser import parse
from .selection.machine import Machine
from .selection.memory.choice import Workload
from .selection.memory.estimate import MemoryEstimate, estimate_peak
from .selection.memory.model import ModelDescription
from .selection.memory.schemes import MemorySetup
from .selection.memory.sized import SizeDescription
from .selection.memory.totals import WeightTotals
from .selection.model_size import ModelSize
from .selection.plan import Plan
from .selection.probe import gpu_memory, probe
from .selection.resolver import resolve_with_objects
from .selection.speed.estimate import SpeedEstimate, estimate_step
from .selection.speed.job import hardware_of_plan, step_layout
from .selection.speed.layouts import Layout
from .selection.speed.work import work_of_size

_SIZES = (ModelSize, int, float, str)
_MOST_RANKS = 2**24
_ONE_NODE = "Without num_nodes, hybrid sharding is counted as if all ranks were on one node."


def resolve(
    *,
    env: Mapping[str, str] | None = None,
    machine: Machine | None = None,
    model: object = None,
    optimizer: object = None,
    batch: object = None,
    accumulate_grad_batches: int | None = None,
    global_batch_size: int | None = None,
    **flags: Any,
) -> Plan:
    """The plan for these flags, or a `ConfigurationError` with the fix.

    `env` defaults to `os.environ` and `machine` to a probe; give them to try a cluster that you are not on.
    With a `model`, `auto` shards as much as it needs, and with a `batch` on a named device it takes the fastest
    layout that fits. `optimizer` and `batch` are as for `estimate_memory`, and the next two as for the Trainer.
    Resolving imports no back end, starts nothing and writes no variable.
    """
    workload = workload_of(model, optimizer, batch)
    if accumulate_grad_batches is not None or global_batch_size is not None:
        workload = with_step(workload, accumulate_grad_batches, global_batch_size)
    return resolve_with_objects(flags, env, machine, workload).plan


def estimate_memory(
    model: object,
    strategy: object = None,
    world_size: int = 1,
    precision: object = None,
    optimizer: object = None,
    *,
    batch: object = None,
    num_nodes: int | None = None,
    accelerator: str | None = None,
    accumulate_grad_batches: int = 1,
    tensor_parallel: int | str | None = None,
    context_parallel: int | str | None = None,
) -> MemoryEstimate:
    """The bytes that a rank needs to train `model`: a `ModelSize` or a module, which may be on the meta device.

    `optimizer` is a name, a class or an object, and Adam by default. With one rank's `batch`, activations are measured
    on fake tensors. Nothing is allocated, and the module is left as it was.
    """
    flags = {"strategy": strategy, "precision": precision, "accelerator": accelerator, "num_nodes": num_nodes}
    flags |= {"tensor_parallel": tensor_parallel, "context_parallel": context_parallel}
    try:
        request = parse(flags)
    except ConfigurationError as refusal:
        raise with_proven_fix(refusal, flags, parse) from None
    ranks, nodes = _count("world_size", world_size), request.value("num_nodes", 1)
    auto = {"asked": "auto", "accelerator": "cuda", "span": "one_node" if ranks > 1 else "one_rank"}
    spec = request.value("strategy") or STRATEGIES[str(rules.STRATEGY.find(auto).outcome)]
    hybrid = spec.options.get("hybrid", False)
    for impossible, action in (
        (ranks % nodes, f"divide among num_nodes={nodes}"),
        (ranks > 1 and FAMILIES[spec.family].rank_for_each == "one", f"run {spec.name}, which has one rank"),
        (ranks % (hybrid or 1), f"divide into groups of hybrid={hybrid}"),
    ):
        if impossible:
            raise ConfigurationError(f"world_size={ranks} cannot {action}.", "Give the number of ranks on all nodes.")
    accumulates = _count("accumulate_grad_batches", accumulate_grad_batches) > 1
    description = _describe(model, optimizer, batch, spec.options)
    # A module will train on this machine. A size is most likely meant for GPUs.
    kind = request.value("accelerator")
    kind = kind or ("cuda" if isinstance(model, _SIZES) or sys.modules["torch"].cuda.device_count() else "cpu")
    kind = "cuda" if kind == "gpu" else kind
    degrees = Degrees(request.value("tensor_parallel", 1), request.value("context_parallel", 1))
    if degrees.ranks > 1:
        asked = spec.family if "strategy" in request.settings else "auto"
        job = Ranks(ranks, ranks // nodes, spec.options)
        subject = f"{degrees} cannot run under {spec.name} with world_size={ranks} and num_nodes={nodes}."
        try:
            check_ranks(asked, kind, degrees, job, subject)
            check_split(description.splittable(), degrees, job)
        except Refused as refusal:
            again: Any = partial(estimate_memory, model, world_size=ranks, optimizer=optimizer, batch=batch)
            raise with_proven_fix(refusal, flags, lambda changed: again(**changed)) from None
    setup = MemorySetup(
        spec.family, spec.options, ranks, ranks // nodes, request.value("precision"), kind, accumulates, degrees
    )
    estimate = estimate_peak(description, setup, WeightTotals(description, setup.precision, kind, degrees.tensor))
    guessed = hybrid is True and "num_nodes" not in request.settings
    return replace(estimate, notes=(*estimate.notes, _ONE_NODE)) if guessed else estimate


def estimate_speed(
    model: object,
    *,
    machine: Machine | None,
    sequence_length: int,
    batch_size: int,
    accumulate_grad_batches: int = 1,
    activation_checkpointing: bool = False,
    **flags: Any,
) -> SpeedEstimate:
    """The time of one optimizer step on nodes like `machine`, or like this one for None. The job need not fit.

    `model` is a `ModelSize` or a module, which may be on the meta device. `batch_size` is that of one data shard, and
    `flags` are the Trainer's. They alone describe the job: a launcher's variables are not read.
    """
    tokens, samples = _count("sequence_length", sequence_length), _count("batch_size", batch_size)
    rounds = _count("accumulate_grad_batches", accumulate_grad_batches)
    if (checkpoints := parse_bool(activation_checkpointing)) is None:
        problem = f"activation_checkpointing={shown(activation_checkpointing)} is not a bool."
        raise ConfigurationError(problem, "Use True or False.")
    machine = replace(probe(os.environ), device_memory=gpu_memory(os.environ)) if machine is None else machine
    plan, _, strategy, _ = resolve_with_objects(flags, {}, machine)
    hardware, notes = hardware_of_plan(plan)
    description, precision = _describe(model, None, None, plan.options), plan.precision
    if plan.degrees.ranks > 1:
        try:
            check_split(description.splittable(), plan.degrees, plan.rank_counts)
        except Refused as refusal:
            raise with_first_fix(refusal) from None
    if isinstance(model, _SIZES):
        work = work_of_size(model if isinstance(model, ModelSize) else ModelSize(model), tokens)
    else:
        from .sizing.flops import work_of_module

        work = work_of_module(model, description.weights, tokens)
        precision = precision if "precision" in plan.given else description.own_precision
    if "strategy" not in plan.given and plan.world_size > 1:
        with suppress(ConfigurationError):  # Nothing fits, which is not this function's concern.
            plan = plan.for_memory(
                Workload(lambda options: description).decide(strategy, plan, machine.memory_limit(plan.accelerator))
            )
        notes.append(f"No strategy was named, so this is for {(plan.memory and plan.memory.chosen) or plan.strategy}.")
    layout = Layout(plan.outcomes.final_strategy(plan.memory), plan.degrees, samples, rounds)
    step, left_out = step_layout(layout, plan.mesh, precision, checkpoints or description.checkpoints)
    return estimate_step(work, hardware, step, (*notes, *left_out))


def workload_of(model: object, optimizer: object, batch: object) -> Workload | None:
    """What the memory stage needs, or None without a model."""
    if model is not None:
        return Workload(partial(_describe, model, optimizer, batch))
    if optimizer is not None or batch is not None:
        problem = f"{'A batch' if optimizer is None else 'An optimizer'} was given, but no model to size it for."
        raise ConfigurationError(problem, "Give the model too, or leave it out.")
    return None


def with_step(workload: Workload | None, accumulation: object, global_batch_size: object) -> Workload:
    """The workload with these two arguments of the Trainer's, of which at least one is given."""
    given = {"accumulate_grad_batches": accumulation, "global_batch_size": global_batch_size}
    counts = {name: _count(name, value) for name, value in given.items() if value is not None}
    if workload is None:
        raise ConfigurationError(f"No model was given for {' and '.join(counts)}.", "Give the model and its batch too.")
    size = counts.get("global_batch_size")
    return replace(workload, accumulation=counts.get("accumulate_grad_batches"), global_batch_size=size)


def _describe(model: Any, optimizer: object, batch: object, options: Mapping[str, Any]) -> ModelDescription:
    if isinstance(model, _SIZES):
        return SizeDescription(model if isinstance(model, ModelSize) else ModelSize(model), optimizer, batch)
    if isinstance(model, type) or not hasattr(model, "named_parameters"):
        problem = f"model={shown(model)} is neither a ModelSize nor an nn.Module."
        raise ConfigurationError(problem, "Give one, such as ModelSize('7B').")
    from .sizing.modules import ModuleDescription

    return ModuleDescription(model, optimizer, batch, options)


def _count(name: str, value: object) -> int:
    count = parse_int(value)
    if count is None or not 1 <= count <= _MOST_RANKS:
        problem = f"{name}={shown(value)} is not a whole number from 1 to {_MOST_RANKS:,}."
        raise ConfigurationError(problem, f"Give one, such as {name}=8.")
    return count
