"""The bytes that one rank needs: its strategy's footprint, added to the activations in each phase of a step."""

from dataclasses import dataclass

from .model import ModelDescription, StepPhase, size_text
from .schemes import HALF_ITEMSIZE, SCHEMES, Footprint, MemorySetup, scheme_of
from .totals import WeightTotals

#: The option of FSDP.
CHECKPOINTING = "activation_checkpointing"
_NO_ACTIVATIONS = "Activations are left out, since there is no example batch."


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on the device of the fullest rank. Not all of them are live at once, so `peak` may be below their sum."""

    parameters: int
    gradients: int
    optimizer: int
    #: The most that the forward pass keeps. None without an example batch.
    activations: int | None
    #: The module's buffers, the strategy's, and the most temporary memory of the backward pass or the optimizer.
    buffers: int
    peak: int
    #: What offloading moved to the host.
    offloaded: int = 0
    notes: tuple[str, ...] = ()

    @property
    def model_states(self) -> int:
        return self.parameters + self.gradients + self.optimizer

    def __str__(self) -> str:
        names = ("parameters", "gradients", "optimizer", "activations", "buffers")
        parts = ", ".join(f"{name} {size_text(size)}" for name in names if (size := getattr(self, name)) is not None)
        host = f", and {size_text(self.offloaded)} on the host" if self.offloaded else ""
        return " ".join([f"A rank needs {size_text(self.peak)} at its peak ({parts}){host}.", *self.notes])


def estimate_peak(model: ModelDescription, setup: MemorySetup, totals: WeightTotals) -> MemoryEstimate:
    """`totals` are the model's, in the setup's precision, accelerator and tensor group."""
    footprint = SCHEMES[scheme_of(setup.family, setup.degrees)](totals, setup)
    checkpointing = bool(setup.options.get(CHECKPOINTING))
    measured = model.phases(footprint.compute_precision, setup.accelerator, checkpointing, setup.degrees)
    if measured and model.samples and setup.batch_size not in (None, model.samples):
        more = (setup.batch_size or 0) / model.samples - 1
        measured = tuple(StepPhase(each.live_bytes + more * each.sample_bytes, *each[1:]) for each in measured)
    activations = round(measured[0].live_bytes * footprint.layer_fraction) if measured else 0
    gradients_stay = footprint.keeps_gradients or setup.accumulates

    # Parameters, optimizer state and persistent buffers are always there. The rest is largest after the backward pass,
    # or in one of the step's phases.
    temporary = max(footprint.step_scratch, footprint.backward_end)
    largest_rest = footprint.gradients + temporary
    phases = measured or _phases_without_a_batch(totals, footprint)
    for live_bytes, gradient_fraction, unreduced_elements, in_a_block, _ in phases:
        working = live_bytes * footprint.layer_fraction + unreduced_elements * footprint.unreduced_itemsize
        working += footprint.inside_block if in_a_block else footprint.outside_blocks
        temporary = max(temporary, working - activations)
        largest_rest = max(largest_rest, working + footprint.gradients * (1 if gradients_stay else gradient_fraction))

    parameters, gradients, optimizer = map(round, footprint[:3])
    persistent = model.buffers + round(footprint.persistent)
    buffers, offloaded = persistent + round(temporary), round(footprint.offloaded)
    peak = parameters + gradients + optimizer + persistent + round(largest_rest - footprint.gradients)
    kept, notes = (activations, model.notes) if measured else (None, (_NO_ACTIVATIONS, *model.notes))
    return MemoryEstimate(parameters, gradients, optimizer, kept, buffers, peak, offloaded, notes)


def _phases_without_a_batch(totals: WeightTotals, footprint: Footprint) -> tuple[StepPhase, StepPhase]:
    """The start and the end of a backward pass. Autocast's half-precision weights are kept for it."""
    autocasts = (footprint.compute_precision or "").endswith("mixed")
    casts = HALF_ITEMSIZE * totals.elements_to_cast() if autocasts else 0
    unreduced = totals.outside_blocks.trained_elements + totals.largest_block.trained_elements
    return StepPhase(casts, 0, 0, False), StepPhase(0, 1, unreduced, True)
