"""Lightning's Trainer under `connect`, beside Lightning's own DDP and plain PyTorch, on real ranks."""

import copy
import os
import pickle
import signal
import warnings
from functools import cache, partial
from pathlib import Path
from unittest.mock import Mock

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.tuner import Tuner

from accelerator_connector import ConfigurationError, Runtime, rank_zero_only
from accelerator_connector.integrations.lightning import connect, register
from accelerator_connector.launchers.process.state import this_process
from accelerator_connector.strategies import DDPShardedStrategy
from accelerator_connector.testing import fake_cluster
from tests.helpers import assert_same_weights, dataset, loader
from tests.integrations.models import QUIET, Manual, Model, data, fit, global_batches, plainly_trained
from tests.launchers.support import forks
from tests.ranks import rank_tests

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.preload("transformers"),
]
SETTINGS = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}


def ours(strategy, **flags):
    return connect(strategy=strategy, accelerator="cpu", **flags)


def lightnings_ddp():
    Runtime(strategy="ddp", accelerator="cpu").barrier()  # Lightning then finds the process group.
    return {"strategy": "ddp", "accelerator": "cpu", "devices": 2, "plugins": TorchElasticEnvironment()}


def built_in_callbacks(folder):
    saver = callbacks.ModelCheckpoint(folder, filename="{epoch}", monitor="val_loss", save_top_k=-1)
    others = [callbacks.EarlyStopping("val_loss"), callbacks.LearningRateMonitor(), callbacks.Timer("01:00:00:00")]
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    return {"callbacks": [saver, *others], "enable_checkpointing": True, "logger": logger, "log_every_n_steps": 1}


@cache
def reference():
    return fit(lightnings_ddp(), **built_in_callbacks("reference"), **SETTINGS)


def ends_as_lightnings_ddp_and_resumes_both_ways(strategy):
    wanted = reference()
    found = fit(ours(strategy), **built_in_callbacks(strategy), **SETTINGS)
    assert found.world_size == 2
    assert_same_weights(found.lightning_module, wanted.lightning_module)
    torch.testing.assert_close(found.callback_metrics, wanted.callback_metrics)
    assert_same_weights(Model.load_from_checkpoint(f"{strategy}/epoch=1.ckpt"), wanted.lightning_module)
    for arguments, path in ((ours(strategy), "reference"), (lightnings_ddp(), strategy)):
        resumed = fit(arguments, ckpt_path=f"{path}/epoch=0.ckpt", **SETTINGS)
        assert_same_weights(resumed.lightning_module, wanted.lightning_module)
    found.validate(dataloaders=data()[1], ckpt_path="best", verbose=False)
    found.save_checkpoint(f"{strategy}/after.ckpt")
    saved, expected = (torch.load(path) for path in (f"{strategy}/after.ckpt", "reference/epoch=1.ckpt"))
    torch.testing.assert_close(saved["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])


def evaluates_and_predicts(strategy):
    trainer, model = lightning.Trainer(**QUIET, **ours(strategy)), Model()
    inputs, targets = dataset(12).tensors
    [values] = trainer.test(model, data()[1], verbose=False)
    assert values["val_error"] == pytest.approx(torch.nn.functional.mse_loss(Model()(inputs), targets).item())
    for samples in (16, 9):  # 9 leave rank 1 with one batch less.
        outputs = torch.cat(trainer.predict(model, loader(4, samples)))
        torch.testing.assert_close(outputs, Model()(dataset(samples).tensors[0][trainer.global_rank :: 2]))


def optimizes_by_hand(strategy):
    plain = Manual()
    [optimizer], _ = plain.configure_optimizers()
    for batch in [*global_batches(0), *global_batches(1)]:
        optimizer.zero_grad()
        plain.loss(batch).backward()
        torch.nn.utils.clip_grad_value_(plain.parameters(), 0.05)
        optimizer.step()
    assert_same_weights(fit(ours(strategy), Manual()).lightning_module, plain)


def takes_the_trainers_own_precision(strategy):
    class Noting(Model):
        def loss(self, batch):
            self.computes_in = self(batch[0]).dtype
            return super().loss(batch)

        def validation_step(self, batch, batch_idx):
            pass

    trainer = fit(ours(strategy), Noting(), precision="bf16-mixed", **SETTINGS)
    assert (trainer.precision, trainer.lightning_module.computes_in) == ("bf16-mixed", torch.bfloat16)
    assert_same_weights(trainer.lightning_module, reference().lightning_module, tolerance=0.03)


def shows_hooks_the_true_gradient(strategy):
    class Looking(Model):
        def backward(self, loss):
            (loss * 0.5).backward(retain_graph=True)

        def on_before_optimizer_step(self, optimizer):
            self.norm = float(self.layers[0].weight.grad.norm())

    plain = Model()
    plain.loss(global_batches(0)[0]).backward()
    found = fit(ours(strategy), Looking(), max_steps=1).lightning_module.norm
    assert found == pytest.approx(0.5 * float(plain.layers[0].weight.grad.norm()))


def averages_weights_and_then_updates_batch_norm(strategy):
    def averaged(arguments):
        (model := Model()).layers[1] = torch.nn.BatchNorm1d(8, affine=False)
        averaging = callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)
        return dict(fit(arguments, model, callbacks=[averaging]).lightning_module.named_parameters())

    assert_same_weights(averaged(ours(strategy)), averaged(lightnings_ddp()), tolerance=1e-4)


def the_tuner_leaves_the_weights(strategy):
    model = Model()
    model.lr, model.configure_optimizers = 0.1, lambda: torch.optim.SGD(model.parameters(), model.lr)
    trainer = lightning.Trainer(**QUIET, **ours(strategy), max_epochs=4)
    finder = Tuner(trainer).lr_find(model, data()[0], num_training=16, early_stop_threshold=None)
    assert model.lr == finder.suggestion() != 0.1
    assert_same_weights(model, Model(), tolerance=0)
    trainer.fit(model, data()[0])
    assert trainer.global_step == 16


def cases_for(strategies, *functions):
    def quietly(function, strategy):
        with warnings.catch_warnings(action="ignore"):
            function(strategy)

    return {(one.__name__, name): partial(quietly, one, name) for one in functions for name in strategies}


EVERYWHERE = (ends_as_lightnings_ddp_and_resumes_both_ways, evaluates_and_predicts, optimizes_by_hand)
EVERYWHERE += (takes_the_trainers_own_precision,)
BUILT_IN = cases_for(
    ("ddp", "ddp_sharded", "fsdp"), *EVERYWHERE, shows_hooks_the_true_gradient, the_tuner_leaves_the_weights
)
BUILT_IN |= cases_for(("ddp", "ddp_sharded"), averages_weights_and_then_updates_batch_norm)
test_on_two_ranks = pytest.mark.slow(rank_tests(BUILT_IN))
test_horovod = pytest.mark.backend("horovod")(rank_tests(cases_for(("horovod",), *EVERYWHERE)))
test_deepspeed = pytest.mark.backend("deepspeed")(
    rank_tests(cases_for(("deepspeed", "deepspeed_stage_3"), *EVERYWHERE))
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy", ["ddp_sharded_spawn", pytest.param("horovod", marks=pytest.mark.backend("horovod"))]
)
def test_a_registered_name_trains_on_spawned_ranks_and_returns_the_state(strategy):
    register()
    trainer = fit({"strategy": strategy, "accelerator": "cpu", "devices": 2}, **built_in_callbacks("logs"))
    assert_same_weights(trainer.lightning_module, plain := plainly_trained())
    assert_same_weights(Model.load_from_checkpoint("logs/epoch=1.ckpt"), plain)
    assert Path(trainer.checkpoint_callback.best_model_path).is_file()
    error = torch.nn.functional.mse_loss(plain(dataset(12).tensors[0]), dataset(12).tensors[1])
    assert trainer.global_step == 8 and trainer.callback_metrics["val_error"] == pytest.approx(error.item())


@pytest.mark.slow
def test_a_stop_signal_on_one_rank_saves_and_the_job_resumes():
    class Signalled(Model):
        def on_train_epoch_end(self):
            if self.global_rank == 1 and not Path("hpc_ckpt_1.ckpt").exists():
                os.kill(os.getpid(), signal.SIGTERM)

    def train():
        fit(ours(DDPShardedStrategy(start_method="fork"), devices=2), Signalled(), max_epochs=-1)

    [(status, output)] = forks(train, [{}], timeout=150)
    assert status == 128 + signal.SIGTERM and 'ckpt_path="hpc"' in output, output
    steps = torch.load("hpc_ckpt_1.ckpt")["global_step"]
    resumed = fit({"accelerator": "cpu"}, ckpt_path="hpc", max_steps=steps + 1, max_epochs=-1)
    assert steps >= 4 and resumed.current_epoch >= 1 and resumed.global_step == steps + 1


@pytest.mark.slow
def test_a_rank_that_fails_is_named():
    class Failing(Model):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1 and batch_idx:
                raise ValueError("the loss is on fire")
            return self.loss(batch)

    with pytest.raises(Exception, match="the loss is on fire") as caught:
        fit(ours("ddp_fork", devices=2), Failing())
    assert "rank 1" in "".join(
        [str(caught.value), str(caught.value.__cause__), *getattr(caught.value, "__notes__", [])]
    )


@pytest.mark.parametrize("launcher", ["slurm", "torchelastic", "mpi"])
def test_the_layout_comes_from_the_launcher(launcher, monkeypatch):
    for name, value in {**fake_cluster(launcher, num_nodes=2, devices=2)[3], "MASTER_ADDR": "node1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(lightning.pytorch.utilities.rank_zero_only, "rank", 0)
    trainer = lightning.Trainer(**QUIET, **ours("ddp_sharded"))
    assert (trainer.global_rank, trainer.local_rank, trainer.world_size, trainer.num_devices) == (3, 1, 4, 2)
    assert lightning.pytorch.utilities.rank_zero_only.rank == 3 and not dist.is_initialized()


def test_the_other_package_trains_and_the_arguments_serve_again():
    import pytorch_lightning
    from pytorch_lightning.demos.boring_classes import BoringModel

    arguments = connect(package="pytorch_lightning", accelerator="cpu")
    for each in (arguments, arguments, copy.deepcopy(arguments), pickle.loads(pickle.dumps(arguments))):
        trainer = pytorch_lightning.Trainer(**QUIET, **each, max_steps=2)
        trainer.fit(BoringModel())
        assert trainer.global_step == 2 and trainer.strategy.plan.strategy == "single_device"


def test_a_compiled_model_trains():
    trainer = fit(ours("ddp"), torch.compile(Model(), backend="eager"), max_steps=1, limit_val_batches=0)
    assert not torch.equal(trainer.lightning_module.layers[0].weight, Model().layers[0].weight)


def test_a_save_after_a_failure_leaves_the_error_as_it_is():
    (model := Model()).on_train_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError), pytest.warns(UserWarning, match="was not saved"):
        fit(ours("fsdp"), model, callbacks=[callbacks.OnExceptionCheckpoint(".")], enable_checkpointing=True)
    assert not Path("on_exception.ckpt").exists()


def test_going_back_from_lightnings_own_launcher_is_refused(monkeypatch):
    trainer = lightning.Trainer(**QUIET, **ours("ddp"))
    monkeypatch.setattr(this_process.script, "children", Mock())
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(ConfigurationError, match="Lightning's own launcher has started ranks"):
        trainer.fit(Model(), *data())


def test_the_module_knows_its_type():
    assert fit(ours("single_device"), precision="64-true").lightning_module.dtype == torch.float64


def test_a_model_that_keeps_the_arguments_loads_without_pickled_code():
    arguments = ours("ddp_sharded", devices=1)
    fit(arguments, max_steps=1)
    torch.save(arguments, "arguments.pt")
    assert fit(torch.load("arguments.pt", weights_only=True), max_steps=1).strategy.plan.strategy == "ddp_sharded"


def test_a_registered_name_takes_the_trainers_environment(monkeypatch):
    class Scheduler(LightningEnvironment):
        def world_size(self):
            return 4

        def global_rank(self):
            return 3

    register()
    monkeypatch.setattr(lightning.pytorch.utilities.rank_zero_only, "rank", 0)
    trainer = lightning.Trainer(**QUIET, strategy="ddp_sharded", accelerator="cpu", plugins=Scheduler())
    assert (trainer.global_rank, trainer.world_size, trainer.strategy.plan.launcher) == (3, 4, "external")
    del rank_zero_only.rank


@pytest.mark.parametrize(
    ("flags", "theirs", "message"),
    [
        ({"strategy": "pipeline", "devices": 2}, {}, "pipeline interleaves"),
        ({"strategy": "dp"}, {}, "Use strategy='ddp'"),
        ({"devices": 2}, {"devices": 3}, "devices=3, and connect has devices=2"),
        ({"precision": "64"}, {"precision": "bf16-mixed"}, "precision='bf16-mixed', and connect has precision='64'"),
        ({"package": "keras"}, {}, "package='keras'"),
    ],
)
def test_what_cannot_run_is_refused_with_the_reason(flags, theirs, message):
    with pytest.raises(ConfigurationError, match=message):
        lightning.Trainer(**connect(accelerator="cpu", **flags), **theirs)
