"""A job as the step's arithmetic sees it: its hardware, and its layout."""

from ...errors import ConfigurationError
from ..catalog import FAMILIES
from ..mesh import Mesh
from ..outcomes import PlanFields
from .hardware import Hardware, hardware_of
from .layouts import Layout
from .step import StepLayout
from .traffic import traffic_of

_UNCOUNTED_OPTIONS = ("ddp_comm_hook", "balance", "tensor_plan", "context_plan", "auto_wrap_policy")


def hardware_of_plan(plan: PlanFields) -> tuple[Hardware, list[str]]:
    """The job's GPUs, and what was assumed. CPU ranks on a machine with a `device_name` and no GPU rehearse them."""
    machine = plan.machine
    rehearses = plan.accelerator == "cpu" and machine.device_name and not machine.cuda
    if plan.accelerator != "cuda" and not rehearses:
        problem = f"Speed is estimated only for GPUs, but the accelerator is {plan.accelerator} ({machine})."
        raise ConfigurationError(problem, "Describe a GPU node, as in machine=Machine(cuda=8, device_name='H100').")
    if len(set(plan.devices)) < len(plan.devices) and not rehearses:
        problem = f"Speed cannot be estimated for ranks that share a GPU ({', '.join(plan.devices)})."
        raise ConfigurationError(problem, "Give each rank its own.")
    driven = len(plan.devices) if FAMILIES[plan.family].rank_for_each == "node" else 1
    ranks_here = plan.world_size // plan.num_nodes if plan.num_nodes else plan.local_world_size or 1
    hardware, notes = hardware_of(machine, ranks_here * driven, plan.world_size * driven)
    return hardware, [*notes, "Each CPU rank stands in for such a GPU."] if rehearses else notes


def step_layout(layout: Layout, mesh: Mesh, precision: str, checkpoints: bool) -> tuple[StepLayout, list[str]]:
    """The layout's step, and notes on what it leaves out. With `checkpoints`, the model recomputes by itself."""
    (spec, _, batch_size, rounds), parts = layout, 1
    if mesh.pipelined:  # As the strategy does, it takes the next number that divides the batch.
        least = min(spec.options.get("microbatches") or 4 * mesh.shard, batch_size)
        parts = next(count for count in range(least, batch_size + 1) if batch_size % count == 0)
    policy = spec.options.get("activation_checkpointing", False)
    notes = [f"The option {name} is not counted." for name in _UNCOUNTED_OPTIONS if spec.options.get(name)]
    if policy and policy is not True:
        notes.append("The activation_checkpointing policy is counted as if it named every block.")
    if spec.name != spec.family:
        notes.append(f"{spec.name} is counted as {spec.family}.")
    traffic = traffic_of(spec.family, spec.options)
    return StepLayout(mesh, traffic, precision, batch_size, rounds, checkpoints or bool(policy), parts), notes
