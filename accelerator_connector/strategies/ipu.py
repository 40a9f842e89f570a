from .base import ParallelStrategy


class IPUStrategy(ParallelStrategy):
    family = name = "ipu"
