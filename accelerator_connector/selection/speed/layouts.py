"""The ways to run one step on a job's ranks, and their ranking as data."""

from typing import TYPE_CHECKING, NamedTuple

from ..._utils.text import counted
from ...errors import ConfigurationError
from ..catalog import StrategySpec
from ..degrees import Degrees

if TYPE_CHECKING:
    from ..memory.estimate import MemoryEstimate
    from .estimate import SpeedEstimate

#: The error of a ratio of two layouts' speeds, as a share of one speed's. Much of that is common to both.
_ERROR_OF_A_RATIO = 0.5


class Batching(NamedTuple):
    """The samples in a job's step, and what `auto` may change about how they are divided."""

    #: One data shard's micro-batch.
    batch_size: int
    #: The micro-batches in a step, unless `global_batch_size` decides that.
    accumulation: int = 1
    global_batch_size: int | None = None
    varies_degrees: bool = False
    varies_batch: bool = False
    #: Why one of those two is only advised, although there is a `global_batch_size`.
    reason: str = ""
    #: The script's settings that count training batches, each with its count.
    counts: tuple[tuple[str, int], ...] = ()
    #: Its other settings that go by whole batches.
    whole_batches: tuple[str, ...] = ()

    def samples(self, data_shards: int) -> int:
        """Those of one step, in a job that was given so many data shards."""
        return self.global_batch_size or self.batch_size * self.accumulation * data_shards

    def accumulates(self, data_shards: int) -> bool:
        return self.samples(data_shards) > self.batch_size * data_shards

    def counts_for(self, accumulation: int) -> dict[str, int]:
        """The `counts` that must change to cover the same samples, in a script whose steps have that many batches."""
        scaled = {name: -(-count * accumulation // self.accumulation) for name, count in self.counts}
        return dict(item for item in scaled.items() if item not in self.counts)

    def rounding_for(self, accumulation: int) -> str:
        """A sentence on the settings that cannot cover the same samples in such a script, if it has any."""
        names = [name for name, count in self.counts if count * accumulation % self.accumulation]
        if accumulation == self.accumulation or not (names := [*names, *self.whole_batches]):
            return ""
        return f"With those flags in the script, what {' or '.join(names)} covers may differ by up to one batch."


def accumulation_for(
    global_batch_size: int, batch_size: int | None, shards: int, requested: int | None, ranks: int = 0
) -> int:
    """The rounds in an accumulation window of `global_batch_size` samples."""
    if batch_size is None:
        raise ConfigurationError(
            f"global_batch_size={global_batch_size} needs a training loader with a batch_size, and this one has none.",
            "Use accumulate_grad_batches instead.",
        )
    per_round = batch_size * shards
    accumulation, rest = divmod(global_batch_size, per_round)
    readers = counted(shards, "data shard" if ranks > shards else "rank")
    arithmetic = f"the loader's batch_size {batch_size} x {readers} = {per_round}"
    if rest:
        nearest = [size for size in (accumulation * per_round, (accumulation + 1) * per_round) if size]
        fix = f"Use global_batch_size={' or '.join(map(str, nearest))}, or another batch_size."
        raise ConfigurationError(f"global_batch_size={global_batch_size} is not a multiple of {arithmetic}.", fix)
    if requested not in (None, accumulation):
        raise ConfigurationError(
            f"global_batch_size={global_batch_size} over {arithmetic} accumulates {accumulation} batches, "
            f"but accumulate_grad_batches={requested}.",
            "Leave out accumulate_grad_batches.",
        )
    return accumulation


class Layout(NamedTuple):
    """One way to run a step. Activation checkpointing is an option of its strategy."""

    strategy: StrategySpec
    degrees: Degrees
    #: One data shard's micro-batch, and the micro-batches in a step.
    batch_size: int
    accumulation: int


class RankedLayout(NamedTuple):
    """A layout that fits, with its estimates."""

    layout: Layout
    memory: "MemoryEstimate"
    speed: "SpeedEstimate"
    #: What to give the Trainer and the loader for it, as in a script.
    flags: str
    #: It changes nothing that the user fixed, apart from the strategy. Otherwise it is only advice.
    allowed: bool
    #: Lower is simpler.
    complexity: tuple[int, ...]

    def ties_with(self, faster: "RankedLayout") -> bool:
        """Whether the estimates cannot tell that the other is really faster."""
        return self.speed.tokens_per_second >= faster.speed.tokens_per_second * (1 - faster.margin)

    @property
    def margin(self) -> float:
        """The share of its speed within which another layout counts as level with it."""
        return self.speed.error * _ERROR_OF_A_RATIO


class Ranking(NamedTuple):
    """The layouts of one step that fit, the fastest first."""

    rows: tuple[RankedLayout, ...]
    #: The samples in that step.
    samples: int
    #: What `tokens_per_second` counts: "tokens", or "samples" where they are no sequences.
    unit: str
    batching: Batching
    #: What was assumed for all rows.
    notes: tuple[str, ...]

    def find(self, strategy: StrategySpec, degrees: Degrees, batch_size: int) -> RankedLayout | None:
        """The row of this layout, if it fits."""
        rows = (row for row in self.rows if row.layout[1:3] == (degrees, batch_size))
        return next((row for row in rows if row.layout.strategy.is_same_as(strategy)), None)

    def shortlist(self) -> list[RankedLayout]:
        """The rows, without those that only add a higher degree to a faster one."""
        kept: list[RankedLayout] = []
        for row in self.rows:
            strategy, degrees = row.layout[:2]
            faster = [each.layout for each in kept if each.allowed >= row.allowed]
            lower = [each.degrees for each in faster if each.strategy is strategy and each.degrees != degrees]
            if not any(tensor <= degrees.tensor and context <= degrees.context for tensor, context in lower):
                kept.append(row)
        return kept
