"""The batch distributor for a DataLoader over a map-style dataset."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice, zip_longest
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..._compat.torch import has_default_iteration
from ..._utils.rng import HostRNGState, IsolatedRNG
from . import samplers
from .batches import count_samples
from .collating import has_own_collate
from .distributor import BatchDistributor, DataShard, MicroBatch, MicroBatches, RoundSizes, length_of
from .fetching import BatchFetcher
from .order import IndexChunk, SampleOrder
from .prefetch import copied_ahead, may_load_ahead
from .rebatching import Rebatching, batch_sizes
from .shuffling import indices_of

# The samples drawn at a time. The bound keeps memory flat, and lets an endless sampler start at once.
CHUNK_SAMPLES = 2**20
CHUNK_SAMPLES_IF_ENDLESS = 2**16
_ASSUMED_BATCH_SIZE = 64


class IndexedDistributor(BatchDistributor):
    """Distributes a map-style dataset by its indices, so that each rank loads only its own batches.

    Rank 0 draws a large chunk of indices and broadcasts it; where the data shards itself, each rank draws its own and
    they exchange the batch sizes. Either way all ranks know all sizes in advance, and a step needs no collective.
    """

    stored_kind = "IndexedDealer"

    def __init__(
        self, loader: DataLoader[Any], shard: DataShard, shards_itself: bool, rebatching: Rebatching | None = None
    ) -> None:
        per_rank = samplers.per_rank_sampler(loader) if shard.collectives.size > 1 else None
        is_distributed = per_rank is not None and type(per_rank).__iter__ is DistributedSampler.__iter__
        #: A DistributedSampler is read as one sampler for all ranks. Any other per-rank sampler shards itself.
        self._distributed_sampler = per_rank if is_distributed else None
        super().__init__(loader, shard, not is_distributed and (shards_itself or per_rank is not None))
        sampler = samplers.index_sampler(loader)
        #: With batch_size=None the dataset makes the batches, and only a loaded one shows its size.
        self._prebatched = loader.batch_sampler is None and not isinstance(sampler, BatchSampler)
        self.batch_size = sampler.batch_size if type(sampler) is BatchSampler else None
        self.can_rebatch = bool(self.batch_size) and not self.self_sharded and has_default_iteration(loader)
        self.drop_last = bool(getattr(sampler, "drop_last", False)) and not self._prebatched
        self._rebatching = rebatching
        #: Under re-batching, `drop_last` keeps the original rounds that are whole, however they are now cut.
        self._keeps_multiple_of = rebatching.original_round_samples if rebatching and self.drop_last else 1
        is_resized = rebatching is not None and rebatching.batch_size != self.batch_size
        if rebatching:
            self.batch_size, self.drop_last = rebatching.batch_size, False
        self._draws_indices = self.self_sharded or shard.collectives.rank == 0
        self._batches_per_round = 1 if self.self_sharded else shard.count
        self.counts_samples = has_own_collate(loader) and not self._prebatched
        is_shared = shard.count < shard.collectives.size
        self._fetcher = BatchFetcher(loader, shard.index, is_shared, self.counts_samples, is_resized)
        self.workers = self._fetcher.workers
        # Data that shards itself may send a batch to another rank, as a filler.
        self.copies_ahead = may_load_ahead(loader) and not self.self_sharded

    def _sampler(self) -> Any:
        sampler = samplers.index_sampler(self.loader)
        return sampler if self._distributed_sampler is None else samplers.unsharded(sampler, self._distributed_sampler)

    def length(self) -> int | None:
        if self._rebatching is None:
            return length_of(self._sampler())
        if (samples := length_of(self._sampler().sampler)) is None:
            return None
        return -(-(samples - samples % self._keeps_multiple_of) // self._rebatching.batch_size)

    def _distribute(self, epoch: int, window: int, limit: int | None, saved: dict[str, Any] | None) -> MicroBatches:
        start = self._start_epoch(epoch, saved) if self._draws_indices else None
        self._next_round, self._samples_before_chunk, seed = self._from_drawing_rank(start)
        self._chunk, self._chunk_first_round = IndexChunk([], [], False), self._next_round
        self._window_rounds = window
        self._sample_limit: int | None = None
        if self._rebatching and limit is not None:
            self._sample_limit = limit * self._rebatching.original_round_samples
            limit = self._rebatching.rounds_for(limit)
        starts_epoch, ends_epoch = saved is None, False
        while not ends_epoch and (limit is None or self._next_round < limit):
            self._samples_before_chunk += len(self._chunk.keys)
            chunk = self._draw(self._rounds_in_chunk(window, limit), starts_epoch) if self._draws_indices else None
            starts_epoch = False
            self._chunk_first_round = self._next_round
            self._chunk = self._from_drawing_rank(chunk)
            sizes, own, ends_epoch = self._assign_chunk()
            batches = self._fetcher.fetch(self._requests(own), len(own), seed)
            if self.shard.copy_to and self.copies_ahead:
                keys = (request[1] for request in self._requests(own))
                batches = copied_ahead(batches, keys, self.loader, self.shard.copy_to)
            if self._prebatched or (self.self_sharded and self.shard.fillers):
                yield from self._load_by_window(batches, sizes, window)
            else:
                yield from self._load_by_round(batches, sizes, window)
            next(batches, None)  # Lets the loader finish, and shows one that gives too many.

    def _from_drawing_rank(self, value: Any) -> Any:
        return value if self.self_sharded else self.shard.collectives.broadcast_object(value)

    def _start_epoch(self, epoch: int, saved: dict[str, Any] | None) -> tuple[int, int, int]:
        """Opens the sampler. Returns the first round's number, the samples before it, and the epoch's seed."""
        if not saved:
            self._epoch_start = self.rng.state_with_globals()
            self._order = self._open_order()
            return 0, 0, self._epoch_seed(epoch)
        self._rewind(saved["origin"])
        with self._isolated_rng:
            self._order = self._open_order()
            self._order.resume(saved["samples"], saved["rest"])
        return self._resumed_round(saved), saved["samples"], self._epoch_seed(epoch)

    def _open_order(self) -> SampleOrder:
        """Touches the sampler and the generators in just the sequence in which `iter(loader)` does."""
        sampler = self._sampler()
        if type(sampler) is BatchSampler:
            self.rng.draw_worker_seed()
            return SampleOrder(indices_of(sampler.sampler), self.batch_size)
        indices = indices_of(sampler)
        starts_workers = self.loader.num_workers and not self.rng.has_persistent_workers
        self.rng.draw_worker_seed()
        return SampleOrder(indices_of(sampler) if starts_workers else indices, 1 if self._prebatched else None)

    def _rounds_in_chunk(self, window: int, limit: int | None) -> int:
        samples = CHUNK_SAMPLES if self.epoch_rounds is not None else CHUNK_SAMPLES_IF_ENDLESS
        # Loaders that shard themselves may differ in batch size, and must still draw equally many rounds.
        batch_size = self.batch_size if self.batch_size and not self.self_sharded else _ASSUMED_BATCH_SIZE
        rounds = window * max(1, samples // (batch_size * self.shard.count * window))
        return rounds if limit is None else min(rounds, limit - self._next_round)

    def _draw(self, rounds: int, starts_epoch: bool) -> IndexChunk:
        """Only an epoch's first chunk moves the global generators. So the steps, which also draw from them, do not
        affect the order, and a resumed run can draw it again."""
        left = None if self._sample_limit is None else max(self._sample_limit - self._samples_before_chunk, 0)
        with nullcontext() if starts_epoch else self._isolated_rng:
            chunk = self._order.draw(rounds * self._batches_per_round, left)
        if starts_epoch and not chunk.ends_epoch:
            self._isolated_rng = IsolatedRNG(HostRNGState.now())
        return chunk

    def _assign_chunk(self) -> tuple[RoundSizes, list[int], bool]:
        """The chunk's rounds, the numbers of the batches that this rank loads, and whether the epoch then ends."""
        sizes, shard = self._chunk.sizes, self.shard
        if self._rebatching:
            dropped, batch_size = len(self._chunk.keys) % self._keeps_multiple_of, self._rebatching.batch_size
            sizes = batch_sizes(len(self._chunk.keys) - dropped, batch_size)
            self._chunk = self._chunk._replace(sizes=sizes + batch_sizes(dropped, batch_size))
        if self.drop_last:
            full = len(sizes) - bool(self.batch_size and sizes and sizes[-1] < self.batch_size)
            sizes = sizes[: full - full % self._batches_per_round]
        if self.self_sharded:
            chunks = dict(shard.collectives.all_gather_object((shard.index, (sizes, self._chunk.ends_epoch))))
            by_shard, ended = zip(*(chunks[index] for index in range(shard.count)), strict=True)
            return list(zip_longest(*by_shard, fillvalue=0)), list(range(len(sizes))), all(ended)
        own = list(range(shard.index, len(sizes), shard.count))
        in_last_round = len(sizes) % shard.count
        if shard.fillers and 0 < in_last_round <= shard.index:
            own.append(len(sizes) - in_last_round)  # The filler is the last round's first batch.
        return shard.split_into_rounds(sizes), own, self._chunk.ends_epoch or not sizes

    def _requests(self, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        before, prebatched = self._samples_before_chunk, self._prebatched
        return ((before + offset, keys[0] if prebatched else keys) for offset, keys in self._chunk.batches(numbers))

    def _load_by_round(self, batches: Iterator[Any], sizes: RoundSizes, window: int) -> Iterator[MicroBatch]:
        """Loads each batch as it is needed. The steady step passes through here, so it does as little as it can."""
        shard, fillers, new = self.shard.index, self.shard.fillers, tuple.__new__
        index = self._next_round
        totals = list(map(sum, sizes))
        closing = -1
        for number, row in enumerate(sizes):
            if number > closing:
                closing = min(number + window, len(sizes)) - 1
                samples = sum(totals[number : closing + 1])
            size = row[shard]
            batch = next(batches) if size or fillers else None
            self._next_round = index + 1
            yield new(MicroBatch, (batch, index, size, samples, number == closing, 0, 0 in row))
            index += 1

    def _load_by_window(self, batches: Iterator[Any], sizes: RoundSizes, window: int) -> Iterator[MicroBatch]:
        """Loads a window ahead, for batches that must be seen to be counted, or be kept as a filler."""
        for start in range(0, len(sizes), window):
            rows = sizes[start : start + window]
            loaded = list(islice(batches, len(rows)))
            if self._prebatched:
                real = [batch for batch, row in zip(loaded, rows, strict=False) if row[self.shard.index]]
                rows = self.shard.gather_sizes([count_samples(batch) or 1 for batch in real], len(rows))
            for micro_batch in self._window_of(loaded, rows, self._next_round):
                self._next_round += 1
                yield micro_batch

    def position(self, repeat_window: bool) -> dict[str, Any] | None:
        if not self._draws_indices:
            return None
        rounds = self._next_round - self._chunk_first_round
        if repeat_window:
            rounds = (rounds - 1) // self._window_rounds * self._window_rounds
        batches = rounds * self._batches_per_round
        samples = self._samples_before_chunk + sum(self._chunk.sizes[:batches])
        return {**self._common_position(self._chunk_first_round + rounds, samples), "rest": self._chunk.rest(batches)}
