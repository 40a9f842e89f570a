"""A fit's batches are those that the user's own DataLoader gives."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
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
