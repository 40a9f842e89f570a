"""Lightning's modules on two ranks, against Lightning's Trainer on one device with twice the batch size."""

from functools import partial

import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from ..helpers import assert_same_weights, on_ranks, quiet_trainer
from .lightning_models import lightning_trainer, whole_story

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchmetrics")
SETTINGS = {"max_epochs": 4, "gradient_clip_val": 0.5}
ON_TORCH = ["ddp", "ddp_sharded", "fsdp"]


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    model = BoringModel()
    lightning_trainer(max_epochs=2, limit_val_batches=0).fit(model, DataLoader(RandomDataset(32, 64), batch_size=2))
    return model.state_dict(), whole_story(lightning_trainer(**SETTINGS), 8)


def boring(strategy, reference):
    class Once(BoringModel):
        made = None

        def train_dataloader(self):  # BoringModel draws its data anew on each call
            torch.manual_seed(0)
            BoringModel()
            return super().train_dataloader()

        @rank_zero_only
        def on_train_end(self):
            self.made = self.global_rank

    torch.manual_seed(0)
    model = Once()
    trainer = quiet_trainer(strategy=strategy, max_epochs=2, limit_val_batches=3)
    trainer.fit(model)
    assert (trainer.world_size, model.global_step) == (2, 64)
    assert model.made == (0 if trainer.is_global_zero else None)
    assert_same_weights(model, reference[0])


def untouched(strategy, reference):
    torch.manual_seed(0)
    model = BoringModel()
    before = model.layer.weight.clone()
    trainer = quiet_trainer(strategy=strategy, limit_train_batches=4, limit_val_batches=2, limit_test_batches=2)
    trainer.fit(model)
    assert not torch.equal(model.layer.weight, before)
    assert trainer.test(model) == [{}]
    assert len(trainer.predict(model)) == 64


def realistic(strategy, reference):
    story = whole_story(quiet_trainer(strategy=strategy, **SETTINGS), 4)
    torch.testing.assert_close(story, reference[1], atol=1e-5, rtol=0)


CASES = {case.__name__: case for case in (boring, untouched, realistic)}


def failures_under(strategies, reference):
    return on_ranks({(one, name): partial(CASES[name], one, reference) for one in strategies for name in CASES})


@pytest.fixture(scope="module")
def failures(reference):
    return failures_under(ON_TORCH, reference)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("strategy", ON_TORCH)
def test_a_module_trains_unchanged(strategy, case, failures):
    assert not failures[strategy, case], failures[strategy, case]


@pytest.mark.backend("deepspeed")
def test_modules_train_unchanged_under_deepspeed(reference):
    failures = "\n".join(filter(None, failures_under(["deepspeed_stage_2"], reference).values()))
    assert not failures, failures


@pytest.mark.slow
def test_forked_ranks_hand_back_the_weights_the_metrics_and_the_predictions(reference):
    story = whole_story(quiet_trainer(strategy="ddp_fork", devices=2, **SETTINGS), 4)
    torch.testing.assert_close(story, reference[1], atol=1e-5, rtol=0)


@pytest.mark.cuda
def test_a_module_on_a_gpu_gives_what_lightning_gives_on_the_cpu(reference):
    story = whole_story(quiet_trainer(accelerator="cuda", devices=1, **SETTINGS), 8)
    torch.testing.assert_close(story, reference[1], atol=1e-3, rtol=0)
