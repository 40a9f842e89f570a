"""Tensor and context parallel on GPUs end with the weights of plain PyTorch on a CPU."""

from functools import partial

import pytest
import torch

from accelerator_connector.strategies import DDPStrategy, FSDPStrategy
from tests.cuda.gpus import IS_SIMULATED
from tests.ranks import rank_tests
from tests.strategies.model_parallel.models import MODELS, PLAIN_PLAN, Task, check

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(600), pytest.mark.preload("transformers")]


def trains(kind, tensor, context, ranks, model, optimizer):
    # The simulator has two GPUs, which four ranks share over gloo.
    shared = {"parallel_devices": ["cuda:0", "cuda:1"] * 2, "process_group_backend": "gloo"}
    strategy = kind(
        tensor_plan=PLAIN_PLAN if model == "plain" else None, **shared if ranks > torch.cuda.device_count() else {}
    )
    degrees = {"tensor_parallel": tensor, "context_parallel": context}
    check(Task(MODELS[model](), optimizer), strategy=strategy, accelerator="cuda", **degrees)


def on_ranks(ranks, layouts, runs):
    cases = {(name, *run): partial(trains, *layout, ranks, *run) for name, layout in layouts.items() for run in runs}
    lacks_gpus = torch.cuda.device_count() < (2 if IS_SIMULATED else ranks)
    return pytest.mark.skipif(lacks_gpus, reason=f"It needs {ranks} GPUs")(rank_tests(cases, ranks))


RUNS = [("llama", "sgd"), ("qwen3", "adamw"), ("mistral", "sgd"), ("plain", "adamw")]
test_on_two_ranks = on_ranks(2, {"tensor": (DDPStrategy, 2, 1), "context": (DDPStrategy, 1, 2)}, RUNS)
test_on_four_ranks = on_ranks(
    4,
    {
        "tensor x fsdp": (FSDPStrategy, 2, 1),
        "context x fsdp": (FSDPStrategy, 1, 2),
        "tensor x context": (FSDPStrategy, 2, 2),
    },
    RUNS,
)
