"""Loads batches in this process without torch's iterator, whose profiler hook alone outweighs our distributing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from ..._compat.torch import has_default_collation

#: Every supported torch can index these by a tensor.
_INDEXED_DTYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


def load_directly(loader: DataLoader[Any], collate: Callable[[Any], Any], batch_keys: Iterator[Any]) -> Iterator[Any]:
    """The batches that `loader` would give for these keys, with `collate` as its `collate_fn`."""
    dataset = loader.dataset
    if collate is default_collate and has_default_collation():
        collate = _collate_quickly
    if loader.batch_sampler is None:
        return (collate(dataset[key]) for key in batch_keys)
    if get_items := getattr(dataset, "__getitems__", None):
        return (collate(get_items(keys)) for keys in batch_keys)
    if collate is _collate_quickly and type(dataset) is TensorDataset:
        return map(partial(_rows_of, dataset), batch_keys)
    return (collate([dataset[key] for key in keys]) for keys in batch_keys)


def _rows_of(dataset: TensorDataset, keys: list[Any]) -> Any:
    """Indexes each tensor once, where that gives the same as stacking its rows."""
    if {*map(type, keys)} != {int} or not all(map(_is_plain, dataset.tensors)):
        return _collate_quickly([dataset[key] for key in keys])
    index = torch.tensor(keys, dtype=torch.int64, device="cpu")
    return [tensor[index] for tensor in dataset.tensors]


def _is_plain(tensor: Any) -> bool:
    return _is_dense(tensor) and tensor.is_cpu and tensor.dtype in _INDEXED_DTYPES and tensor.is_contiguous()


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_nested


def _collate_quickly(items: Any) -> Any:
    """`default_collate`, without its searches for the usual samples: tuples of dense tensors."""
    if type(items) is not list or not items or type(items[0]) is not tuple or len({*map(len, items)}) > 1:
        return default_collate(items)
    batch = []
    column: Any  # It must stay a tuple, which is what torch gives for text.
    for column in zip(*items, strict=True):
        batch.append(torch.stack(column) if _is_dense(column[0]) else default_collate(column))
    return batch
