"""Draws an epoch's indices from a sampler, a stretch at a time, and can take up a saved epoch again."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Stretch(NamedTuple):
    """Consecutive batches of an epoch: the dataset keys of all of them, and how many each batch has."""

    keys: list[Any]
    sizes: list[int]
    ends_epoch: bool

    def batches(self, numbers: Iterable[int]) -> Iterator[tuple[int, list[Any]]]:
        """The offset and the keys of each of the batches `numbers`."""
        bounds = [0, *accumulate(self.sizes)]
        return ((bounds[number], self.keys[bounds[number] : bounds[number + 1]]) for number in numbers)

    def saved_after(self, batches: int) -> dict[str, Any] | None:
        """What is left after that many batches, for a checkpoint. None where the keys are not whole numbers."""
        keys = self.keys[sum(self.sizes[:batches]) :]
        if not all(type(key) is int and -(2**63) <= key < 2**63 for key in keys):
            return None
        sizes = np.array(self.sizes[batches:], dtype=np.int64)
        return {"keys": np.array(keys, dtype=np.int64), "sizes": sizes, "ends_epoch": self.ends_epoch}


class Order:
    """`drawn` gives single keys, to be cut into batches of `cut`, or with no `cut` whole batches."""

    def __init__(self, drawn: Iterator[Any], cut: int | None) -> None:
        self._drawn = drawn
        self._cut = cut

    def draw(self, batches: int) -> Stretch:
        if self._cut is None:
            lists = list(islice(filter(None, map(_as_list, self._drawn)), batches))
            keys, sizes = list(chain.from_iterable(lists)), [len(keys) for keys in lists]
            ends_epoch = len(lists) < batches
        else:
            keys = list(islice(self._drawn, batches * self._cut))
            whole, ragged = divmod(len(keys), self._cut)
            sizes = [self._cut] * whole + [ragged] * bool(ragged)
            ends_epoch = whole < batches
        if keys and isinstance(keys[0], Tensor | np.integer) and not keys[0].ndim:
            keys = [key.item() for key in keys]  # A pickled element of a tensor takes the whole tensor along.
        return Stretch(keys, sizes, ends_epoch)

    def resume(self, samples: int, rest: dict[str, Any] | None) -> None:
        """Goes on after the first `samples` keys. The saved `rest` is used as far as it goes, so that the samples
        are right even where the sampler does not repeat itself."""
        if rest is None:
            self._skip(samples)
            return
        keys = rest["keys"].tolist()
        self._skip(samples + len(keys))
        if rest["ends_epoch"]:
            next(self._drawn, None)  # Some samplers draw from their generator as they finish.
            self._drawn = iter(())
        if self._cut is None:
            keys = [keys[start:stop] for start, stop in pairwise([0, *accumulate(rest["sizes"].tolist())])]
        self._drawn = chain(keys, self._drawn)

    def _skip(self, samples: int) -> None:
        if self._cut is not None:
            next(islice(self._drawn, samples, samples), None)
            return
        while samples > 0 and (batch := next(self._drawn, None)) is not None:
            keys = _as_list(batch)
            if len(keys) > samples:
                self._drawn = chain([keys[samples:]], self._drawn)
            samples -= len(keys)


def _as_list(batch: Any) -> list[Any]:
    return batch.tolist() if isinstance(batch, Tensor | np.ndarray) else list(batch)
