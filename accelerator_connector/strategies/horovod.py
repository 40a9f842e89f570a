from .base import ParallelStrategy


class HorovodStrategy(ParallelStrategy):
    family = name = "horovod"
