"""Users' scripts for `tune`, chosen by the first argument. A trial may really write only in `marks`."""

import atexit
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from accelerator_connector import Runtime, Trainer
from accelerator_connector.strategies import FSDPStrategy
from accelerator_connector.training.callbacks import ModelCheckpoint
from accelerator_connector.training.loggers import CSVLogger


def mark(text):
    if os.path.isdir("marks"):
        with open("marks/seen", "a") as file:
            print(text, file=file)


def loader():
    return DataLoader(torch.arange(32.0).repeat(16, 1).T / 32, batch_size=4)


class Uploader:
    def log_metrics(self, metrics, step):
        mark("uploaded")


class Model(nn.Module):
    def __init__(self, faults=None):
        super().__init__()
        self.net, self.faults = nn.Sequential(*(nn.Linear(16, 16) for _ in range(2))), faults or {}

    def forward(self, batch):
        return self.net(batch).square().mean()

    def training_step(self, batch):
        self.log("loss", loss := self(batch))
        return loss

    def validation_step(self, batch, index):
        if index:
            mark("validated more than one batch")

    def on_train_end(self):
        mark("after")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_fit_start(self):
        self.faults.get(f"{self.trainer.plan.strategy} at the start", int)()

    def on_before_optimizer_step(self, optimizer):
        trainer, plan = self.trainer, self.trainer.plan
        if trainer.is_global_zero and trainer.global_step == 1:
            torch.save(torch.ones(1), os.path.abspath("own.pt"))
            options = ",".join(sorted(plan.options))
            mark(f"{plan.strategy} {plan.world_size} {plan.precision} {trainer.accumulate_grad_batches} [{options}]")
        if trainer.global_step == 2 and plan.global_rank == plan.world_size - 1:
            self.faults.get(plan.strategy, int)()


def trainer(faults=None, **flags):
    saver = ModelCheckpoint("checkpoints", every_n_train_steps=1, save_last=True)
    options = {
        "callbacks": saver,
        "logger": [CSVLogger(), Uploader()],
        "log_every_n_steps": 1,
    }
    flags = {
        "max_epochs": 4,
        "accelerator": "cpu",
        "devices": 2,
        "precision": "32-true",
        "global_batch_size": 16,
        **flags,
    }
    atexit.register(mark, "exit handler")
    try:
        model = Model(faults)
        vars(model)["trainer"] = Trainer(**options, **flags)
        model.trainer.fit(model, loader(), loader(), ckpt_path="last")
    finally:
        mark("after")


def named():
    trainer(strategy=FSDPStrategy(auto_wrap_policy={nn.Linear}), val_check_interval=4)


def faulty():
    faults = {
        "ddp at the start": lambda: torch.empty(1 << 60, dtype=torch.uint8),
        "ddp_sharded": lambda: signal.raise_signal(9),
    }
    trainer(faults)


def hanging():
    trainer({"ddp_sharded": lambda: (mark("hanging"), time.sleep(600))})


def broken():
    raise KeyError("no such setting")


def loop():
    runtime, model = Runtime(accelerator="cpu", devices=2, loggers=Uploader()), Model()
    model, optimizer = runtime.setup(model, model.configure_optimizers())
    batches, state = runtime.setup_dataloaders(loader()), {"model": model, "optimizer": optimizer, "step": 0}
    if Path("last").exists():
        runtime.load("last", state)
    while state["step"] < 7:
        for index, batch in enumerate(batches):
            runtime.backward(loss := model(batch))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
                state["step"] += 1
                runtime.log("loss", loss)
                runtime.save("last", state)
            if state["step"] == 7:
                break
    mark("after")


class ShortEpochs(Model):
    """An epoch has a step of four batches and a step of one."""

    def training_step(self, batch):
        time.sleep(0.05)
        return self(batch)

    def validation_step(self, batch):
        time.sleep(0.5)
        self.log("val", 1.0)

    def on_train_epoch_start(self):
        if self.trainer.current_epoch == 1:
            mark(os.path.isdir(self.trainer.checkpoint_callback.best_model_path))

    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def short_epochs():
    batches, saver = DataLoader(torch.ones(20, 16), batch_size=4), ModelCheckpoint("checkpoints", monitor="val")
    model = ShortEpochs()
    vars(model)["trainer"] = Trainer(accelerator="cpu", max_epochs=4, accumulate_grad_batches=4, callbacks=saver)
    model.trainer.fit(model, batches, batches)


def ragged_loop():
    """An epoch has a batch of four samples and a batch of one."""
    runtime, model = Runtime(accelerator="cpu"), Model()
    model, optimizer = runtime.setup(model, model.configure_optimizers())
    batches = runtime.setup_dataloaders(DataLoader(torch.ones(5, 16), batch_size=4))
    first = runtime.load("last", {"model": model, "optimizer": optimizer})["epoch"] + 1 if os.path.isdir("last") else 0
    for epoch in range(first, 4):
        losses = [None] * len(batches)
        for index, batch in enumerate(batches):
            time.sleep(0.05 * len(batch))
            losses[index] = model(batch)
            runtime.backward(losses[index])
            optimizer.step()
        runtime.save("last", {"model": model, "optimizer": optimizer, "epoch": epoch})
        runtime.save("marks/real", {"epoch": epoch})
        shutil.copytree("last", f"epoch {epoch}")
        assert runtime.load("last", {"model": model, "optimizer": optimizer}) == {"epoch": epoch}


def fails_in_its_fourth_run():
    """Its steps take about as long under every layout."""
    runtime, model = Runtime(accelerator="cpu", devices=2, strategy="fsdp"), Model()
    model, optimizer = runtime.setup(model, model.configure_optimizers())
    if runtime.is_global_zero:
        mark(runtime.plan.strategy)
        assert Path("marks/seen").read_text().count("\n") < 4, "the fourth run"
    for batch in runtime.setup_dataloaders(DataLoader(torch.ones(64, 16), batch_size=4)):
        runtime.backward(model(batch))
        time.sleep(1)
        optimizer.step()


def typo():
    trainer({"ddp at the start": lambda: {}["no such setting"]})


def exiting():
    print("lr must be positive")
    sys.exit(1)


def plain():
    model = Model()
    model(torch.ones(1, 16)).backward()
    model.configure_optimizers().step()
    mark("after")


def lightning():
    from accelerator_connector.integrations.lightning import connect

    connect(devices=1)
    mark("after")


def allocated():
    trainer(devices=None)


def endless():
    trainer(devices=None, max_epochs=-1)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
