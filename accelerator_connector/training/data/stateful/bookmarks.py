"""Reads a stream that has a `state_dict`, in the process where it lives, and returns to a place in it.

A bookmark is the state from before a batch, with that batch's checksum. It is trusted only if loading it gives that
batch again, since many states leave something out: a shuffle buffer, or the item that was just given.
"""

import pickle
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader

from ...._compat import datasets, torchdata
from ...._utils.rng import HostRNGState
from ...._utils.signatures import takes_positional
from ..attributes import parts_of
from ..batches import count_samples, fingerprint
from ..samplers import LoaderRNG
from ..workers import iterate_as_it_is

#: A bookmark that takes longer is made so rarely that it costs this share of the time.
_CHEAP_SECONDS = 0.002
_SHARE_OF_TIME = 0.02
_MOST_PARTS = 1000


def is_stateful(value: Any) -> bool:
    """Whether `value` has torchdata's two methods. A module's state is its weights, and not a position."""
    has_both = all(callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict"))
    return has_both and not isinstance(value, nn.Module) and takes_positional(value.state_dict, 0)


def _streams_in(owner: Any) -> list[Any]:
    """`owner` and the iterables inside it. A Hugging Face stream sets up its own parts each time it is read."""
    found, seen = [owner], {id(owner)}
    for value in islice(found, _MOST_PARTS):
        if not datasets.is_stream(value):
            parts = [value.dataset] if isinstance(value, DataLoader) else (parts_of(value) or {}).values()
            found.extend(part for part in parts if isinstance(part, Iterable) and id(part) not in seen)
            seen.update(map(id, parts))
    return found


def known_flaw(owner: Any) -> str | None:
    """Why no state of `owner` can be trusted. In a mix of streams, one batch may not show it."""
    if any(datasets.is_stream(part) and datasets.has_shuffle_buffer(part) for part in _streams_in(owner)):
        return "a Hugging Face stream's state leaves out the buffer of its shuffle()"
    return None


class UnloadedStream:
    """A stream and those inside it as they were before any state was loaded."""

    def __init__(self, owner: Any) -> None:
        parts = [part for part in _streams_in(owner) if is_stateful(part) or torchdata.is_node(part)]
        self._parts = [(part, dict(getattr(part, "__dict__", {}))) for part in parts]
        self._states = {}
        # Asked for a state, torchdata's loaders start to iterate. The nodes would then ignore one that is loaded.
        for part in parts:
            if not (isinstance(part, DataLoader) or any(map(torchdata.is_node, _streams_in(part)))):
                with suppress(Exception):  # It may have none until it is iterated.
                    self._states[id(part)] = deepcopy(part.state_dict())

    def reset(self) -> None:
        """Loading the old state undoes changes in place. But a stream that was iterated before would take it for a
        place to start at, so the attributes that loading sets get their old values too."""
        for part, original in self._parts:
            attributes, kept = getattr(part, "__dict__", {}), {}
            if id(part) in self._states:
                before = dict(attributes)
                part.load_state_dict(deepcopy(self._states[id(part)]))
                kept = {name: value for name, value in before.items() if attributes.get(name) is value}
            attributes.clear()
            attributes.update({**original, **kept})

    def forget_loaded_places(self) -> None:
        """A Hugging Face stream would start there again whenever it is read with that epoch's number."""
        for part, _ in self._parts:
            if datasets.is_stream(part):
                part.load_state_dict({})


@dataclass
class Bookmark:
    """What is needed to read one batch again."""

    #: The stream's state, its generators and the global ones. Pickled, since reading on may change them in place.
    states: bytes
    #: The items before the batch, and the size that was asked of it.
    start: int
    batch_size: int | None
    checksum: int
    #: That of the state after the batch, where a loader's own workers draw random numbers that cannot be restored.
    state_checksum: int | None


@dataclass
class Place:
    """How many items one worker has given in this epoch, and its latest bookmark."""

    items: int = 0
    bookmark: Bookmark | None = None


@dataclass
class StreamPosition:
    """The place of each worker, or that of a stream without workers."""

    places: list[Place]
    batch_size: int | None
    #: The worker that gave the latest batch.
    last_worker: int = -1
    #: None within an epoch. After one, whether the stream ran out, rather than being left at a limit.
    ran_out: bool | None = None


@dataclass
class SeekResult:
    """What a worker reports of its return to a place."""

    items: int
    #: That of the last batch that it read, unless that was the bookmark's.
    checksum: int | None = None
    #: Why the state cannot be used. It is empty where nothing is lost by that.
    problem: str | None = None
    #: The state is right, and only the batch's random numbers were not.
    has_other_noise: bool = False
    #: The state is right, but not known is how far the workers had read beyond it.
    has_unknown_read_ahead: bool = False


class BookmarkedStream(ABC):
    """Reads batches and bookmarks them. `owner` has the `state_dict`, and `holder` the generators to save with it."""

    batch_size: int | None = None
    #: The batches that it is asked for beyond those that are used. They are dropped where an epoch is cut short.
    read_ahead = 0
    _has_own_workers = False

    def __init__(self, owner: Any, holder: Any, makes_bookmarks: bool) -> None:
        self.owner = owner
        self._rng = LoaderRNG(holder)
        self._items = 0
        self._latest: Any = None
        #: Those of the latest bookmarks. One slow call may be the garbage collector's.
        self._costs = deque([0.0], maxlen=3)
        self._next_bookmark_at = 0.0 if makes_bookmarks else float("inf")

    @abstractmethod
    def _open(self, is_loaded: bool) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Lets go of the running iterator, whose threads or `finally` blocks would disturb the next one."""

    def _load(self, state: Any) -> None:
        self.owner.load_state_dict(state)

    @abstractmethod
    def _next(self, batch_size: int | None) -> tuple[Any, int] | None:
        """A batch and the number of items in it, or None at the end."""

    def run(self, position: StreamPosition | None, worker: int) -> Iterator[Any]:
        """(worker, batch, its items, place) for each batch. Where there is a `position`, a `SeekResult` comes first."""
        if position is None:
            self._items = 0
            self._open(is_loaded=False)
        else:
            seek = self._seek if position.ran_out is None else self._finish_epoch
            result = seek(position.places[worker], position)
            self._latest = None
            if is_over := position.ran_out is not None or result.problem is not None:
                self.close()
            yield result
            if is_over:
                return
            if worker <= position.last_worker:
                yield None  # torch asks the workers in turn from the first, so this one lets a turn pass.
        while read := self._next_with_bookmark():
            yield worker, *read

    def _next_with_bookmark(self) -> tuple[Any, int, Place] | None:
        # Before its first batch, a stream's state may still be that of the last epoch.
        is_due = self._items and time.monotonic() >= self._next_bookmark_at
        states = self._capture() if is_due else None
        if (read := self._next(self.batch_size)) is None:
            return None
        bookmark = None
        if states is not None:
            bookmark = Bookmark(states, self._items, self.batch_size, self._checksum(read[0]), self._state_checksum())
        self._items += read[1]
        return *read, Place(self._items, bookmark)

    def _capture(self) -> bytes | None:
        started = time.thread_time()
        try:
            states = pickle.dumps((self.owner.state_dict(), self._rng.state(), tuple(HostRNGState.now())))
        except Exception as error:
            self._next_bookmark_at = float("inf")
            warn_of_unsaved_state(self.owner, repr(error))
            return None
        self._costs.append(time.thread_time() - started)
        if (cost := min(self._costs)) > _CHEAP_SECONDS:
            self._next_bookmark_at = time.monotonic() + cost / _SHARE_OF_TIME
        return states

    def _checksum(self, batch: Any) -> int:
        return fingerprint(batch)

    def _state_checksum(self) -> int | None:
        return fingerprint(torchdata.worker_positions(self.owner.state_dict())) if self._has_own_workers else None

    def _seek(self, place: Place, position: StreamPosition) -> SeekResult:
        """Goes to the bookmark, or else to the start, and reads on from there up to `place`."""
        bookmark, has_other_noise = place.bookmark, False
        self._items, self._latest = 0, None
        if bookmark is None:
            self._open(is_loaded=False)
        else:
            try:
                is_same = self._repeats(bookmark, load=True)
            except Exception as error:
                return SeekResult(0, problem=f"loading it raised {error!r}")
            has_other_noise = (
                not is_same and self._has_own_workers and self._state_checksum() == bookmark.state_checksum
            )
            if not (is_same or has_other_noise):
                return SeekResult(0, problem="once loaded, it gave another batch than before the checkpoint")
        checked = self._items
        while (left := place.items - self._items) > 0 and self._skip(position.batch_size, left):
            pass
        checksum = self._checksum(self._latest) if self._items > checked else None
        return SeekResult(self._items, checksum, has_other_noise=has_other_noise)

    def _repeats(self, bookmark: Bookmark, load: bool) -> bool:
        """Whether a new iteration starts with the bookmark's batch."""
        state, generators, host = pickle.loads(bookmark.states)
        self.close()
        if load:
            self._load(state)
        self._open(is_loaded=True)
        self._rng.restore(generators)  # Only now, since `iter` may draw.
        HostRNGState(*host).apply()
        self._items = bookmark.start
        return self._skip(bookmark.batch_size) and self._checksum(self._latest) == bookmark.checksum

    def _skip(self, batch_size: int | None, at_most: int | None = None) -> bool:
        if (read := self._next(batch_size and min(batch_size, at_most or batch_size))) is None:
            return False
        self._latest = read[0]
        self._items += read[1]
        return True

    def _finish_epoch(self, place: Place, position: StreamPosition) -> SeekResult:
        """Takes an earlier epoch's last steps again. Loading its final state would not do: from that, one stream goes
        on to the next epoch, and another takes it for a place in that epoch."""
        if place.bookmark is not None:
            if (result := self._seek(place, position)).problem is not None:
                return result
            # Some streams start every later iteration at the state that they were given.
            if self._repeats(place.bookmark, load=False):
                return SeekResult(0, problem="")
        result = self._seek(place, position)
        if result.problem is None and position.ran_out and self._next(position.batch_size):
            return SeekResult(0, problem="once loaded, it went on past the end of its epoch")
        if result.problem is None and not position.ran_out:
            for _ in range(self.read_ahead):
                self._next(position.batch_size)
        return result


class LoaderStream(BookmarkedStream):
    """Any iterable of batches. Its items are their samples. `before_start` runs unless a state was loaded."""

    def __init__(self, loader: Any, owner: Any, makes_bookmarks: bool, before_start: Callable[[], None]) -> None:
        super().__init__(owner, loader, makes_bookmarks)
        self._loader, self._before_start = loader, before_start
        self._has_own_workers = bool(getattr(loader, "num_workers", 0))
        self._ended_workers: dict[str, Any] = {}

    def _load(self, state: Any) -> None:
        self.stop_workers()
        self._ended_workers = torchdata.ended_workers(state)
        super()._load(state)

    def _finish_epoch(self, place: Place, position: StreamPosition) -> SeekResult:
        result = super()._finish_epoch(place, position)
        if self._has_own_workers and result.problem is None and not position.ran_out:
            # The others take over the turns of a worker that has ended, from the moment that this is noticed.
            result.has_unknown_read_ahead = bool(torchdata.ended_workers(self.owner.state_dict()))
        return result

    def _open(self, is_loaded: bool) -> None:
        if not is_loaded:
            self._before_start()
        ended, self._ended_workers = self._ended_workers, {}
        self._batches = iterate_as_it_is(self._loader, partial(torchdata.keep_ended, ended))

    def _next(self, batch_size: int | None) -> tuple[Any, int] | None:
        try:
            batch = next(self._batches)
        except StopIteration:
            self._batches = iter(())  # Some iterators would start again.
            return None
        return batch, count_samples(batch)

    def close(self) -> None:
        self._batches = iter(())

    def stop_workers(self) -> None:
        """Left to the garbage collector, their queues close first. So they are never told to stop: torch waits five
        seconds for each, and then sends a signal that they outlive."""
        if self._has_own_workers and isinstance(self._loader, DataLoader):
            torchdata.stop_own_workers(self._loader)


class ReadOptions(NamedTuple):
    """How a DataLoader reads its dataset."""

    batch_size: int | None
    drop_last: bool
    collate: Any
    has_counts: bool
    read_ahead: int


class DatasetStream(BookmarkedStream):
    """A DataLoader's dataset, batched as the loader would. `own_items` drops what another worker gives too."""

    def __init__(self, dataset: Any, makes_bookmarks: bool, batching: ReadOptions, own_items: Any) -> None:
        super().__init__(dataset, dataset, makes_bookmarks)
        self.batch_size, self._drop_last, self._collate, self._has_counts, self.read_ahead = batching
        self._own_items = own_items

    def _checksum(self, batch: Any) -> int:
        return fingerprint(batch[0] if self._has_counts else batch)

    def _open(self, is_loaded: bool) -> None:
        items = iter(self.owner)
        self._source = items if is_loaded else self._own_items(items)

    def close(self) -> None:
        self._source = iter(())

    def _next(self, batch_size: int | None) -> tuple[Any, int] | None:
        items = list(islice(self._source, batch_size or 1))
        if len(items) < (batch_size or 1):
            self._source = iter(())  # Some iterators would start again.
            if self._drop_last or not items:
                return None
        return self._collate(items if self.batch_size else items[0]), len(items)


def warn_of_unsaved_state(owner: Any, reason: str) -> None:
    warnings.warn(
        f"The state_dict() of the {type(owner).__name__} cannot be saved, so resuming will read the stream again up "
        f"to its position: {reason}",
        stacklevel=2,
    )
