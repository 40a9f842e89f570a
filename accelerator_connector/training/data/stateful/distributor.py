"""The batch distributor for a stream with a `state_dict`, which resumes without being read again."""

import warnings
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...._compat import datasets
from ...._utils.rng import HostRNGState, IsolatedRNG
from ....errors import CheckpointError
from ...randomness import derive_seed, seed_host
from .. import samplers
from ..distributor import DataShard, cannot_resume
from ..stream_reader import StreamBatch, StreamReader, is_plain_stream, own_items, track_worker_info
from ..streams import StreamDistributor, warn_of_other_batch
from ..workers import LoaderWorkers
from .bookmarks import (
    DatasetStream,
    LoaderStream,
    Place,
    ReadOptions,
    SeekResult,
    StreamPosition,
    UnloadedStream,
    is_stateful,
    known_flaw,
    warn_of_unsaved_state,
)
from .history import (
    EpochEnd,
    History,
    extended,
    packed,
    position_as_values,
    position_from_values,
    unpacked,
    without_bookmarks,
)

_READ_AGAIN = "the stream is read again up to its position"


def state_owner(loader: Any) -> Any:
    """The object whose `state_dict` has the position in the stream, or None."""
    if is_plain_stream(loader):
        return loader.dataset if is_stateful(loader.dataset) else None
    if is_stateful(loader):
        return loader
    dataset = getattr(loader, "dataset", None)  # Workers that are not ours read copies of it.
    is_read_here = isinstance(dataset, IterableDataset) and not getattr(loader, "num_workers", 0)
    return dataset if is_read_here and is_stateful(dataset) else None


class _PlacedBatch(tuple[Any, int, int, int]):
    """A `StreamBatch` with the positions around it, which stay true however far the stream has been read ahead."""

    before: StreamPosition
    after: StreamPosition


class _Ended(NamedTuple):
    """What a worker gives in its turn once its part has run out."""

    worker: int


class StatefulStreamDistributor(StreamDistributor):
    """Distributes a stream as its base class does, but returns to a position by the stream's own state."""

    def __init__(self, loader: Any, shard: DataShard, shards_itself: bool) -> None:
        super().__init__(loader, shard, shards_itself)
        self._owner = state_owner(loader)
        self._loader_workers = getattr(loader, "num_workers", 0)
        self._flaw = known_flaw(self._owner)
        stream = self._owner.dataset if isinstance(self._owner, DataLoader) else self._owner
        has_new_copies = self._loader_workers and not getattr(loader, "persistent_workers", True)
        #: Whether the state passes from epoch to epoch. A Hugging Face stream's epochs follow from `set_epoch` alone.
        self._state_lasts = not (has_new_copies or datasets.is_stream(stream))
        self._source: _WorkerStream | LoaderStream
        if self._reader is None:
            self._source = LoaderStream(loader, self._owner, not self._flaw, self._skip_spent_samples)
        else:
            self._source = source = _WorkerStream(
                loader, self._reader, shards_itself, not self._flaw, self._state_lasts
            )
            unbatched = {"batch_size": None, "batch_sampler": None, "drop_last": False, "collate_fn": _unchanged}
            self.workers = LoaderWorkers(loader, track_worker_info, dataset=source, **unbatched)
        #: Where the next passes over the stream start. Workers get them all as they are started.
        self._pending: list[StreamPosition] = []
        self._epoch: int | None = None
        self._position = self._start_position()
        #: The epochs before this one, and whether the stream has yet to be taken to where they left it.
        self._earlier: History = []
        self._must_return = self._has_returned = False
        self._unloaded: UnloadedStream | None = None

    def _start_position(self) -> StreamPosition:
        return StreamPosition([Place()] * max(1, self._num_workers), self.batch_size)

    def _start_epoch(self, epoch: int, saved: dict[str, Any] | None) -> Iterator[StreamBatch]:
        self._earlier = self._history()
        self._pending = [self._saved_position(saved)] if saved else []
        has_bookmarks = bool(saved) and all(place.bookmark for place in self._pending[0].places)
        self._has_returned = False
        if self._must_return and self._state_lasts and not has_bookmarks and self._earlier != []:
            self._finish_earlier_epochs()
            samplers.set_epoch(self.loader, epoch)
        elif saved:
            self._restart_workers()
        self._epoch, self._position, self._must_return = epoch, self._start_position(), False
        return super()._start_epoch(epoch, saved)

    def _history(self) -> History:
        """With the latest epoch, as far as it has come."""
        if self._epoch is None or not self._state_lasts:
            return self._earlier
        end = replace(self._position, ran_out=bool(self._position.ran_out))
        return extended(self._earlier, EpochEnd(self._epoch, self._epoch_start, end))

    def _finish_earlier_epochs(self) -> None:
        """Leaves the stream as it was after them, or else as new."""
        self._restart_workers()
        if self._earlier is None:
            self._warn_of_new_start(self._flaw or "the checkpoint has none that fits from the end of the epoch before")
            return
        generators, spent, later = self.rng.state(), self._earlier_samples + self._samples, self._pending
        self._pending = [end.position for end in self._earlier] + later
        self._samples_to_skip = 0
        problems: list[str] = []
        self._before_loading()
        for end in self._earlier:
            samplers.set_epoch(self.loader, end.epoch)
            self.rng.restore({**generators, "generators": end.origin["generators"]})
            with IsolatedRNG(HostRNGState(*end.origin["host"])):
                results, _ = self._seek(self._draw_seed(end.epoch))
            if problems := [one.problem for one in results if one.problem is not None]:
                self._pending, self._samples_to_skip = later, spent
                self._undo_loading()
                break
        self.rng.restore(generators)
        self._has_returned = not problems
        if any(problems):
            self._warn_of_new_start(max(problems))
        elif any(one.has_unknown_read_ahead for one in results):
            warnings.warn(
                f"The last epoch was cut short after one of the {type(self._owner).__name__}'s workers had ended, so "
                "it is not known how many batches the others read ahead and dropped. If the stream goes on from "
                "there, this epoch may start a few batches earlier or later. A plain DataLoader resumes exactly.",
                stacklevel=2,
            )

    def _open(self, epoch: int) -> Iterator[StreamBatch]:
        return self._batches(self._messages(self._draw_seed(epoch)))

    def _open_at(self, epoch: int, saved: dict[str, Any] | None) -> Iterator[StreamBatch]:
        if saved is None:
            return super()._open_at(epoch, saved)
        position = self._pending[0]
        if self._has_returned:
            self._samples_to_skip = 0
        if self._flaw:
            self._warn_of_unused_state(self._flaw, _READ_AGAIN)
        self._before_loading()
        results, messages = self._seek(self._draw_seed(epoch))
        if problem := next((one.problem for one in results if one.problem), None):
            is_whole = self._earlier == [] or isinstance(self.loader, Iterator)
            lack = "" if is_whole or not self._state_lasts else ", without what earlier epochs changed in it"
            self._warn_of_unused_state(problem, _READ_AGAIN + lack)
            position = without_bookmarks(position)
            self._pending = [position]
            self._undo_loading()
            self.rng.restore(self._epoch_start)
            HostRNGState(*self._epoch_start["host"]).apply()
            results, messages = self._seek(self._draw_seed(epoch))
        for place, result in zip(position.places, results, strict=True):
            self._check_reached(result.items, place.items)
        last = results[position.last_worker].checksum
        if any(one.has_other_noise for one in results) or (last is not None and saved["last"] not in (None, last)):
            warn_of_other_batch()
        # The next epoch must not start at the loaded state again, which `_finish_earlier_epochs` sees to.
        self._must_return = any(place.bookmark for place in position.places)
        self._position = replace(position, batch_size=self.batch_size)
        self._items_by_worker, self._samples = list(saved["items"]), saved["samples"]
        self._samples_to_skip = 0
        self._rng_after_first_batch = HostRNGState(*saved.get("after_first", saved["origin"]["host"]))
        return self._batches(messages)

    def _draw_seed(self, epoch: int) -> int:
        if self._reader is not None:
            self.rng.draw_worker_seed()
        return self._epoch_seed(epoch)

    def _messages(self, seed: int) -> Iterator[Any]:
        """What `BookmarkedStream.run` gives for the next pass, from each worker in turn."""
        pending, self._pending = self._pending, self._pending[1:]
        if isinstance(self._source, LoaderStream):
            return self._source.run(pending[0] if pending else None, 0)
        assert self.workers
        self._source.prepare(seed, pending)
        return self.workers.batches(seed)

    def _seek(self, seed: int) -> tuple[list[SeekResult], Iterator[Any]]:
        messages = self._messages(seed)
        return list(islice(messages, max(1, self._num_workers))), messages

    def _batches(self, messages: Iterator[Any]) -> Iterator[StreamBatch]:
        ended = set()
        for message in filter(None, messages):
            if isinstance(message, _Ended):
                ended.add(message.worker)
                if len(ended) == self._num_workers:
                    break
                continue
            worker, batch, items, place = message
            before = self._position
            places = list(before.places)
            places[worker] = place if place.bookmark else Place(place.items, places[worker].bookmark)
            self._position = StreamPosition(places, self.batch_size, worker)
            batch, size = self._reader.counted(batch, items) if self._reader else (batch, items)
            if size:
                read = _PlacedBatch((batch, size, worker, items))
                read.before, read.after = before, self._position
                yield read
        self._position = replace(self._position, ran_out=True)

    def _restart_workers(self) -> None:
        if self.workers:
            self.workers.stop()
        elif isinstance(self._source, LoaderStream):
            self._source.stop_workers()

    def _before_loading(self) -> None:
        if self._unloaded is None and not self._num_workers:
            self._unloaded = UnloadedStream(self._owner)

    def _undo_loading(self) -> None:
        self._restart_workers()
        if self._unloaded:
            self._unloaded.reset()

    def _warn_of_new_start(self, problem: str) -> None:
        anew = "this epoch starts as in a new run, and has other samples if the stream goes on from earlier epochs"
        self._warn_of_unused_state(problem, _READ_AGAIN if isinstance(self.loader, Iterator) else anew)

    def _warn_of_unused_state(self, problem: str, outcome: str) -> None:
        name = type(self._owner).__name__
        warnings.warn(f"The saved state of the {name} is not used, so {outcome}: {problem}.", stacklevel=2)

    def close(self, keep_persistent_workers: bool = False) -> None:
        super().close(keep_persistent_workers)
        if isinstance(self._source, LoaderStream):
            self._source.close()
            if not (keep_persistent_workers and getattr(self.loader, "persistent_workers", False)):
                self._source.stop_workers()
        if self._unloaded:
            self._unloaded.forget_loaded_places()

    # Checkpoints.

    def position(self, repeat_window: bool) -> dict[str, Any]:
        position = self._position if self._samples else self._start_position()
        if window := self._window:
            position = window[0].before if repeat_window else window[-1].after  # type: ignore[attr-defined]
        entry = super().position(repeat_window)
        if self._is_shared:
            entry["after_first"] = tuple(self._rng_after_first_batch)
        position = replace(position, ran_out=None)
        try:
            stored = packed(position_as_values(position))
        except CheckpointError as refusal:
            warn_of_unsaved_state(self._owner, str(refusal))
            stored = packed(position_as_values(without_bookmarks(position)))
        return {**entry, "own": {"position": stored, "workers": self._loader_workers}}

    def state(self, in_progress: bool) -> dict[str, Any]:
        if not self._state_lasts:
            return super().state(in_progress)
        history = self._earlier if in_progress else self._history()
        try:
            stored = packed(
                None if history is None else [(*end[:2], position_as_values(end.position)) for end in history]
            )
        except CheckpointError as refusal:
            warn_of_unsaved_state(self._owner, str(refusal))
            stored = packed(None)
        own = {"history": stored, "workers": self._loader_workers, "parts": self.parts}
        return {**super().state(in_progress), "own": own}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        entry = state.get("own")
        self._epoch, self._earlier, self._must_return = None, None, entry is not None
        if entry is None or (ends := unpacked(entry["history"])) is None:
            return
        if not ends or (entry["workers"], entry["parts"]) == (self._loader_workers, self.parts):
            self._earlier = [EpochEnd(epoch, origin, position_from_values(end)) for epoch, origin, end in ends]

    def _saved_position(self, saved: dict[str, Any]) -> StreamPosition:
        entry = saved.get("own")
        workers, now = (entry["workers"], self._loader_workers) if entry else (saved["workers"], self._num_workers)
        self._check_workers(workers, now)
        if entry is None:  # The stream had no state then, so the workers' turn follows from their counts.
            turns = [(-(-items // (saved["batch_size"] or 1)), worker) for worker, items in enumerate(saved["items"])]
            last_worker = max(turns)[1] if any(saved["items"]) else -1
            return StreamPosition([Place(items) for items in saved["items"]], saved["batch_size"], last_worker)
        position = position_from_values(unpacked(entry["position"]))
        if (position.batch_size is None) != (self.batch_size is None):
            raise cannot_resume("the middle of a stream that was batched in another way", "the same kind of loader")
        return without_bookmarks(position) if self._flaw else position


class _WorkerStream(IterableDataset[Any]):
    """The dataset in our copy of the DataLoader. It makes the batches, so that it knows where each begins."""

    def __init__(
        self, loader: Any, reader: StreamReader, shards_itself: bool, makes_bookmarks: bool, state_lasts: bool
    ) -> None:
        self.dataset, self._has_workers = loader.dataset, loader.num_workers > 0
        self._makes_bookmarks = makes_bookmarks
        self._keeps_turn = state_lasts and loader.num_workers > 1
        read_ahead = loader.prefetch_factor or 0
        self._batching = ReadOptions(
            loader.batch_size, loader.drop_last, reader.collate, reader.counts_samples, read_ahead
        )
        self._keeps_all = shards_itself or not self._has_workers
        self._seed = torch.zeros((), dtype=torch.int64)
        self._pending: list[StreamPosition] = []

    def prepare(self, seed: int, pending: list[StreamPosition]) -> None:
        """Running workers get only the seed, in shared memory. They keep the `pending` that they were started with."""
        self._pending = copy(pending)
        (self._seed.share_memory_() if self._has_workers else self._seed).fill_(seed)

    def __iter__(self) -> Iterator[Any]:
        info: Any = get_worker_info()
        worker = info.real.id if self._has_workers else 0
        position = self._pending.pop(0) if self._pending else None

        def run() -> Iterator[Any]:
            if self._has_workers:
                seed_host(derive_seed(int(self._seed), worker))
            kept = iter if self._keeps_all else own_items
            yield from DatasetStream(self.dataset, self._makes_bookmarks, self._batching, kept).run(position, worker)
            # Otherwise the others would take over its turns, and how far they read ahead would depend on timing.
            while self._keeps_turn:
                yield _Ended(worker)

        return run()


def _unchanged(message: Any) -> Any:
    return message
