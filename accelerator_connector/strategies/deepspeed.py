from .base import ParallelStrategy


class DeepSpeedStrategy(ParallelStrategy):
    family = name = "deepspeed"
