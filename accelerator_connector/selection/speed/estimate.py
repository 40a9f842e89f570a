"""A step's estimate for a plan, with what was assumed and the error to expect."""

from dataclasses import dataclass, field

from .constants import CONSTANTS, Constants
from .hardware import Hardware
from .step import StepLayout, StepParts, step_parts
from .work import ModelWork

# The error for a step that is all kernels, and for one with none. About half of unseen runs lie within it.
_KERNEL_ERROR, _OTHER_ERROR = 0.18, 0.45
_TESTED_DEVICES = (("A100", "SXM"), ("H100", "SXM"))


@dataclass(frozen=True)
class SpeedEstimate:
    """One optimizer step of the whole job."""

    tokens_per_step: int
    parts: StepParts
    #: The relative error to expect: about half of real jobs differ by more.
    error: float
    notes: tuple[str, ...]
    #: What `step_parts` was given.
    inputs: tuple[ModelWork, Hardware, StepLayout] = field(repr=False, compare=False)

    @property
    def step_seconds(self) -> float:
        return sum(self.parts)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens_per_step / self.step_seconds

    @property
    def rate_text(self) -> str:
        """`tokens_per_second` to three digits, which is more than the estimate has."""
        return f"{float(f'{self.tokens_per_second:.3g}'):,.10g}"

    @property
    def communication_seconds(self) -> float:
        """The traffic between GPUs that no computing hides."""
        parts = self.parts
        return parts.data_traffic + parts.tensor_traffic + parts.context_traffic + parts.pipeline_traffic

    @property
    def compute_seconds(self) -> float:
        """The rest of the step."""
        return self.step_seconds - self.communication_seconds

    def __str__(self) -> str:
        step = self.step_seconds
        lines = [f"{self.tokens_per_second:,.0f} tokens a second, give or take {self.error:.0%}; {step:.3g} s a step"]
        for name, seconds in self.parts._asdict().items():
            lines += [f"  {name.replace('_', ' '):<17}{seconds:>9.3f} s{seconds / step:>6.0%}"] if seconds else []
        return "\n".join([*lines, *self.notes])


def estimate_step(
    work: ModelWork,
    hardware: Hardware,
    layout: StepLayout,
    notes: tuple[str, ...] = (),
    constants: Constants = CONSTANTS,
) -> SpeedEstimate:
    """`step_parts`, with the tokens, the error and the notes."""
    parts, mesh, device = step_parts(work, hardware, layout, constants), layout.mesh, hardware.device
    tokens = work.sequence_length * layout.batch_size * layout.accumulate_grad_batches * mesh.data_shards
    is_half = "16" in layout.precision
    untested = {
        f"the {device}": (device.model, device.form) not in _TESTED_DEVICES,
        f"precision {layout.precision}": not is_half,
        "context parallel": mesh.context > 1,
        "a pipeline": mesh.pipelined and mesh.shard > 1,
        "offload": parts.offload > 0,
        "several GPUs in one process": hardware.gpus > mesh.replicate * mesh.shard * mesh.context * mesh.tensor,
        "frozen weights": work.trained < work.parameters,
        "weights that a token skips, such as experts": work.matmul.forward < work.parameters,
        "a model without attention": not work.attention.forward,
    }
    kernels = parts.compute / sum(parts)
    error = kernels * _KERNEL_ERROR + (1 - kernels) * _OTHER_ERROR
    notes = (*notes, *work.notes)
    if layout.precision == "32-true":
        notes += ("float32 is counted without TF32, as torch runs it by default. bf16-mixed is far faster.",)
    if layout.precision.startswith("bf16") and not device.has_bfloat16:
        notes += (f"The {device.model} has no bfloat16 units, so it is counted at its float32 rate. Use 16-mixed.",)
    if cases := [case for case, applies in untested.items() if applies]:
        notes += (f"The error is a guess, since no measured run covers: {'; '.join(cases)}.",)
        error *= 1.5
    return SpeedEstimate(tokens, parts, error, notes, (work, hardware, layout))
