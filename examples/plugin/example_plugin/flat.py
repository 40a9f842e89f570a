"""Data parallelism with one all-reduce a step, over all gradients laid end to end."""

import torch
from torch import nn
from torch.optim import Optimizer

from accelerator_connector.strategies import ParallelStrategy
from accelerator_connector.strategies.engine import Engine, Site


class FlatStrategy(ParallelStrategy):
    """Unlike DDP it does not overlap the all-reduce with backward, and so need not be told of unused parameters."""

    name = "flat"
    family = "ddp"
    option_names = frozenset()

    def setup(self, module: nn.Module, optimizer: Optimizer | None, site: Site) -> Engine:
        engine = FlatEngine(module, optimizer, site)
        engine.place_module()
        return engine


class FlatEngine(Engine):
    def settle_gradients(self, factor: float) -> None:
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in trained]
        # A parameter that no rank used must keep no gradient, or weight decay and momentum would move it.
        used = gradients[0].new_tensor([each.grad is not None for each in trained])
        flat = self.site.collectives.all_reduce(torch.cat([used, *(gradient.flatten() for gradient in gradients)]))
        users, *sums = flat.split([len(trained), *(each.numel() for each in trained)])
        for parameter, count, total in zip(trained, users.tolist(), sums, strict=True):
            parameter.grad = total.view_as(parameter).to(parameter.dtype) if count else None
        super().settle_gradients(factor / self.site.collectives.size)
