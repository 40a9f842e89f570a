"""`self.log` on one rank and on three. The samples are the numbers 0 to 6, so that each value is known."""

import csv
import math
import os

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from accelerator_connector import ConfigurationError, TrainModule
from accelerator_connector.training.callbacks import Callback, EarlyStopping, ModelCheckpoint
from tests.helpers import Regression, assert_same_weights, loader, quiet_trainer, train_plainly
from tests.ranks import Cases, on_ranks, rank_tests
from tests.training import metric_cases

pytestmark = pytest.mark.preload("transformers")
CASES = Cases(metric_cases.CASES)


def numbers(batch_size=2, count=7):
    return DataLoader(torch.arange(float(count)), batch_size=batch_size)


class Logging(TrainModule):
    def __init__(self, record):
        super().__init__()
        self.weight, self.record = nn.Parameter(torch.ones(())), record

    def training_step(self, batch, batch_idx):
        self.record(self, batch)
        return self.weight * batch.mean()

    def test_step(self, batch, batch_idx):
        self.record(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def logged_in_fit(record, batches=None, **arguments):
    trainer = quiet_trainer(**arguments)
    trainer.fit(Logging(record), batches or numbers())
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def every_kind(model, batch):
    model.log("mean", batch.mean(), on_step=False, on_epoch=True)
    model.log_dict({"sum": batch.sum(), "count": len(batch)}, on_step=False, on_epoch=True, reduce_fx=torch.sum)
    model.log("min", batch.min(), on_step=False, on_epoch=True, reduce_fx="min")
    model.log("max", batch.max(), on_step=False, on_epoch=True, reduce_fx=max)
    odd = batch[batch % 2 == 1]  # none in the last batch, whose mean is NaN
    model.log("odd", odd.square().mean(), on_step=False, on_epoch=True, batch_size=len(odd))
    if 2 in batch:
        model.log("rare", 9, on_step=False, on_epoch=True)


EVERY_KIND = {"mean": 3, "sum": 21, "count": 7, "min": 0, "max": 6, "odd": pytest.approx(35 / 3), "rare": 9}


@CASES.add
def epoch_values_are_exact():
    assert logged_in_fit(every_kind) == EVERY_KIND
    assert quiet_trainer().test(Logging(every_kind), numbers()) == [EVERY_KIND]


@CASES.add
def a_step_value_is_the_mean_over_the_steps_samples():
    trainer = quiet_trainer(logger=True, log_every_n_steps=1, global_batch_size=6, default_root_dir="steps")
    if trainer.is_global_zero:
        trainer.logger.log_hyperparams({"by": "rank 0 alone"})
    trainer.fit(Logging(lambda model, batch: model.log("x", batch.mean(), on_epoch=True)), numbers())
    assert trainer.callback_metrics == {"x_step": 6, "x_epoch": 3, "x": 3}
    assert os.listdir("steps/runs") == ["version_0"]
    with open(f"{trainer.log_dir}/metrics.csv") as file:
        assert [(row["x_step"], row["x_epoch"]) for row in csv.DictReader(file)] == [
            ("2.5", ""),
            ("6.0", ""),
            ("", "3.0"),
        ]


@CASES.add
def all_ranks_follow_what_only_rank_0_logs():
    class Alone(Regression):
        def on_validation_epoch_end(self):
            if self.global_rank == 0:
                self.log("score", [2, 1, 3, 0][self.current_epoch], rank_zero_only=True)

    saver = ModelCheckpoint("alone", "{epoch}", "score")
    callbacks = [saver, EarlyStopping("score", patience=1)]
    trainer = quiet_trainer(enable_checkpointing=True, callbacks=callbacks, max_epochs=4)
    trainer.fit(Alone(), loader(), loader())
    assert (trainer.current_epoch, saver.best_model_path) == (3, os.path.abspath("alone/epoch=1.ckpt"))


@CASES.add
def one_rank_can_stop_all_from_a_validation():
    class Stop(Callback):
        def on_validation_end(self, trainer, model):
            trainer.should_stop = trainer.is_global_zero

    trainer = quiet_trainer(callbacks=Stop(), val_check_interval=1)
    trainer.fit(Regression(), loader(), loader())
    assert trainer.global_step == 1


@CASES.add
def a_hook_that_changes_gradients_runs_on_a_rank_with_no_batch():
    def mask(model):
        model.layers[0].weight.grad.zero_()

    trainer = quiet_trainer()
    trainer.fit(model := type("Masked", (Regression,), {"on_after_backward": mask})(), loader(4, samples=14))
    wanted = train_plainly(Regression(), loader(4 * trainer.world_size, samples=14), before_step=mask)
    assert_same_weights(model, wanted)


@CASES.add
def an_epochs_value_outlives_a_restart_within_it():
    saver = ModelCheckpoint("restart", "{step}", every_n_train_steps=1, save_top_k=-1)
    logged_in_fit(every_kind, enable_checkpointing=True, callbacks=saver)
    trainer = quiet_trainer()
    trainer.fit(Logging(every_kind), numbers(), ckpt_path="restart/step=1.ckpt")
    assert {name: value.item() for name, value in trainer.callback_metrics.items()} == EVERY_KIND


class Counting(Logging):
    def __init__(self):
        super().__init__(Counting.count)
        self.mean, self.seen = torchmetrics.MeanMetric(), torchmetrics.CatMetric()

    def on_train_epoch_start(self):
        self.seen.reset()

    def count(self, batch):
        self.mean.update(batch)
        self.seen.update(batch)
        self.log("mean", self.mean, on_step=False, on_epoch=True)


def assert_counts_all_after_resuming(path):
    trainer = quiet_trainer()
    trainer.fit(model := Counting(), numbers(1), ckpt_path=path)
    assert trainer.callback_metrics == {"mean": 3}
    assert sorted(model.seen.compute().tolist()) == list(range(7))


def save_metric_objects_at_every_step():
    saver = ModelCheckpoint("objects", "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet_trainer(enable_checkpointing=True, callbacks=saver).fit(Counting(), numbers(1))


@CASES.add
def metric_objects_outlive_a_restart_within_an_epoch():
    save_metric_objects_at_every_step()
    for step in (1, 3):  # no batch follows the third
        assert_counts_all_after_resuming(f"objects/step={step}.ckpt")


@pytest.mark.parametrize("case", CASES)
def test_on_one_rank(case):
    CASES[case]()


test_on_three_ranks = pytest.mark.slow(rank_tests(CASES, devices=3))


@pytest.mark.slow
def test_one_rank_takes_over_the_metric_objects_of_three():
    assert on_ranks({"save": save_metric_objects_at_every_step}, devices=3) == {"save": ""}
    assert_counts_all_after_resuming("objects/step=2.ckpt")


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.array(2), torch.tensor([[2]]), torch.tensor(2).bfloat16()])
def test_any_kind_of_number(value):
    assert logged_in_fit(lambda model, batch: model.log("x", value)) == {"x": 2}


def test_a_tensor_that_changes_later_counts_as_it_was():
    total = torch.zeros(())
    assert quiet_trainer().test(Logging(lambda model, _: model.log("x", total.add_(1))), numbers(1, 3)) == [{"x": 2}]


def test_a_long_epoch_loses_no_digit():
    (result,) = quiet_trainer().test(Logging(lambda model, batch: model.log("x", batch[0] + 2**23)), numbers(1, 601))
    assert result == {"x": 2**23 + 300}


@pytest.mark.parametrize("reduction", ["mean", "min", "max"])
def test_a_nan_shows(reduction):
    model = Logging(lambda model, batch: model.log("x", math.nan if 3 in batch else 1, reduce_fx=reduction))
    assert math.isnan(quiet_trainer().test(model, numbers())[0]["x"])


@pytest.mark.parametrize(
    ("arguments", "options", "named"),
    [
        (("x", torch.ones(2)), {}, r"shape \(2,\)"),
        (("x", {"a": 1}), {}, "a dict"),
        (("x", "1"), {}, "a str"),
        ((1, 1), {}, "not text"),
        (("x", 1), {"reduce_fx": torch.median}, "reduce_fx"),
        (("x", 1), {"batch_size": -1}, "batch_size=-1"),
        (("x", 1), {"enable_graph": True}, "enable_graph"),
    ],
)
def test_a_bad_value_is_refused(arguments, options, named):
    with pytest.raises(ConfigurationError, match=named):
        logged_in_fit(lambda model, batch: model.log(*arguments, **options))


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_validation_end", "on_train_end", "teardown"])
def test_a_value_that_would_be_lost_is_refused(hook):
    model = type("Late", (Regression,), {hook: lambda self, *_: self.log("x", 1)})()
    with pytest.raises(ConfigurationError, match="before or after the epochs"):
        quiet_trainer().fit(model, loader(), loader())
