from .base import ParallelStrategy


class SingleTPUStrategy(ParallelStrategy):
    family = name = "single_tpu"


class TPUSpawnStrategy(ParallelStrategy):
    family = name = "tpu_spawn"
