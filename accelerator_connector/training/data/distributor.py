"""The base class of the batch distributors, and the micro-batch that they yield."""

import copy
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from ..._utils.rng import HostRNGState, IsolatedRNG
from ...distributed.collectives import Collectives
from ...errors import CheckpointError
from ...launchers.watchdog.failures import print_notice
from ..randomness import derive_seed
from .batches import CountedBatch
from .samplers import LoaderRNG
from .workers import LoaderWorkers


class MicroBatch(NamedTuple):
    """This rank's part of one round, in which each data shard takes at most one of the loader's batches."""

    #: None where this rank has none, unless the strategy asked for filler batches.
    batch: Any
    #: The round's number in the epoch.
    index: int  # type: ignore[assignment]
    #: The samples that this rank's batch really has; 0 if it has none, or a filler.
    size: int
    #: The samples that the sampler expected for all data shards in all rounds of this accumulation window.
    window_samples: int
    #: Whether the optimizer steps after this round.
    closes_window: bool
    #: The samples that the sampler expected in this rank's batch, minus `size`. `window_samples` still counts them.
    lost: int
    #: Whether some data shard has no batch in this round, by the sizes that all ranks know. Equal on all ranks.
    has_empty_shard: bool


MicroBatches = Generator[MicroBatch, None, None]
#: A row for each round, with each data shard's batch size. 0 stands for no batch.
RoundSizes = Sequence[Sequence[int]]


class DataCutOff(Exception):
    """Raised on all ranks where the data ends or fails after a stop signal, which may have killed its source.

    The loader's position is still that before the read.
    """


def show_error_after_stop(error: Exception) -> None:
    """The job still saves and exits. But the signal may not be the cause, and then the resumed job meets it again."""
    details = "".join(traceback.format_exception(error)).rstrip()
    print_notice(f"reading the data failed after the stop signal, which may have ended its source:\n{details}")


@dataclass
class DataShard:
    """The part of the data that this rank reads: number `index` of `count`. Several ranks may read the same one."""

    collectives: Collectives
    index: int
    count: int
    #: Whether a rank that has no batch in a round gets a filler batch.
    fillers: bool
    #: The GPU that a pinning loader's batches are copied to as they are loaded, if any.
    copy_to: torch.device | None = None
    #: Whether this rank has had a stop signal, for a loop that handles `DataCutOff`.
    is_stopping: Callable[[], bool] = bool
    #: Whether several ranks read each shard and compute the same on it. A pipeline's stages do not.
    in_groups: bool = False

    def split_into_rounds(self, sizes: Sequence[int]) -> RoundSizes:
        """Assigns consecutive batches, given by their sizes, to the data shards."""
        return list(zip_longest(*[iter(sizes)] * self.count, fillvalue=0))

    def gather_sizes(self, own_sizes: Sequence[int], rounds: int) -> RoundSizes:
        """All data shards' sizes in those of the next `rounds` rounds in which some shard has a batch."""
        if self.count == 1 and not self.in_groups:
            return [[size] for size in own_sizes]
        sizes = torch.zeros(rounds, self.count, dtype=torch.int64)
        sizes[: len(own_sizes), self.index] = torch.tensor(own_sizes, dtype=torch.int64)
        return [row for row in self.collectives.all_reduce(sizes, "max").tolist() if any(row)]


class BatchDistributor(ABC):
    """Turns one kind of loader into this rank's micro-batches, and tracks the position in the epoch."""

    #: What checkpoints call this kind of loader. It is part of their format, as are the keys of the states below.
    stored_kind: str
    #: The samples in a batch, where that is fixed.
    batch_size: int | None
    drop_last: bool
    #: Whether its micro-batches hold `CountedBatch`es, since a collate_fn may drop or add samples.
    counts_samples: bool
    #: The rounds in a whole epoch, where they are known without reading data. Equal on all ranks.
    epoch_rounds: int | None = None
    #: None where the loader is iterated as it is.
    workers: LoaderWorkers | None = None
    #: Whether it copies its batches to `shard.copy_to` itself, a step ahead.
    copies_ahead = False
    #: Whether its samples can be read in batches of another size, and by another number of data shards.
    can_rebatch = False

    def __init__(self, loader: Any, shard: DataShard, shards_itself: bool) -> None:
        self.loader = loader
        self.shard = shard
        #: Whether each data shard's loader gives only that shard's data. Otherwise all ranks' loaders give all of it.
        self.self_sharded = shards_itself and (shard.count > 1 or shard.in_groups)
        #: The number of distinct loaders in the job, and which of them this rank has.
        self.parts, self.part = (shard.count, shard.index) if self.self_sharded else (1, 0)
        self.rng = LoaderRNG(loader)

    @abstractmethod
    def length(self) -> int | None:
        """The batches that this rank's loader gives in an epoch, if that is known without reading them."""

    @abstractmethod
    def _distribute(self, epoch: int, window: int, limit: int | None, saved: dict[str, Any] | None) -> MicroBatches: ...

    @abstractmethod
    def position(self, repeat_window: bool) -> dict[str, Any] | None:
        """The end of the latest window, or its start. None on a rank that leaves this to rank 0."""

    def distribute(self, epoch: int, window: int, limit: int | None, saved: dict[str, Any] | None) -> MicroBatches:
        """The micro-batches of an epoch, or those after the position `saved`."""
        self._filler: Any = None
        self._filler_is_settled = False
        return self._distribute(epoch, window, limit, saved)

    def close(self, keep_persistent_workers: bool = False) -> None:
        if self.workers and not (keep_persistent_workers and self.loader.persistent_workers):
            self.workers.stop()

    def state(self, in_progress: bool) -> dict[str, Any]:
        """What later epochs depend on. `in_progress` says that the latest epoch has not ended."""
        return self.rng.state()

    def restore(self, state: dict[str, Any]) -> None:
        self.rng.restore(state)

    def _rewind(self, epoch_start: dict[str, Any]) -> None:
        """Puts the generators back to the start of an epoch: the loader's own, and isolated copies of the globals."""
        self._epoch_start = epoch_start
        self.rng.restore(epoch_start)
        self._isolated_rng = IsolatedRNG(HostRNGState(*epoch_start["host"]))

    def _epoch_seed(self, epoch: int) -> int:
        return derive_seed(self.rng.worker_seed, epoch, self.part)

    def _common_position(self, next_round: int, samples: int) -> dict[str, Any]:
        progress = {"index": next_round, "samples": samples, "count": self.shard.count, "batch_size": self.batch_size}
        return {**progress, "origin": self._epoch_start}

    def _resumed_round(self, saved: dict[str, Any]) -> int:
        """The number of the first round after `saved`, as the present data shards and batch size would count it."""
        if self.self_sharded or (saved["count"], saved["batch_size"]) == (self.shard.count, self.batch_size):
            return int(saved["index"])
        batches = saved["samples"] // self.batch_size if self.batch_size else saved["index"] * saved["count"]
        return int(batches // self.shard.count)

    def _window_of(self, batches: list[Any], sizes: RoundSizes, first_round: int) -> Iterator[MicroBatch]:
        """One accumulation window, from this rank's loaded batches. Fillers follow where those run out."""
        if self.self_sharded and sizes and not self._filler_is_settled:
            # Such a rank cannot read another's data. Its filler is its own first batch, or else one that is sent over.
            self._keep_as_filler(batches[0] if batches else None)
            if self.shard.fillers and not all(sizes[0]):
                has_one = self.shard.collectives.all_gather_object(self._filler is not None)
                if any(has_one):
                    self._keep_as_filler(self.shard.collectives.broadcast_object(self._filler, has_one.index(True)))
            self._filler_is_settled = True
        samples, shard, last = sum(map(sum, sizes)), self.shard.index, len(sizes) - 1
        for number, row in enumerate(sizes):
            batch = batches[number] if number < len(batches) else copy.deepcopy(self._filler)
            # This is in each step, where a named tuple's own constructor would be a large part of our time.
            fields = (batch, first_round + number, row[shard], samples, number == last, 0, 0 in row)
            yield tuple.__new__(MicroBatch, fields)

    def _keep_as_filler(self, batch: Any) -> None:
        if self.shard.fillers and self._filler is None and not (isinstance(batch, CountedBatch) and not batch.size):
            self._filler = copy.deepcopy(batch)  # A step may change its batch in place.


def cannot_resume(origin: str, needed: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint is from {origin}.", f"Resume with {needed}, or from the end of an epoch.")


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None
