"""What tensor and context parallel hold on two real ranks, against one process and against the estimate."""

import gc

import pytest
import torch

from accelerator_connector import ConfigurationError, Runtime, estimate_memory, launch
from tests.helpers import quiet_trainer
from tests.sizing import measuring
from tests.sizing.models import Sized
from tests.sizing.test_advice import tokens

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.preload("transformers")]

SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "vocab_size": 512}
LONG = 512


class Llama(Sized):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**SHAPE, num_attention_heads=4, num_key_value_heads=2)
        self.net = transformers.LlamaForCausalLM(config)

    def training_step(self, batch, batch_idx):
        return self.net(**batch).loss


class Watcher(measuring.PeakWatcher):
    """Measures the second step, by which the optimizer has its state."""

    def held(self, which):
        return self.tracker.get_tracker_snapshot(which)[torch.device("cpu")]["Total"]

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.zero_grad()
        gc.collect()
        self.tracker._peak_mem.clear()
        self.before = self.held("current")

    def on_before_backward(self, trainer, module, loss):
        self.activations = self.held("peak") - self.before


def measure(flags, length):
    """A rank's model state, activations and peak."""
    batches = [tokens(1, length)] * 2
    gc.collect()
    gc.freeze()
    quiet_trainer(callbacks=[states := measuring.AfterBackward()], **flags).fit(Llama(), [tokens(1, 4)] * 2)
    with measuring.Tracker() as tracker:
        quiet_trainer(callbacks=[watcher := Watcher(tracker)], **flags).fit(Llama(), batches)
    return states.most, watcher.activations, watcher.peak


CASES = {
    "tensor": {"strategy": "ddp", "tensor_parallel": 2},
    "context": {"strategy": "ddp", "context_parallel": 2},
}


def measure_all():
    found = {name: measure(flags, LONG) for name, flags in CASES.items()}
    # A model that no Trainer saw before the launch is checked at set-up.
    config = transformers.LlamaConfig(**SHAPE, num_attention_heads=4, num_key_value_heads=1)
    with pytest.raises(ConfigurationError, match="1 key/value heads"):
        Runtime(accelerator="cpu", tensor_parallel=2).setup(transformers.LlamaModel(config))
    return found


@pytest.mark.timeout(300)
def test_two_ranks_hold_what_is_estimated():
    on_ranks = launch(measure_all, devices=2)
    found = {name: tuple(map(max, *(rank[name] for rank in on_ranks))) for name in CASES}
    try:
        alone = measure({"devices": 1}, LONG)
    finally:
        gc.unfreeze()
    assert found["tensor"][0] <= 0.6 * alone[0]
    assert found["context"][1] <= 0.65 * alone[1]
    for name, flags in CASES.items():
        estimate = estimate_memory(Llama(), world_size=2, batch=tokens(1, LONG), accelerator="cpu", **flags)
        predicted = (estimate.model_states, estimate.activations, estimate.peak)
        assert predicted == pytest.approx(found[name], rel=0.15), name
