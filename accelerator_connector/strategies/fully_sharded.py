from .base import ParallelStrategy


class DDPFullyShardedStrategy(ParallelStrategy):
    family = name = "ddp_fully_sharded"
