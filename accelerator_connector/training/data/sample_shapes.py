"""Whether a loader's samples can be stacked in other batches, and then need what an example batch needs."""

import random
from typing import Any

from torch.utils.data import DataLoader, default_collate

from ..._utils.trees import tensors_in
from .same_data import data_length, read_items

_ITEMS_READ = 16


def samples_are_like(example: object, loader: DataLoader[Any]) -> bool:
    """Reads both ends of the dataset, which may be sorted, and items at no fixed distance between them."""
    length = data_length(loader) or 1
    keys = {0, length - 1, *random.Random(0).sample(range(length), min(length, _ITEMS_READ))}
    return set(read_items(loader, sorted(keys), _collated_shapes)) == {_sample_shapes(example)}


def _collated_shapes(items: list[Any]) -> str:
    return _sample_shapes(default_collate(items))


def _sample_shapes(batch: object) -> str:
    """As text, which a loader's worker passes on as it is."""
    return repr(sorted(tuple(tensor.shape[1:]) for tensor in tensors_in(batch)))
