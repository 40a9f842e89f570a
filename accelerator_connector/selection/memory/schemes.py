"""The memory schemes: what one rank keeps under each way of dividing a model. Each family in the catalog names one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..catalog import FAMILIES
from ..degrees import Degrees
from ..mesh import ranks_per_copy
from .totals import Totals, WeightTotals

HALF_ITEMSIZE = 2
_WORKING_PRECISION = {"16-mixed": "16-true", "bf16-mixed": "bf16-true"}
# DeepSpeed's defaults, in elements. A user's config may change them.
_ZERO_DEFAULTS = {
    "sub_group_size": 1e9,
    "stage3_param_persistence_threshold": 1e5,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
}


class MemorySetup(NamedTuple):
    """All that an estimate depends on, beside the model."""

    family: str
    options: Mapping[str, Any]
    world_size: int
    #: None where it is not known, or differs between nodes.
    ranks_per_node: int | None
    #: None keeps the model's own types.
    precision: str | None
    accelerator: str
    #: Gradients stay from one batch to the next.
    accumulates: bool = False
    degrees: Degrees = Degrees()
    #: The samples in a micro-batch, where that is not the example batch.
    batch_size: int | None = None

    @property
    def mixed(self) -> bool:
        return self.precision in _WORKING_PRECISION

    @property
    def working_precision(self) -> str | None:
        """For a strategy that mixes precisions with a half-precision copy of the weights, not with autocast."""
        return _WORKING_PRECISION.get(self.precision or "", self.precision)


class Footprint(NamedTuple):
    """The bytes that a strategy keeps on one rank's device, apart from activations."""

    parameters: float
    gradients: float
    optimizer: float
    #: Temporary memory during the optimizer's step.
    step_scratch: float
    #: The precision that the forward and backward passes run in.
    compute_precision: str | None
    #: Buffers that stay from set-up on.
    persistent: float = 0
    #: Temporary memory during the passes: outside the model's blocks, and inside one.
    outside_blocks: float = 0
    inside_block: float = 0
    #: Bytes for each element of a gradient that is not reduced until the rest of its block is ready.
    unreduced_itemsize: float = 0
    #: Temporary memory when the backward pass ends.
    backward_end: float = 0
    #: The gradients' memory is not freed between steps.
    keeps_gradients: bool = False
    #: What was moved to the host.
    offloaded: float = 0
    #: The fraction of the model's layers that run here.
    layer_fraction: float = 1

    def offload(self, fields: list[str], to_host: bool = True) -> "Footprint":
        """With these fields moved off the device, to the host or else to a disk."""
        changes: dict[str, Any] = dict.fromkeys(fields, 0)
        if "optimizer" in fields:  # The optimizer's step runs where its state is.
            changes["step_scratch"] = 0
        moved = sum(getattr(self, name) for name in fields) if to_host else 0
        return self._replace(**changes, offloaded=self.offloaded + moved)


def _footprint(own: Totals, precision: str | None, **extras: Any) -> Footprint:
    """A rank that has the parameters, gradients and optimizer state of the weights `own`."""
    return Footprint(own.nbytes, own.trained_bytes, own.state_bytes, own.step_scratch, precision, **extras)


def _replicated(totals: WeightTotals, setup: MemorySetup) -> Footprint:
    return _footprint(totals.whole, setup.precision)


def _bucketed(totals: WeightTotals, setup: MemorySetup) -> Footprint:
    """DDP's buckets are a second copy of the gradients, unless the gradients are views of them."""
    if setup.options.get("gradient_as_bucket_view"):
        return _footprint(totals.whole, setup.precision, keeps_gradients=True)
    return _footprint(totals.whole, setup.precision, persistent=totals.whole.trained_bytes)


def _sharded_states(totals: WeightTotals, setup: MemorySetup) -> Footprint:
    """Every rank has all parameters, and the gradients and optimizer state of those that it owns."""
    whole, own = totals.whole, totals.by_owner(setup.world_size)
    others = whole.trained_bytes - own.trained_bytes
    # Other ranks' gradients stay until they are sent, and while they accumulate none are.
    unsent = others if setup.accumulates else min(others, 2 * whole.largest_gradient_bytes)
    return _footprint(own._replace(nbytes=whole.nbytes), setup.precision, outside_blocks=unsent, inside_block=unsent)


def _fully_sharded(totals: WeightTotals, setup: MemorySetup) -> Footprint:
    """Every rank has a shard of each tensor, and gathers a block's weights while it runs."""
    reshards, sharing = setup.options.get("reshard_after_forward", True), setup.degrees.tensor
    if FAMILIES[setup.family].divides == "state":
        sharing = ranks_per_copy(setup.options, setup.world_size, setup.ranks_per_node)
    own = totals.by_dimension(sharing // setup.degrees.tensor)
    root, next_block, mixed = totals.outside_blocks, totals.second_largest_block, setup.mixed

    def gathered(weights: Totals) -> float:
        return weights.elements * HALF_ITEMSIZE if mixed else weights.nbytes

    unsent = totals.whole.trained_bytes if setup.accumulates and not reshards else 0
    in_use = unsent + gathered(root if reshards else totals.whole) + gathered(totals.largest_block)
    gradient_itemsize = HALF_ITEMSIZE if mixed else own.trained_bytes / (own.trained_elements or 1)
    footprint = _footprint(
        own,
        setup.working_precision,
        outside_blocks=in_use,
        # One block runs while the next arrives, and the gradients of the one before are being sent.
        inside_block=in_use + gathered(next_block) + next_block.trained_bytes,
        unreduced_itemsize=gradient_itemsize,
        backward_end=max(root.trained_elements * gradient_itemsize + root.trained_bytes, 2 * gathered(root)),
    )
    offloads = setup.options.get("cpu_offload") and setup.accelerator != "cpu"
    return footprint.offload(["parameters", "gradients", "optimizer"]) if offloads else footprint


def _pipeline_stages(totals: WeightTotals, setup: MemorySetup) -> Footprint:
    """Every rank has an equal share of the layers."""
    stages = setup.world_size
    return _footprint(totals.evenly(stages), setup.precision, keeps_gradients=True, layer_fraction=1 / stages)


def _zero(totals: WeightTotals, setup: MemorySetup) -> Footprint:
    """DeepSpeed's three ZeRO stages, with or without offload."""
    options, whole, stage = setup.options, totals.whole, setup.options.get("stage", 2)
    config = {**_ZERO_DEFAULTS, "reduce_bucket_size": min(max(whole.elements / 16, 2**20), 2**27)}
    given = options.get("config", {}).get("zero_optimization", {})
    config.update({key: given[key] for key in config if isinstance(given.get(key), int | float)})
    # Bytes for each element of the working copy and of its gradients.
    itemsize = HALF_ITEMSIZE if setup.mixed else whole.nbytes / (whole.elements or 1)
    bucket = min(whole.elements, config["reduce_bucket_size"]) * itemsize
    if stage == 3:
        footprint, own = _zero_3(totals, setup, itemsize, bucket, config), totals.evenly(setup.world_size)
    else:
        footprint, own = _zero_1_or_2(totals, setup, itemsize, bucket, stage), whole

    # Frozen weights keep their unrounded values on the host.
    unrounded = own.nbytes - own.trained_bytes if setup.mixed else 0
    on_disk = options.get("offload_device") == "nvme"
    if setup.accelerator == "cpu" and not on_disk:
        return footprint._replace(parameters=footprint.parameters + unrounded)
    moved = ["parameters"] if options.get("offload_parameters") else []
    if options.get("offload_optimizer"):
        moved = ["optimizer", "gradients", *moved] if stage > 1 else ["optimizer", *moved]
    return footprint._replace(offloaded=unrounded).offload(moved, to_host=not on_disk)


def _zero_1_or_2(totals: WeightTotals, setup: MemorySetup, itemsize: float, bucket: float, stage: int) -> Footprint:
    """Every rank has all weights. Stage 1 keeps all gradients until the step, and stage 2 only its shard."""
    whole, shard = totals.whole, totals.evenly(setup.world_size)
    all_gradients, shard_gradients = whole.trained_elements * itemsize, shard.trained_elements * itemsize
    gradients = all_gradients if stage == 1 else shard_gradients
    # The optimizer steps one flat tensor of master weights, whose gradient has replaced all others by then.
    step_scratch = shard.trained_bytes + max(shard.flat_step_scratch, shard_gradients) - gradients
    largest = whole.largest_gradient_bytes * itemsize * whole.trained_elements / (whole.trained_bytes or 1)
    # A rank keeps all of a gradient that its shard cuts through.
    overhang = min(largest, all_gradients - gradients)
    # Reducing a bucket copies some of it. A gradient that is larger than the bucket is copied whole instead.
    copies = 2 * largest if largest > bucket else max(largest, min(bucket, all_gradients) / 2)
    return Footprint(
        parameters=whole.elements * itemsize,
        gradients=gradients,
        optimizer=shard.trained_bytes + shard.state_bytes,
        step_scratch=max(step_scratch, 0),
        compute_precision=setup.working_precision,
        outside_blocks=bucket if stage == 1 and setup.accumulates else 0,  # Only reducing frees it.
        inside_block=bucket,
        backward_end=bucket + overhang + copies,
    )


def _zero_3(
    totals: WeightTotals, setup: MemorySetup, itemsize: float, bucket: float, config: dict[str, float]
) -> Footprint:
    """Every rank has a shard of the weights too, and gathers them as they are needed."""
    whole, shard = totals.whole, totals.evenly(setup.world_size)
    masters = shard.trained_bytes if setup.mixed or setup.options.get("offload_optimizer") else 0
    stepped_at_once = min(1, config["sub_group_size"] / (shard.trained_elements or 1))
    unsharded = totals.elements_in_small_tensors(config["stage3_param_persistence_threshold"])
    # Gathered weights stay if the backward pass needs them soon enough, and the next ones are prefetched.
    kept = min(config["stage3_max_live_parameters"], config["stage3_max_reuse_distance"] / 2)
    prefetched = min(whole.elements - unsharded, config["stage3_prefetch_bucket_size"] + totals.largest_block.elements)
    # They arrive in one buffer, and are copied out of it.
    gathered = min(whole.elements, unsharded + kept + prefetched) + prefetched
    return Footprint(
        parameters=shard.elements * itemsize,
        gradients=shard.trained_elements * itemsize,
        optimizer=masters + shard.state_bytes,
        step_scratch=(masters + shard.flat_step_scratch) * stepped_at_once,
        compute_precision=setup.working_precision,
        persistent=bucket,
        outside_blocks=gathered * itemsize,
        inside_block=gathered * itemsize,
        backward_end=2 * min(bucket, whole.trained_elements * itemsize) + unsharded * itemsize,
        keeps_gradients=True,
    )


def scheme_of(family: str, degrees: Degrees) -> str:
    """With tensor parallel, DDP too runs on FSDP's engine, with one rank for each copy."""
    return "fully_sharded" if degrees.tensor > 1 else FAMILIES[family].memory


SCHEMES: dict[str, Callable[[WeightTotals, MemorySetup], Footprint]] = {
    "replicated": _replicated,
    "bucketed": _bucketed,
    "sharded_states": _sharded_states,
    "fully_sharded": _fully_sharded,
    "zero": _zero,
    "stages": _pipeline_stages,
}
