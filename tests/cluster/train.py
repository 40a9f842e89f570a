"""The one script that every launcher runs. It has no layout flags, unless it is given --devices."""

import argparse
import json
import os
import socket
import time
from pathlib import Path

import torch

from tests.helpers import Regression, assert_same_weights, loader, quiet_trainer, train_plainly

TRAIN = "-m tests.cluster.train"
BATCH, SAMPLES = 2, 27


class Recorded(Regression):
    """Notes its steps. A `slow` one leaves time for a signal, and rank `failing` raises in its second step."""

    def __init__(self, slow, failing):
        super().__init__()
        self.slow, self.failing = slow, failing

    def training_step(self, batch, batch_idx):
        trainer = self.trainer
        if (trainer.global_rank, trainer.global_step) == (self.failing, 1):
            Path(trainer.default_root_dir, "failed").touch()
            raise FloatingPointError("the loss is too large")
        if trainer.global_rank == 0:
            with Path(trainer.default_root_dir, "steps").open("a") as steps:
                print(attempt(), trainer.global_step, file=steps)
        time.sleep(0.5 * self.slow)
        return self.loss(batch)

    def configure_optimizers(self):
        return optimizer_for(self)


class Plain(Regression):
    def configure_optimizers(self):
        return optimizer_for(self)


def optimizer_for(model):
    # Slow enough that a lost or repeated step still shows after a hundred.
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)


def attempt():
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def ranks(folder="."):
    """Each rank's plan and host, in rank order."""
    found = [json.loads(path.read_text()) for path in Path(folder).glob("rank-*.json")]
    return sorted(found, key=lambda rank: rank["global_rank"])


def assert_plain_weights(world_size, epochs=2, folder=".", fits=1):
    wanted = Plain()
    for _ in range(fits):
        train_plainly(wanted, loader(BATCH * world_size, SAMPLES), epochs)
    assert_same_weights(torch.load(Path(folder, "weights.pt")), wanted)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--folder", type=Path, default=Path())
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--fits", type=int, default=1)
    parser.add_argument("--slow-at-first", action="store_true")
    parser.add_argument("--failing-rank", type=int)
    given = parser.parse_args()
    given.folder.mkdir(exist_ok=True)

    model = Recorded(given.slow_at_first and attempt() == 0, given.failing_rank)
    trainer = quiet_trainer(
        strategy=given.strategy, devices=given.devices, max_epochs=given.epochs, default_root_dir=given.folder
    )
    for _ in range(given.fits):
        trainer.fit(model, loader(BATCH, SAMPLES), ckpt_path="last")
    weights, seen = trainer.full_state_dict(), {**trainer.plan.to_dict(), "host": socket.gethostname()}
    (given.folder / f"rank-{trainer.global_rank}.json").write_text(json.dumps(seen))
    if trainer.global_rank == 0:
        torch.save(weights, given.folder / "weights.pt")


if __name__ == "__main__":
    main()
