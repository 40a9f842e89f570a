"""Lightning's modules on two ranks, against Lightning's Trainer on one device with twice the batch size."""

import os
import time
from functools import partial

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, Timer
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader

from accelerator_connector.errors import RankError
from tests.helpers import assert_same_weights, quiet_trainer
from tests.ranks import on_ranks, rank_tests
from tests.training.trainer.lightning_models import lightning_trainer, run_all_stages

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchmetrics"),
    pytest.mark.preload("transformers"),
]
SETTINGS = {"max_epochs": 4, "gradient_clip_val": 0.5}
#: Filled by the fixture `reference`, before the cases that hold it are sent to the ranks.
REFERENCE = []


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    model = BoringModel()
    lightning_trainer(max_epochs=2, limit_val_batches=0).fit(model, DataLoader(RandomDataset(32, 64), batch_size=2))
    REFERENCE[:] = model.state_dict(), run_all_stages(lightning_trainer(**SETTINGS), 8)
    return REFERENCE


def boring(strategy, reference):
    ended = []

    class Once(Callback):
        @rank_zero_only
        def on_train_end(self, trainer, model):
            ended.append(model.global_rank)

    trainer = quiet_trainer(
        strategy=strategy, max_epochs=2, limit_val_batches=3, limit_test_batches=3, callbacks=Once()
    )
    torch.manual_seed(0)  # for the model's weights, and then its data
    trainer.fit(model := BoringModel())
    assert (trainer.world_size, model.global_step) == (2, 64)
    assert ended == ([0] if trainer.is_global_zero else [])
    assert_same_weights(model, reference[0])
    assert trainer.test(model) == [{}]
    assert len(trainer.predict(model)) == 64


def realistic(strategy, reference):
    results = run_all_stages(quiet_trainer(strategy=strategy, **SETTINGS), 4)
    torch.testing.assert_close(results, reference[1], atol=1e-5, rtol=0)


class Drawn(BoringModel):
    """Its data is drawn in the loader hooks, and its training step draws noise."""

    strict_loading = False

    def on_fit_start(self):
        if self.trainer.is_global_zero:
            self.steps = self.trainer.estimated_stepping_batches

    def training_step(self, batch, batch_idx):
        self.log("rank", float(self.global_rank))
        return self.step(batch + torch.randn_like(batch))

    def validation_step(self, batch, batch_idx):
        self.log("score", [3.0, 1.0, 2.0, 2.0, 0.0][self.current_epoch])

    def on_validation_end(self):
        if self.global_rank == 1:
            self.trainer.callback_metrics["written"] = self.trainer.callback_metrics["score"]


def lightnings_callbacks(strategy, reference):
    def fit(folder, ckpt_path=None):
        folder = f"{strategy}/{folder}"
        savers = [
            ModelCheckpoint(f"{folder}/best", "{epoch}", "written"),
            ModelCheckpoint(f"{folder}/steps", "{step}-{rank}", every_n_train_steps=3, save_top_k=-1),
        ]
        callbacks = [*savers, EarlyStopping("score", patience=2), LearningRateMonitor(), Timer("00:01:00:00")]
        limits = {"max_epochs": 5, "limit_train_batches": 2, "limit_val_batches": 1}
        writing = {"logger": True, "enable_checkpointing": True, "default_root_dir": folder}
        trainer = quiet_trainer(strategy=strategy, callbacks=callbacks, **limits, **writing)
        torch.manual_seed(0)
        trainer.fit(model := Drawn(), ckpt_path=ckpt_path)
        assert trainer.current_epoch == 4
        return model, savers

    whole, savers = fit("whole")
    assert (savers[0].best_model_score, os.listdir(savers[0].dirpath)) == (1, ["epoch=1.ckpt"])
    assert savers[1].best_model_path.endswith("step=6-rank=0.5.ckpt")
    assert_same_weights(fit("resumed", savers[1].best_model_path)[0], whole, tolerance=0)


def replaced_and_missing_weights(strategy, reference):
    class Partly(BoringModel):
        strict_loading = False

        def on_save_checkpoint(self, checkpoint):
            if self.trainer.is_global_zero:
                checkpoint["state_dict"] = {"layer.bias": torch.ones(2), "gone": torch.ones(1)}

    trainer = quiet_trainer(strategy=strategy, limit_train_batches=1, limit_val_batches=0, limit_test_batches=1)
    torch.manual_seed(0)
    trainer.fit(model := Partly())
    trainer.save_checkpoint(f"{strategy}.ckpt")
    trained = model.layer.weight.detach().clone()
    trainer.test(model, ckpt_path=f"{strategy}.ckpt")
    assert_same_weights(model, {"layer.weight": trained, "layer.bias": torch.ones(2)}, tolerance=1e-6)


def time_limit(strategy, reference):
    class Slow(BoringModel):
        def training_step(self, batch, batch_idx):
            time.sleep(0.01)
            return self.step(batch)

    trainer = quiet_trainer(strategy=strategy, max_epochs=None, limit_val_batches=0, max_time={"seconds": 0.2})
    torch.manual_seed(0)
    trainer.fit(Slow())
    steps = trainer.strategy.all_gather(torch.tensor(trainer.global_step)).tolist()
    assert steps[0] == steps[1] < 32  # An epoch would take 0.32 s at least.


def cases_under(*strategies):
    cases = (boring, realistic, replaced_and_missing_weights)
    return {(one, case.__name__): partial(case, one, REFERENCE) for one in strategies for case in cases}


CASES = cases_under("ddp", "ddp_sharded", "fsdp")
for _strategy, _case in (("ddp", time_limit), ("fsdp", lightnings_callbacks)):
    CASES[_strategy, _case.__name__] = partial(_case, _strategy, REFERENCE)
test_a_module_trains_unchanged = pytest.mark.slow(pytest.mark.usefixtures("reference")(rank_tests(CASES)))


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param("deepspeed_stage_2", marks=pytest.mark.backend("deepspeed")),
        pytest.param("horovod", marks=pytest.mark.backend("horovod")),
    ],
)
def test_modules_train_unchanged_on_another_back_end(strategy, reference):
    failures = "\n".join(filter(None, on_ranks(cases_under(strategy)).values()))
    assert not failures, failures


@pytest.mark.slow
def test_forked_ranks_hand_back_the_weights_the_metrics_and_the_predictions(reference):
    saver = ModelCheckpoint(monitor="val/loss")
    trainer = quiet_trainer(strategy="ddp_fork", devices=2, callbacks=saver, enable_checkpointing=True, **SETTINGS)
    torch.testing.assert_close(run_all_stages(trainer, 4), reference[1], atol=1e-5, rtol=0)
    assert list(saver.best_k_models) == [saver.best_model_path] and os.path.isdir(saver.best_model_path)


def test_a_module_trains_unchanged_under_dp(reference):
    results = run_all_stages(quiet_trainer(strategy="dp", devices=2, **SETTINGS), 8)
    torch.testing.assert_close(results, reference[1], atol=1e-5, rtol=0)


@pytest.mark.slow
def test_gathering_in_a_step_that_one_rank_does_not_run_fails_with_the_reason():
    class Gathering(BoringModel):
        def test_step(self, batch, batch_idx):
            self.all_gather(batch)

    with pytest.raises(RankError, match="a rank that has no batch runs no step"):
        quiet_trainer(strategy="ddp_fork", devices=2).test(Gathering(), DataLoader(RandomDataset(32, 3)))


@pytest.mark.cuda
def test_a_module_on_a_gpu_gives_what_lightning_gives_on_the_cpu(reference):
    results = run_all_stages(quiet_trainer(accelerator="cuda", devices=1, **SETTINGS), 8)
    torch.testing.assert_close(results, reference[1], atol=1e-3, rtol=0)
