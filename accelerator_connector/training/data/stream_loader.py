"""Reads a DataLoader over an IterableDataset so that each item comes once, however many workers it has."""

import functools
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from ..randomness import derive_seed, seed_host
from .batches import count_samples
from .workers import Workers

#: A batch, its samples, the worker that read it, and the items of the stream in it.
Read = tuple[Any, int, int, int]


class StreamLoader:
    """With `shards_itself`, every worker's items are taken as they come."""

    def __init__(self, loader: DataLoader[Any], shards_itself: bool) -> None:
        self._batched = loader.batch_size is not None
        self._stream = _Stream(loader.dataset, shards_itself, shared=loader.num_workers > 0)
        self.workers = Workers(
            loader,
            dataset=self._stream,
            collate_fn=functools.partial(_collate_and_count, loader.collate_fn, self._batched),
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        )

    def read(self, seed: int, skipped: list[int]) -> Iterator[Read]:
        """The batches, leaving out as many of each worker's first items as `skipped` says."""
        self._stream.prepare(seed, skipped)
        for worker, items, batch in self.workers.batches(seed):
            yield batch, items if self._batched else count_samples(batch), worker, items


class _Stream(IterableDataset[Any]):
    def __init__(self, dataset: Any, shards_itself: bool, shared: bool) -> None:
        self.dataset = dataset
        self._shards_itself = shards_itself
        self._shared = shared
        self._orders = torch.zeros(0, dtype=torch.int64)

    def prepare(self, seed: int, skipped: list[int]) -> None:
        """Persistent workers hold a copy of this object, so the orders for an epoch reach them in shared memory."""
        orders = torch.tensor([seed, *skipped])
        if not len(self._orders):
            self._orders = orders.share_memory_() if self._shared else orders
        self._orders.copy_(orders)

    def __iter__(self) -> Iterator[Any]:
        seed, *skipped = self._orders.tolist()
        return self._in_worker(seed, skipped) if self._shared else islice(self.dataset, skipped[0], None)

    def _in_worker(self, seed: int, skipped: list[int]) -> Iterator[Any]:
        watched: Any = get_worker_info()
        worker = watched.real.id
        seed_host(derive_seed(seed, worker))
        items = iter(self.dataset)
        first = list(islice(items, 1))
        # A stream that has given an item without asking which worker it is in gives the same items in all of them.
        if worker == 0 or watched.was_asked or self._shards_itself:
            yield from islice(chain(first, items), skipped[worker], None)


class _WatchedWorkerInfo:
    """Stands in for torch's WorkerInfo. It shows the user's own dataset, and notes whether anyone took an interest."""

    def __init__(self, real: Any) -> None:
        self.real = real
        self.was_asked = False

    def __getattr__(self, name: str) -> Any:
        self.was_asked = self.was_asked or name in ("id", "num_workers", "dataset")
        return self.real.dataset.dataset if name == "dataset" else getattr(self.real, name)


def _start_worker(users_start: Callable[[int], None] | None, worker_id: int) -> None:
    torch_worker._worker_info = _WatchedWorkerInfo(get_worker_info())  # type: ignore[assignment]
    if users_start is not None:
        users_start(worker_id)


def _collate_and_count(collate: Callable[[Any], Any], batched: bool, items: Any) -> tuple[int, int, Any]:
    watched = get_worker_info()
    worker = watched.real.id if isinstance(watched, _WatchedWorkerInfo) else 0
    return worker, len(items) if batched else 1, collate(items)
