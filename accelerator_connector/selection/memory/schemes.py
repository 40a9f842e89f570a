"""What one rank holds under each family of strategies."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .shares import Share, Shares

_HALF = 2
_SINGLE = 4
_WORKING_PRECISION = {"16-mixed": "16-true", "bf16-mixed": "bf16-true"}


class Setup(NamedTuple):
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

    @property
    def mixed(self) -> bool:
        return self.precision in _WORKING_PRECISION


class Holding(NamedTuple):
    """Bytes on one rank's device, by how long they stay."""

    parameters: float
    gradients: float
    optimizer: float
    #: During the optimizer's step.
    stepping: float
    #: The precision that the forward and backward passes run in.
    computes_in: str | None
    #: From set-up on.
    standing: float = 0
    #: During the passes: outside the model's blocks, and inside one.
    outside: float = 0
    inside: float = 0
    #: For each element of a gradient that waits for the rest of its block.
    waiting: float = 0
    #: When the backward pass ends.
    closing: float = 0
    #: The gradients' memory is not given back between steps.
    keeps_gradients: bool = False
    #: What was moved to the host.
    offloaded: float = 0


def _whole(shares: Shares, setup: Setup) -> Holding:
    whole = shares.whole
    return Holding(whole.size, whole.trained_size, whole.state, whole.scratch, setup.precision)


def _ddp(shares: Shares, setup: Setup) -> Holding:
    whole = shares.whole
    in_buckets = bool(setup.options.get("gradient_as_bucket_view"))
    return Holding(
        whole.size,
        whole.trained_size,
        whole.state,
        whole.scratch,
        setup.precision,
        standing=0 if in_buckets else whole.trained_size,
        keeps_gradients=in_buckets,
    )


def _sharded(shares: Shares, setup: Setup) -> Holding:
    whole, own = shares.whole, shares.by_owner(setup.world_size)
    others = whole.trained_size - own.trained_size
    # Other ranks' gradients stay until they are sent, and while they accumulate none are.
    unsent = others if setup.accumulates else min(others, whole.largest)
    return Holding(whole.size, own.trained_size, own.state, own.scratch, setup.precision, outside=unsent, inside=unsent)


def _fully_sharded(shares: Shares, setup: Setup) -> Holding:
    hybrid = setup.options.get("hybrid")
    ranks = (setup.ranks_per_node if hybrid is True else hybrid) or setup.world_size
    own, block, outside = shares.by_rows(ranks), shares.block, shares.outside

    def gathered(share: Share) -> float:
        return share.elements * _HALF if setup.mixed else share.size

    stays_gathered = shares.whole if setup.options.get("reshard_after_forward") is False else outside
    gradient_itemsize = _HALF if setup.mixed else own.trained_size / (own.trained or 1)
    holding = Holding(
        own.size,
        own.trained_size,
        own.state,
        own.scratch,
        _WORKING_PRECISION.get(setup.precision or "", setup.precision),
        outside=gathered(stays_gathered) + gathered(block),
        # One block runs while the next arrives, and the gradients of the one before are being sent.
        inside=gathered(stays_gathered) + 2 * gathered(block) + block.trained_size,
        waiting=gradient_itemsize,
        closing=max(outside.trained * gradient_itemsize + outside.trained_size, 2 * gathered(outside)),
    )
    if not setup.options.get("cpu_offload"):
        return holding
    moved = own.size + own.trained_size + own.state
    return holding._replace(parameters=0, gradients=0, optimizer=0, stepping=0, offloaded=moved)


def _deepspeed(shares: Shares, setup: Setup) -> Holding:
    options, whole, part = setup.options, shares.whole, shares.evenly(setup.world_size)
    stage = options.get("stage", 2)
    itemsize = _HALF if setup.mixed else whole.size / (whole.elements or 1)
    parameters = (part if stage == 3 else whole).elements * itemsize
    gradients = (part if stage >= 2 else whole).trained * itemsize
    optimizer = part.trained_size + part.state
    computes_in = _WORKING_PRECISION.get(setup.precision or "", setup.precision)
    return Holding(parameters, gradients, optimizer, part.scratch, computes_in)


def _pipeline(shares: Shares, setup: Setup) -> Holding:
    stage = shares.evenly(setup.world_size)
    return Holding(stage.size, stage.trained_size, stage.state, stage.scratch, setup.precision, keeps_gradients=True)


SCHEMES: dict[str, Callable[[Shares, Setup], Holding]] = {
    "single_device": _whole,
    "ddp": _ddp,
    "ddp_sharded": _sharded,
    "ddp_fully_sharded": _fully_sharded,
    "deepspeed": _deepspeed,
    "dp": _whole,
    "ddp2": _ddp,
    "horovod": _whole,
    "single_tpu": _whole,
    "tpu_spawn": _whole,
    "ipu": _whole,
    "pipeline": _pipeline,
}
