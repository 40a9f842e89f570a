from .base import ParallelStrategy


class PipelineStrategy(ParallelStrategy):
    family = name = "pipeline"
