"""Loads chosen batches of a map-style dataset, as the user's DataLoader would."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from torch.utils.data import DataLoader, Subset, default_collate

from ..._compat.torch import has_default_iteration
from ..._utils.rng import HostRNGState, IsolatedRNG
from ...errors import ConfigurationError
from ..randomness import derive_seed, seed_host
from .batches import CountedBatch
from .collating import CountingCollate, has_length, real_size
from .direct import load_directly
from .workers import LoaderWorkers


class BatchFetcher:
    """Loads batches by their keys. With `shared_shard`, other ranks load the same ones and must augment them alike.

    With `counts_samples`, it gives `CountedBatch`es. `is_resized` says that the batch size is not the user's.
    """

    def __init__(
        self, loader: DataLoader[Any], shard: int, shared_shard: bool, counts_samples: bool, is_resized: bool = False
    ) -> None:
        self._loader = loader
        self._shard = shard
        self._seeds_this_process = shared_shard and not loader.num_workers
        self._sampler = _RequestSampler()
        attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._counts_samples = counts_samples
        # A subclass's `__iter__` must get the batches as its collate_fn makes them.
        self._wraps_collate = counts_samples and has_default_iteration(loader)
        self._collate: Any = CountingCollate(loader.collate_fn) if self._wraps_collate else loader.collate_fn
        if is_resized and self._collate is default_collate:
            self._collate = _collate_resized
        self._checks_sizes = loader.collate_fn is default_collate and _loads_in_bulk(loader)
        self.workers = LoaderWorkers(loader, None, collate_fn=self._collate, **{attribute: self._sampler})

    def fetch(self, requests: Iterable[tuple[int, Any]], count: int, seed: int) -> Iterator[Any]:
        """The batch of each of `count` requests: an offset in the epoch, and the keys that a sampler would give."""
        if not (self._counts_samples or self._checks_sizes):
            return self._fetch(requests, count, seed)
        expected: deque[int] = deque()

        def noting_sizes() -> Iterator[tuple[int, Any]]:
            for request in requests:
                expected.append(len(request[1]))
                yield request

        finish = self._counted if self._counts_samples else self._checked
        return (finish(batch, expected.popleft()) for batch in self._fetch(noting_sizes(), count, seed))

    def _counted(self, loaded: Any, expected: int) -> CountedBatch:
        batch, *counts = loaded if self._wraps_collate else [loaded]
        return CountedBatch(batch, real_size(batch, expected, *counts))

    def _checked(self, batch: Any, expected: int) -> Any:
        if not has_length(batch, expected):
            raise ConfigurationError(
                f"The `__getitems__` of the loader's {type(self._loader.dataset).__name__} gave another number of "
                f"items than the {expected} that it was asked for, and torch's default collate_fn is not counted.",
                "Pass a collate_fn of your own, even `lambda items: default_collate(items)`.",
            )
        return batch

    def _fetch(self, requests: Iterable[tuple[int, Any]], count: int, seed: int) -> Iterator[Any]:
        loader = self._loader
        if loader.num_workers:
            batch_keys: Iterator[Any] = (_SeededKeys(derive_seed(seed, offset), keys) for offset, keys in requests)
        elif self._seeds_this_process:
            batch_keys = (_seed_and_return(derive_seed(seed, offset), keys) for offset, keys in requests)
        else:
            batch_keys = map(itemgetter(1), requests)
        if has_default_iteration(loader) and not (loader.num_workers or loader.pin_memory):
            batches = load_directly(loader, self._collate, batch_keys)
        else:
            batches = self._load_through_loader(batch_keys, count, seed)
        return _with_isolated_rng(batches, count) if self._seeds_this_process else batches

    def _load_through_loader(self, batch_keys: Iterator[Any], count: int, seed: int) -> Iterator[Any]:
        self._sampler.fill(batch_keys, count)
        given = 0
        for batch in self.workers.batches(derive_seed(seed, self._shard)):
            given += 1
            if given > self._sampler.taken:
                break
            yield batch
        if given != count or given != self._sampler.taken:
            problem = f"{type(self._loader).__name__} does not give one batch for each batch of its sampler."
            fix = "Wrap it in an object of your own whose __iter__ yields its batches; that is distributed as a stream."
            raise ConfigurationError(problem, fix)


def _collate_resized(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except Exception as error:  # A worker can pass on only an error that is made from one message.
        raise RuntimeError(
            f"auto changed the loader's batch_size, and {len(items)} samples do not make a batch ({error}). "
            "To keep your batch_size, name a strategy, or give accumulate_grad_batches."
        ) from error


def _loads_in_bulk(loader: DataLoader[Any]) -> bool:
    dataset = loader.dataset
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        dataset = dataset.dataset
    return loader.batch_sampler is not None and has_default_iteration(loader) and hasattr(dataset, "__getitems__")


class _RequestSampler:
    """The sampler in our copy of the loader. It gives the requested keys, and counts how many were taken."""

    def fill(self, batch_keys: Iterator[Any], count: int) -> None:
        self._batch_keys, self._count, self.taken = batch_keys, count, 0

    def __iter__(self) -> Iterator[Any]:
        for request in self._batch_keys:
            self.taken += 1
            yield request

    def __len__(self) -> int:
        return self._count


@dataclass
class _SeededKeys:
    """A batch's keys, which arrive in a worker as plain keys and seed that worker as they are unpickled.

    So a batch's random augmentation depends on its offset in the epoch alone, and the dataset needs no wrapper.
    """

    seed: int
    keys: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_and_return, (self.seed, self.keys)


def _seed_and_return(seed: int, keys: Any) -> Any:
    seed_host(seed)
    return keys


def _with_isolated_rng(batches: Iterator[Any], count: int) -> Iterator[Any]:
    isolated_rng = IsolatedRNG(HostRNGState.now())
    for _ in range(count):
        with isolated_rng:
            batch = next(batches)
        yield batch
