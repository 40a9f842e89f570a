"""The memory of a step that optimizes by hand."""

import torch
from torch import nn

from accelerator_connector import TrainModule, estimate_memory


class Automatic(TrainModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch):
        return self.layers(batch).mean()


class ByHand(Automatic):
    automatic_optimization = False

    def training_step(self, batch):
        first, second = self.optimizers()
        with self.toggled_optimizer(first):
            first.zero_grad()
            self.manual_backward(loss := super().training_step(batch))
            self.clip_gradients(first, gradient_clip_val=1.0)
            first.step()
        second.step()
        self.lr_schedulers().step()
        return loss

    def configure_optimizers(self):
        optimizers = [torch.optim.SGD(self.layers[at].parameters(), 0.1) for at in (0, 2)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 1)]


def test_it_needs_what_the_same_automatic_step_does():
    batch = torch.ones(512, 8)
    by_hand, automatic = (
        estimate_memory(kind(), strategy="ddp", world_size=2, batch=batch) for kind in (ByHand, Automatic)
    )
    assert abs(by_hand.activations - automatic.activations) < 64 < automatic.activations
