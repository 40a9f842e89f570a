"""Every layout ends with the weights of one process."""

from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from accelerator_connector import Runtime
from accelerator_connector.strategies import DDPStrategy, FSDPStrategy
from tests.ranks import rank_tests

from .models import (
    MODELS,
    PLAIN_PLAN,
    Task,
    assert_same,
    check,
    fit,
    in_one_process,
    own_loss,
    pretrained,
    samples,
    users_loss,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.preload("transformers")]

#: Name -> the strategy's class and options, and the degrees of tensor and context parallel.
ON_TWO = {"tensor": (DDPStrategy, {}, 2, 1), "context": (DDPStrategy, {}, 1, 2)}
ON_FOUR = {
    "tensor x fsdp": (FSDPStrategy, {}, 2, 1),
    "context x fsdp": (FSDPStrategy, {}, 1, 2),
    "tensor x context": (FSDPStrategy, {}, 2, 2),
}
MORE_ON_FOUR = {
    "tensor x ddp": (DDPStrategy, {}, 2, 1),
    "context x ddp": (DDPStrategy, {}, 1, 2),
    "tensor x context x ddp": (DDPStrategy, {}, 2, 2),
    "tensor x hybrid": (FSDPStrategy, {"hybrid": 2}, 2, 1),
    "context x hybrid": (FSDPStrategy, {"hybrid": 2}, 1, 2),
    "context of 4": (DDPStrategy, {}, 1, 4),
}


def flags_for(layout, model, **options):
    kind, own, tensor, context = layout
    plan = {"tensor_plan": PLAIN_PLAN} if model == "plain" else {}
    return {"strategy": kind(**own, **plan, **options), "tensor_parallel": tensor, "context_parallel": context}


def trains(layout, model, optimizer, **flags):
    # Between them, the two optimizers' runs have padding, packing, the model's loss and the user's.
    packs, has_users_loss = (optimizer == "adamw" and model == name for name in ("llama", "qwen3"))
    task = Task(MODELS[model](), optimizer, users_loss if has_users_loss else own_loss)
    check(task, samples("packed" if packs else "padded"), **flags_for(layout, model), **flags)


def cases(layouts, models=MODELS, optimizers=("sgd", "adamw"), **flags):
    return {
        (name, model, optimizer): partial(trains, layout, model, optimizer, **flags)
        for name, layout in layouts.items()
        for model in models
        for optimizer in optimizers
    }


def moves_between(layouts):
    """One step under each layout in turn, with plain DDP before, between and after."""
    plain, rows = {"strategy": "ddp"}, samples(count=8 * len(layouts) + 4)
    turns = [plain, *(flags for layout in layouts.values() for flags in (flags_for(layout, "qwen3"), plain))]
    path = None
    for step, flags in enumerate(turns, start=1):
        trainer = fit(Task(MODELS["qwen3"](), "adamw"), rows, path, max_steps=step, **flags)
        trainer.save_checkpoint(path := f"step-{step}.ckpt")
    assert_same(trainer.full_state_dict(), in_one_process(Task(MODELS["qwen3"](), "adamw"), rows)[0], 1e-4)


def saves_without_gathering():
    runtime = Runtime(accelerator="cpu", **flags_for(ON_FOUR["tensor x fsdp"], "llama"))
    net = MODELS["llama"]()
    expected = sum(one.numel() * 4 for one in net.parameters())
    model = runtime.setup(net)
    with mock.patch("accelerator_connector.strategies.fully_sharded.engine.gather_tensor", side_effect=AssertionError):
        runtime.save("boxes.ckpt", {"model": model})
    sizes = [path.stat().st_size for path in Path("boxes.ckpt").glob("*.safetensors")]
    assert len(sizes) == 4 and max(sizes) < 0.45 * expected


def experts_shard_beyond_their_number():
    def mixtral():
        return Task(pretrained("mixtral", num_local_experts=2, intermediate_size=96, router_jitter_noise=0.0), "adamw")

    task, held = mixtral(), []
    experts = task.net.model.layers[0].mlp.experts
    task.on_train_epoch_end = lambda: held.append(experts.down_proj.to_local().shape)
    check(task, strategy="fsdp").save_checkpoint("experts.ckpt")
    assert held == [(2, 8, 96)]
    fit(mixtral(), samples(), max_steps=1, strategy="fsdp").save_checkpoint("experts.ckpt")
    resumed = fit(mixtral(), samples(), "experts.ckpt", strategy="ddp")
    assert_same(resumed.full_state_dict(), in_one_process(mixtral(), samples())[0], 1e-4)


CASES = {
    **cases(ON_FOUR),
    **cases(MORE_ON_FOUR, ["qwen3"], ["sgd"]),
    ("checkpoints", "move"): partial(moves_between, {**ON_FOUR, "tensor x ddp": MORE_ON_FOUR["tensor x ddp"]}),
    ("checkpoints", "gather nothing"): saves_without_gathering,
    ("experts",): experts_shard_beyond_their_number,
}
test_on_two_ranks = rank_tests(cases(ON_TWO))
test_on_four_ranks = rank_tests(CASES, devices=4)
