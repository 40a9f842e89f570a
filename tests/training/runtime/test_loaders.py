"""A prepared loader's length, batches that are fetched ahead, and metrics on uneven numbers of batches."""

from functools import partial

import pytest
import torch
from torch.nn.functional import mse_loss
from torchmetrics import CatMetric

from accelerator_connector import Runtime
from tests.helpers import Regression, assert_same_weights, dataset, loader, train_plainly
from tests.ranks import Cases, rank_tests

pytestmark = pytest.mark.preload("transformers")


def prepared(strategy, samples):
    runtime, model = Runtime(strategy=strategy, accelerator="cpu"), Regression()
    model, optimizer = runtime.setup(model, model.configure_optimizers())
    return runtime, model, optimizer, runtime.setup_dataloaders(loader(samples=samples))


def a_loader_gives_as_many_batches_as_its_length(strategy):
    _, model, _, batches = prepared(strategy, samples=19)
    assert len(batches) == sum(1 for _ in batches) == 3
    model.eval()
    with torch.no_grad():
        assert len(batches) == sum(1 for _ in batches)


def a_whole_epoch_is_fetched_before_its_forward_calls(strategy, change):
    runtime, model, optimizer, batches = prepared(strategy, samples=19)
    for inputs, targets in list(batches):
        runtime.backward(mse_loss(model(change(inputs)), targets))
        optimizer.step()
        optimizer.zero_grad()
    weights = runtime.full_state_dict(model)
    if runtime.is_global_zero:
        assert_same_weights(weights, train_plainly(Regression(), loader(8, 19)))


def a_metric_with_list_states_sees_each_sample_once(strategy):
    _, model, _, batches = prepared(strategy, samples=19)
    metric = CatMetric()
    with torch.no_grad():
        for inputs, targets in batches:
            model(inputs)
            if not batches.is_filler:
                metric.update(targets[:, 0])
    assert sorted(metric.compute().tolist()) == pytest.approx(sorted(dataset(19).tensors[1][:, 0].tolist()))


KINDS = {
    "length": a_loader_gives_as_many_batches_as_its_length,
    "fetched ahead": partial(a_whole_epoch_is_fetched_before_its_forward_calls, change=lambda inputs: inputs),
    "fetched ahead and copied": partial(a_whole_epoch_is_fetched_before_its_forward_calls, change=torch.clone),
    "list states": a_metric_with_list_states_sees_each_sample_once,
}
test_on_two_ranks = rank_tests(
    Cases(((name, strategy), partial(KINDS[name], strategy)) for name in KINDS for strategy in ("ddp", "fsdp"))
)
