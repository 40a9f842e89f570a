from .base import ParallelStrategy


class DataParallelStrategy(ParallelStrategy):
    family = name = "dp"


class DDP2Strategy(ParallelStrategy):
    family = name = "ddp2"
