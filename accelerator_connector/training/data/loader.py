"""The loader that the Trainer and the Runtime read: round k gives data shard r the user's batch k * count + r."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..._compat.lightning import USE_CONNECT
from ..._compat.torch import keeps_own_iterator
from ..._utils.rng import HostRNGState, IsolatedRNG
from ..._utils.text import counted
from ...distributed.collectives import Collectives
from ...errors import ConfigurationError
from ..checkpoints.values import per_rank
from . import samplers, wrappers
from .attributes import generators_in
from .batches import CountedBatch, copy_of
from .collating import has_own_collate
from .distributor import BatchDistributor, DataCutOff, DataShard, MicroBatches, cannot_resume, show_error_after_stop
from .groups import SAME_DATA_FIX, RankGroups
from .indexed import IndexedDistributor
from .prefetch import BatchCopy
from .rebatching import Rebatching
from .same_data import check_same_data, data_length
from .sample_shapes import samples_are_like
from .stateful.distributor import StatefulStreamDistributor, state_owner
from .streams import StreamDistributor

T = TypeVar("T")


@dataclass(eq=False)
class _LoaderEpoch:
    """One iteration over the loader, running or finished."""

    distributor: BatchDistributor
    number: int | None
    in_progress: bool


class DistributedLoader:
    """This rank's view of a user's loader. Every rank builds it, and runs its epochs, at the same point.

    `shard` is the data shard's (index, count). With `fillers`, a rank that has no batch in a round gets some real
    batch with size 0. `shards_itself` says that each rank's loader gives only its own part. If `device`
    is a GPU, a loader that pins its batches gives them there. `groups` are there if several ranks compute on a shard.
    """

    def __init__(
        self,
        loader: Any,
        collectives: Collectives,
        *,
        shard: tuple[int, int],
        fillers: bool,
        shards_itself: bool = False,
        device: torch.device | None = None,
        groups: RankGroups | None = None,
    ) -> None:
        _check_is_loader(loader)
        self.fillers = fillers
        self._loader = loader
        is_pinned = device is not None and device.type == "cuda" and getattr(loader, "pin_memory", False) is True
        self._shard = DataShard(collectives, *shard, fillers, device if is_pinned else None)
        self._shards_itself = shards_itself or wrappers.shards_itself(loader, refuses_mix=shard[1] > 1)
        self._build_distributor(groups, None)
        if collectives.size > 1 and not self._distributor.self_sharded:
            check_same_data(loader, self.batch_size, collectives)
        self._measure()
        self._had_rounds = False
        self._spare_batch: Any = None
        self._restored: dict[str, Any] | None = None

    def redistribute(self, shard: tuple[int, int], groups: RankGroups | None, rebatching: Rebatching | None) -> None:
        """Moves to other data shards or batches, before any epoch or `restore`. `rebatching` needs `can_rebatch`."""
        self._shard.index, self._shard.count = shard
        self._build_distributor(groups, rebatching)
        self._measure()

    def _build_distributor(self, groups: RankGroups | None, rebatching: Rebatching | None) -> None:
        self._groups, self._shard.in_groups = groups, groups is not None
        kind = partial(IndexedDistributor, rebatching=rebatching) if rebatching else _distributor_for(self._loader)
        self._new_distributor = partial(kind, self._loader, self._shard, self._shards_itself)
        self._distributor: BatchDistributor = self._new_distributor()
        self._part_key = str(self._distributor.part)
        self.batch_size: int | None = self._distributor.batch_size
        self.drop_last = self._distributor.drop_last
        self.can_rebatch = self._distributor.can_rebatch

    def _measure(self) -> None:
        collectives, groups = self._shard.collectives, self._groups
        with IsolatedRNG(HostRNGState.now()):  # Some samplers draw their batches to count them.
            ranks = collectives.all_gather_object((self._distributor.length(), self._distributor.counts_samples))
        if groups and self._distributor.self_sharded:
            groups.shards.refuse_different(ranks[collectives.rank][0], "the loader's length", SAME_DATA_FIX)
        #: Whether a micro-batch's `lost` can be other than 0. Equal on all ranks.
        self.may_lose_samples = any(counts_samples for _, counts_samples in ranks)
        #: The rounds in an epoch, and this rank's real batches in them, where they are known without reading data.
        self.rounds, self.own_batches = self._count_rounds([length for length, _ in ranks])
        self._distributor.epoch_rounds = self.rounds
        self._running: list[_LoaderEpoch] = []
        self._latest = _LoaderEpoch(self._distributor, None, in_progress=False)

    def _count_rounds(self, lengths: list[int | None]) -> tuple[int | None, int | None]:
        distributor, count = self._distributor, self._shard.count
        if distributor.self_sharded:
            own = lengths[self._shard.collectives.rank]
            return (None, None) if None in lengths else (max(length or 0 for length in lengths), own)
        batches = lengths[0]
        if batches is None:
            return None, None
        if distributor.drop_last and 0 < batches < count:
            problem = f"With drop_last=True the loader gives {counted(batches, 'batch')}, too few for {count} ranks."
            raise ConfigurationError(problem, "Lower batch_size, or set drop_last=False.")
        if distributor.drop_last:
            batches -= batches % count
        return -(-batches // count), len(range(self._shard.index, batches, count))

    def data_has_generator(self) -> bool:
        """Whether the dataset or the collate function holds a random generator, which no rank seeds."""
        return bool(generators_in([getattr(self._loader, name, None) for name in ("dataset", "collate_fn")]))

    def has_own_batching(self) -> bool:
        """For a loader that `can_rebatch`: whether a collate function or the dataset makes its batches."""
        return has_own_collate(self._loader) or self._loader.batch_sampler is None

    def has_samples_like(self, example: object) -> bool:
        """For a loader that `can_rebatch`: whether the samples that it tries have the shapes of a batch's."""
        return samples_are_like(example, self._loader)

    def stop_with(self, is_stopping: Callable[[], bool]) -> None:
        """Has `epoch` raise `DataCutOff` if the data ends or fails once `is_stopping()`."""
        self._shard.is_stopping = is_stopping

    def epoch(self, number: int, *, window: int = 1, limit: int | None = None) -> MicroBatches:
        """This rank's micro-batches in epoch `number`: at most `limit`, in accumulation windows of `window` rounds.

        Under re-batching, `limit` counts the original rounds.
        """
        self._shard.fillers = self.fillers
        samplers.set_epoch(self._loader, number)
        restored = self._restored if self._restored and self._restored["epoch"] == number else None
        if limit == 0 or (restored and not restored["under_way"]):
            self._latest, self._restored = _LoaderEpoch(self._distributor, number, in_progress=False), None
            return
        saved = self._saved_position(restored) if restored else None
        current = _LoaderEpoch(self._idle_distributor(), number, in_progress=True)
        micro_batches = current.distributor.distribute(number, window, limit, saved)
        if self._groups:
            micro_batches = self._groups.epoch(micro_batches)
        if self.may_lose_samples:
            micro_batches = self._with_real_sizes(micro_batches)
        if self._shard.copy_to and not current.distributor.copies_ahead:
            micro_batches = _copied(micro_batches, self._shard.copy_to)
        self._running.append(current)
        try:
            first = next(micro_batches, None)
            self._latest, self._restored = current, None
            if first is not None:
                self._had_rounds = True
                yield first
                del first  # Otherwise it would stay in memory for the whole epoch.
                yield from micro_batches
            elif self._had_rounds and not restored:
                raise ConfigurationError(
                    f"The {type(self._loader).__name__} gave no batch in epoch {number}, though it did before: "
                    "it, or an iterator inside it, can be read only once.",
                    "Pass a list or a DataLoader, or an object whose __iter__ starts afresh.",
                )
            self._latest, current.in_progress = current, False
        except Exception as error:
            # Other ranks may be in a step, so only a lone rank can stop for an error that the others know nothing of.
            is_alone = self._shard.collectives.size == 1 and self._latest is current
            if not (isinstance(error, DataCutOff) or (is_alone and self._shard.is_stopping())):
                raise
            if not isinstance(error, DataCutOff):
                show_error_after_stop(error)
            self._latest = current
            raise DataCutOff from error
        finally:
            self._running.remove(current)
            micro_batches.close()
            current.distributor.close(keep_persistent_workers=current.distributor is self._distributor)

    def _with_real_sizes(self, micro_batches: MicroBatches) -> MicroBatches:
        """Unpacks the `CountedBatch`es. Where every rank needs a batch, an earlier one stands in for an empty one."""
        with closing(micro_batches):
            for micro_batch in micro_batches:
                batch, expected = micro_batch.batch, micro_batch.size
                batch, size = batch if isinstance(batch, CountedBatch) else (batch, expected)
                if self._shard.fillers and self._shard.count > 1:
                    if size and self._spare_batch is None:
                        self._spare_batch = copy_of(batch)  # A step may change its batch in place.
                    elif not size:
                        batch = self._copy_of_spare_batch(micro_batch.index)
                size = size if expected else 0  # A filler's samples do not count.
                yield micro_batch._replace(batch=batch, size=size, lost=expected - size)

    def _copy_of_spare_batch(self, index: int) -> Any:
        if self._spare_batch is None:
            raise ConfigurationError(
                f"The loader's collate_fn left no sample at batch_idx {index} on rank {self._shard.collectives.rank}. "
                "Every rank must run a batch here, and this one has had none that it could repeat.",
                "Take the bad samples out of the dataset, as with a Subset, or raise batch_size.",
            )
        return copy_of(self._spare_batch)

    def _idle_distributor(self) -> BatchDistributor:
        """The usual one, or a second for a loop that reads its loader, say for a metric, in the middle of an epoch."""
        if not any(running.distributor is self._distributor for running in self._running):
            return self._distributor
        distributor = self._new_distributor()
        distributor.rng, distributor.epoch_rounds = self._distributor.rng, self.rounds
        return distributor

    def _saved_position(self, state: dict[str, Any]) -> dict[str, Any] | None:
        distributor = self._distributor
        if state["kind"] != distributor.stored_kind:
            origin = "the middle of an epoch, and only one of its loader and this one is a stream"
            raise cannot_resume(origin, "the same kind of loader")
        if state["separate_shards"] != distributor.parts:
            before, now = counted(state["separate_shards"], "part"), counted(distributor.parts, "part")
            origin = f"the middle of an epoch over data in {before}, which is now in {now}"
            reason = "Data that shards itself cannot be split anew within an epoch"
            raise cannot_resume(f"{origin}. {reason}", "the same number of ranks, or of groups of them")
        part = state["shards"][self._part_key]
        # Every rank checks every part, so that all of them refuse together.
        for saved, length in self._shard.collectives.all_gather_object((part["length"], data_length(self._loader))):
            if saved != length:
                origin = f"the middle of an epoch over a dataset of length {saved}, but this one has length {length}"
                raise cannot_resume(origin, "the same data")
        position: dict[str, Any] | None = part.get("position")
        return position

    def state(self, repeat_window: bool = False) -> dict[str, Any]:
        """The position at the end of the latest window, or with `repeat_window` at its start.

        A checkpoint merges the ranks' states by key. The keys are part of its format.
        """
        if self._restored is not None:
            return self._restored
        current = self._running[-1] if self._running else self._latest
        distributor = current.distributor
        part = {"length": data_length(self._loader), "lasting": distributor.state(current.in_progress)}
        if current.in_progress and (position := distributor.position(repeat_window)) is not None:
            part["position"] = position
        return {
            "epoch": current.number,
            "under_way": current.in_progress,
            "kind": distributor.stored_kind,
            "separate_shards": distributor.parts,
            "shards": {self._part_key: per_rank(part, distributor.parts)},
        }

    def restore(self, state: dict[str, Any], afresh: bool = False) -> None:
        """The next `epoch` gives what `state` had left if it has the same number, and otherwise a whole epoch.

        With `afresh`, as validation needs, it is a whole one in any case.
        """
        self._restored = None if afresh else state
        if self._part_key in state["shards"]:
            self._distributor.restore(state["shards"][self._part_key]["lasting"])

    def in_order(self, outputs_by_shard: list[list[T]]) -> list[T]:
        """The outputs of each data shard's real batches, in the loader's order."""
        absent: Any = object()
        rounds = zip_longest(*outputs_by_shard, fillvalue=absent)
        return [output for outputs in rounds for output in outputs if output is not absent]

    def close(self) -> None:
        """Ends the loader's workers."""
        for distributor in (self._distributor, *(running.distributor for running in self._running)):
            distributor.close()


def _copied(micro_batches: MicroBatches, device: torch.device) -> MicroBatches:
    with closing(micro_batches):
        for micro_batch in micro_batches:
            yield micro_batch._replace(batch=BatchCopy(micro_batch.batch, device).take())


def _distributor_for(loader: Any) -> Callable[[Any, DataShard, bool], BatchDistributor]:
    is_map_style = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if is_map_style and not keeps_own_iterator(loader):
        return IndexedDistributor
    return StreamDistributor if state_owner(loader) is None else StatefulStreamDistributor


def _check_is_loader(loader: Any) -> None:
    name = type(loader).__name__
    if isinstance(loader, Mapping | Sequence):
        parts = loader.values() if isinstance(loader, Mapping) else islice(loader, 1)
        if any(isinstance(part, DataLoader) for part in parts):
            fix = "Join the datasets with torch.utils.data.ConcatDataset or StackDataset, and pass one DataLoader."
            problem = f"Got a {name} of DataLoaders where one loader is needed."
            raise ConfigurationError(problem, f"{fix} {USE_CONNECT}")
    is_map_dataset = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    if is_map_dataset or not isinstance(loader, Iterable) or isinstance(loader, str | bytes | Mapping | set | Tensor):
        fix = "Pass a DataLoader, such as DataLoader(dataset, batch_size=32), or a list or other iterable of batches."
        raise ConfigurationError(f"Got a {name} where a loader is needed.", fix)
