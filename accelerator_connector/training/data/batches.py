"""What can be told about a batch of unknown structure."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor, strided

_ELEMENTS_IN_FINGERPRINT = 1024


def count_samples(batch: Any) -> int:
    """The first dimension of the first tensor or array, else the length of the first list of like things, else 1."""
    first = batch[0] if type(batch) in (list, tuple) and batch else batch
    if type(first) is Tensor and (shape := first.shape):
        return shape[0]
    texts = 0
    for leaf in _leaves(batch):
        if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim:
            return int(leaf.size(0) if isinstance(leaf, Tensor) else len(leaf))
        if isinstance(leaf, list | tuple):
            texts = texts or len(leaf)
    return texts or _length_of_first_list(batch) or 1


def _length_of_first_list(batch: Any) -> int:
    """A list of numbers, lists or records holds samples. A tuple, or a list of unlike things, holds fields."""
    if isinstance(batch, list) and len({type(part) for part in batch}) == 1:
        return len(batch)
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(_length_of_first_list, parts)), 0)


def fingerprint(batch: Any) -> int:
    """A 32-bit number that is equal for equal batches in any process. It reads a bounded part of each tensor."""
    checksum = 0
    for leaf in _leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout == strided and not leaf.is_nested and not leaf.is_meta:
            some = _spread(leaf.detach().reshape(-1)).cpu()
            checksum = zlib.crc32(_bytes_of(some.tolist()), checksum)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            checksum = zlib.crc32(_spread(leaf.reshape(-1)).tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float | list | tuple | np.generic):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
    return checksum


def _spread(flat: Any) -> Any:
    # An odd stride does not land on the same column of every row, which may be all padding.
    return flat[:: (flat.shape[0] // _ELEMENTS_IN_FINGERPRINT) | 1]


def _bytes_of(numbers: list[Any]) -> bytes:
    return np.array(numbers).tobytes()


def _leaves(batch: Any) -> Iterator[Any]:
    """What the containers in `batch` hold, in order. A list of texts counts as one leaf."""
    if isinstance(batch, Mapping):
        parts = batch.values()
    elif isinstance(batch, list | tuple) and not (batch and all(isinstance(part, str | bytes) for part in batch)):
        parts = batch  # type: ignore[assignment]
    elif is_dataclass(batch) and not isinstance(batch, type):
        parts = [getattr(batch, field.name) for field in fields(batch)]  # type: ignore[assignment]
    else:
        yield batch
        return
    for part in parts:
        yield from _leaves(part)
