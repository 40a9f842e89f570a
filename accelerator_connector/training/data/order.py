"""Draws an epoch's indices from a sampler, a chunk at a time, and resumes a saved epoch."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .rebatching import batch_sizes


class IndexChunk(NamedTuple):
    """Consecutive batches of an epoch: the dataset keys of all of them, and how many each batch has."""

    keys: list[Any]
    sizes: list[int]
    ends_epoch: bool

    def batches(self, numbers: Iterable[int]) -> Iterator[tuple[int, list[Any]]]:
        """The offset and the keys of each of the batches `numbers`."""
        bounds = [0, *accumulate(self.sizes)]
        return ((bounds[number], self.keys[bounds[number] : bounds[number + 1]]) for number in numbers)

    def rest(self, batches: int) -> dict[str, Any] | None:
        """What is left after that many batches, for a checkpoint. None where the keys are not 64-bit integers."""
        keys = self.keys[sum(self.sizes[:batches]) :]
        if not all(type(key) is int and -(2**63) <= key < 2**63 for key in keys):
            return None
        sizes = np.array(self.sizes[batches:], dtype=np.int64)
        return {"keys": np.array(keys, dtype=np.int64), "sizes": sizes, "ends_epoch": self.ends_epoch}


class SampleOrder:
    """An epoch's remaining indices. `source` gives single keys if there is a `batch_size`, else whole batches."""

    def __init__(self, source: Iterator[Any], batch_size: int | None) -> None:
        self._source = source
        self._batch_size = batch_size

    def draw(self, batches: int, most_samples: int | None = None) -> IndexChunk:
        """`most_samples` may cut the last batch short, if there is a batch size."""
        if self._batch_size is None:
            lists = list(islice(filter(None, map(_as_list, self._source)), batches))
            keys, sizes = list(chain.from_iterable(lists)), [len(keys) for keys in lists]
            ends_epoch = len(lists) < batches
        else:
            wanted = batches * self._batch_size
            wanted = wanted if most_samples is None else min(wanted, most_samples)
            keys = list(islice(self._source, wanted))
            sizes, ends_epoch = batch_sizes(len(keys), self._batch_size), len(keys) < wanted
        if keys and _is_array_element(keys[0]):  # A pickled element of a tensor takes the whole tensor along.
            keys = [key.item() if _is_array_element(key) else key for key in keys]
        return IndexChunk(keys, sizes, ends_epoch)

    def resume(self, samples: int, rest: dict[str, Any] | None) -> None:
        """Continues after the first `samples` keys. The saved `rest` is used as far as it goes, so that the samples
        are right even where the sampler does not repeat itself."""
        if rest is None:
            self._skip(samples)
            return
        keys = rest["keys"].tolist()
        self._skip(samples + len(keys))
        if rest["ends_epoch"]:
            next(self._source, None)  # Some samplers draw from their generator as they finish.
            self._source = iter(())
        if self._batch_size is None:
            keys = [keys[start:stop] for start, stop in pairwise([0, *accumulate(rest["sizes"].tolist())])]
        self._source = chain(keys, self._source)

    def _skip(self, samples: int) -> None:
        if self._batch_size is not None:
            next(islice(self._source, samples, samples), None)
            return
        while samples > 0 and (batch := next(self._source, None)) is not None:
            keys = _as_list(batch)
            if len(keys) > samples:
                self._source = chain([keys[samples:]], self._source)
            samples -= len(keys)


def _is_array_element(key: Any) -> bool:
    return isinstance(key, (Tensor, np.integer)) and not key.ndim


def _as_list(batch: Any) -> list[Any]:
    return batch.tolist() if isinstance(batch, Tensor | np.ndarray) else list(batch)
