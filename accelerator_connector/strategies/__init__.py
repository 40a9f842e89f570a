"""One class for each way of training. Pass an object as `strategy=` where a name does not say enough."""

from .base import ParallelStrategy, Strategy
from .ddp import DDPSpawnStrategy, DDPStrategy
from .sharded import DDPShardedStrategy, DDPSpawnShardedStrategy
from .single_device import SingleDeviceStrategy

DDPPlugin = DDPStrategy
DDPShardedPlugin = DDPShardedStrategy
DDPSpawnPlugin = DDPSpawnStrategy
DDPSpawnShardedPlugin = DDPSpawnShardedStrategy
SingleDevicePlugin = SingleDeviceStrategy

__all__ = [
    "DDPPlugin",
    "DDPShardedPlugin",
    "DDPShardedStrategy",
    "DDPSpawnPlugin",
    "DDPSpawnShardedPlugin",
    "DDPSpawnShardedStrategy",
    "DDPSpawnStrategy",
    "DDPStrategy",
    "ParallelStrategy",
    "SingleDevicePlugin",
    "SingleDeviceStrategy",
    "Strategy",
]
