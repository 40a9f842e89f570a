"""Our Trainer resumes from Lightning's files, and Lightning from our exports, to the weights of a plain loop."""

import argparse
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as theirs

from accelerator_connector.cli.main import main
from accelerator_connector.errors import CheckpointError
from accelerator_connector.training import callbacks as ours
from tests.helpers import assert_same_weights, loader, quiet_trainer
from tests.integrations.models import QUIET, Model
from tests.ranks import rank_tests

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.preload("transformers"),
]


class Tied(Model):
    def __init__(self, width=8):
        super().__init__(width)
        self.again = self.layers[0]


def plainly(epochs=3, batch_size=4, batches=6):
    model = Tied()
    [optimizer], [scheduler] = model.configure_optimizers()
    for _ in range(epochs):
        for batch in [*loader(batch_size)][:batches]:
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
        scheduler.step()
    return model


def lightning_trainer(*callbacks, **arguments):
    saves = any(isinstance(callback, theirs.ModelCheckpoint) for callback in callbacks)
    settings = {**QUIET, "enable_checkpointing": saves, "accelerator": "cpu", **arguments}
    return lightning.Trainer(**settings, callbacks=list(callbacks))


@pytest.mark.parametrize("limit", [6, 4])
@pytest.mark.parametrize(
    "when",
    [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}],
    ids=["steps", "epochs", "validations"],
)
def test_every_checkpoint_of_lightnings_resumes(when, limit):
    saver = theirs.ModelCheckpoint("saved", save_top_k=-1, **when)
    lightning_trainer(saver, max_epochs=2, limit_train_batches=limit).fit(Tied(), loader(), loader())
    paths = sorted(Path("saved").iterdir())
    assert len(paths) >= 2
    for path in paths:
        trainer = quiet_trainer(max_epochs=3, limit_train_batches=limit)
        trainer.fit(model := Tied(), loader(), ckpt_path=path)
        assert trainer.global_step == 3 * limit, path
        assert_same_weights(model, plainly(batches=limit))


def test_a_fit_that_ended_within_an_epoch_goes_on_there_with_its_windows():
    (old := lightning_trainer(max_steps=4, accumulate_grad_batches=2)).fit(Tied(), loader())
    old.save_checkpoint("old.ckpt")
    quiet_trainer(max_epochs=3, accumulate_grad_batches=2).fit(model := Tied(), loader(), ckpt_path="old.ckpt")
    assert_same_weights(model, plainly(batch_size=8))


def test_callbacks_and_hooks_get_their_state():
    class Noting(Tied):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = "mine"

        def on_load_checkpoint(self, checkpoint):
            self.note = checkpoint["note"]

    stopping, saver = theirs.EarlyStopping("val_loss", mode="max"), theirs.ModelCheckpoint("saved", monitor="val_loss")
    (old := lightning_trainer(stopping, saver, max_epochs=2)).fit(Noting(), loader(), loader())
    old.save_checkpoint("old.ckpt")
    for library in (ours, theirs):
        again = [library.EarlyStopping("val_loss", mode="max"), library.ModelCheckpoint("saved", monitor="val_loss")]
        trainer = quiet_trainer(max_epochs=2, callbacks=again, enable_checkpointing=True)
        trainer.fit(model := Noting(), loader(), loader(), ckpt_path="old.ckpt")
        assert (model.note, again[0].wait_count, again[1].best_model_path) == ("mine", 1, saver.best_model_path)
        assert again[0].best_score == pytest.approx(float(stopping.best_score))


@pytest.mark.parametrize("library", [ours, theirs])
@pytest.mark.parametrize(("folder", "path"), [("saved", "saved/last.ckpt"), ("saved", "last"), (".", "last")])
def test_a_run_that_saves_last_ckpt_goes_on_and_keeps_lightnings_file(library, folder, path):
    lightning_trainer(theirs.ModelCheckpoint(folder, save_last=True), max_epochs=1).fit(Tied(), loader())
    written = Path(folder, "last.ckpt").read_bytes()
    starts = []
    for epochs in (2, 3):
        saver = library.ModelCheckpoint(folder, save_last=True)
        model = Tied()
        model.on_train_start = lambda model=model: starts.append(model.global_step)
        trainer = quiet_trainer(max_epochs=epochs, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(model, loader(), ckpt_path=path)
    assert starts == [6, 12]
    assert_same_weights(model, plainly())
    assert Path(folder, "last.ckpt.lightning").read_bytes() == written


class _Runs:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.update(hyper_parameters=_Runs()), "pickled objects"),
        (lambda saved: saved.update(hyper_parameters=argparse.Namespace()), "argparse.Namespace"),
        (lambda saved: saved.pop("pytorch-lightning_version"), "no checkpoint of Lightning's"),
        (lambda saved: saved.pop("optimizer_states"), "no optimizer state"),
        (lambda saved: saved["optimizer_states"][0]["param_groups"].pop(), r"groups of \[2\] parameters"),
        (lambda saved: saved["optimizer_states"][0]["param_groups"][0].pop("betas"), "is no Adam: it has no betas"),
    ],
)
def test_a_file_that_cannot_be_resumed_is_refused(change, message):
    (old := lightning_trainer(max_steps=1)).fit(Tied(), loader())
    old.save_checkpoint("old.ckpt")
    change(saved := torch.load("old.ckpt"))
    torch.save(saved, "old.ckpt")
    with pytest.raises(CheckpointError, match=message):
        quiet_trainer().fit(Tied(), loader(), ckpt_path="old.ckpt")
    assert not Path("ran").exists()


def test_an_export_loads_and_resumes_under_both_trainers():
    (trainer := quiet_trainer(max_epochs=2)).fit(Tied(), loader())
    trainer.save_checkpoint("ours")
    assert main(["checkpoint", "export", "ours", "theirs.ckpt", "--format", "lightning"]) == 0
    assert_same_weights(Tied.load_from_checkpoint("theirs.ckpt", weights_only=True), plainly(epochs=2))
    for again in (lightning_trainer(max_epochs=3), quiet_trainer(max_epochs=3)):
        again.fit(model := Tied(), loader(), ckpt_path="theirs.ckpt")
        assert again.global_step == 18
        assert_same_weights(model, plainly())


def test_an_export_has_the_hyperparameters_or_names_those_that_it_lacks():
    (model := Tied(width=3)).hparams.activation = torch.tanh
    (trainer := quiet_trainer(max_steps=1)).fit(model, loader())
    trainer.save_checkpoint("ours", weights_only=True)
    with pytest.warns(UserWarning, match="activation"):
        main(["checkpoint", "export", "ours", "theirs.ckpt", "--format", "lightning"])
    assert_same_weights(Tied.load_from_checkpoint("theirs.ckpt"), model)


def sharded_ranks_resume(strategy):
    old = lightning_trainer(max_epochs=1, strategy=lightning.pytorch.strategies.SingleDeviceStrategy())
    old.fit(Tied(), loader(8))
    old.save_checkpoint(path := f"{strategy}{quiet_trainer().global_rank}.ckpt")
    quiet_trainer(max_epochs=3, strategy=strategy).fit(model := Tied(), loader(4), ckpt_path=path)
    assert_same_weights(model, plainly(batch_size=8))


test_on_two_ranks = pytest.mark.slow(
    rank_tests({name: lambda name=name: sharded_ranks_resume(name) for name in ("ddp_sharded", "fsdp")})
)
