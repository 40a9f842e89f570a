"""A fit's batches are those that the user's own DataLoader gives."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.data._utils.collate import default_collate_fn_map

from accelerator_connector import Runtime

Pair = namedtuple("Pair", "inputs label")
ROW = torch.arange(3.0)


def prepared(samples):
    return list(Runtime(accelerator="cpu").setup_dataloaders(DataLoader(samples, batch_size=2)))


@pytest.mark.parametrize(
    "sample",
    [
        lambda n: (ROW + n, torch.tensor(n)),
        lambda n: (ROW + n, n, 0.5, f"name {n}", np.ones(2), {"mask": n < ROW}, (ROW, n)),
        lambda n: Pair(ROW + n, n),
        lambda n: [ROW + n, n],
        lambda n: ROW + n,
    ],
)
def test_a_batch_has_the_values_and_types_of_torchs_own(sample):
    samples = [sample(number) for number in range(3)]
    assert repr(prepared(samples)) == repr(list(DataLoader(samples, batch_size=2)))


@pytest.mark.parametrize(
    ("samples", "error"),
    [([(ROW, 1), (ROW,)], "equal size"), ([(ROW,), (ROW[:2],)], "equal size"), ([(ROW.to_sparse(),)] * 2, "sparse")],
)
def test_samples_that_torch_refuses_get_its_error(samples, error):
    with pytest.raises(RuntimeError, match=error):
        prepared(samples)


@pytest.mark.parametrize(("kind", "expected"), [(torch.Tensor, [[2]]), (tuple, [2])])
def test_a_registered_collate_function_is_used(kind, expected, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda items, **_: len(items))
    assert prepared([(ROW,), (ROW,)]) == expected


GRID = torch.arange(96.0).reshape(4, 2, 3, 4)


@pytest.mark.parametrize("keys", [[2, 0, 2], [-1, 1], [np.int64(1), 0], [slice(0, 2), slice(1, 3)], [(0, 1), (3, 0)]])
@pytest.mark.parametrize(
    "tensor",
    [
        GRID,
        GRID > 9,
        GRID.to(torch.uint16),
        GRID.contiguous(memory_format=torch.channels_last),
        GRID[:, :, ::2],
        GRID.clone().requires_grad_(),
    ],
)
def test_a_tensor_datasets_batch_is_a_copy_with_the_values_and_strides_of_torchs_own(tensor, keys):
    loader = DataLoader(TensorDataset(tensor, GRID[:, :, 0, 0].contiguous()), batch_sampler=[keys])
    [ours], [expected] = Runtime(accelerator="cpu").setup_dataloaders(loader), loader
    assert type(ours) is list
    for one, other in zip(ours, expected, strict=True):
        assert (one.tolist(), one.dtype, one.stride()) == (other.tolist(), other.dtype, other.stride())
        assert one.requires_grad == other.requires_grad
        assert one.untyped_storage().data_ptr() != tensor.untyped_storage().data_ptr()


def test_a_tensor_dataset_that_changes_its_samples_is_read_through_them():
    class Doubled(TensorDataset):
        def __getitem__(self, key):
            return (2 * self.tensors[0][key],)

    assert [batch.tolist() for [batch] in prepared(Doubled(ROW))] == [[0, 2], [4]]


def test_a_tensor_dataset_is_read_as_it_is_at_each_batch():
    dataset = TensorDataset(ROW)
    batches = iter(Runtime(accelerator="cpu").setup_dataloaders(DataLoader(dataset)))
    assert next(batches)[0].tolist() == [0]
    dataset.tensors = (ROW + 5,)
    assert next(batches)[0].tolist() == [6]
