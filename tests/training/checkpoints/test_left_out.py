"""Checkpoints that leave out frozen pretrained weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from accelerator_connector import Runtime, load_pretrained
from accelerator_connector.distributed.collectives import SingleProcessCollectives
from accelerator_connector.errors import CheckpointError
from accelerator_connector.strategies.common.pretrained import pretrained_tensors
from accelerator_connector.training.callbacks import ModelCheckpoint
from accelerator_connector.training.checkpoints import left_out, storage
from accelerator_connector.training.checkpoints.values import LeftOutTensor
from tests.helpers import assert_same_weights, quiet_trainer
from tests.ranks import Cases, rank_tests
from tests.training.checkpoints import hf_models as hf
from tests.training.checkpoints.helpers import assert_same, box_of, on_threads
from tests.training.checkpoints.test_released_formats import RELEASED, Tied, loader, wave

pytestmark = pytest.mark.preload("transformers")
FROZEN = {"layers.3.weight", "layers.3.bias"}


def write_base(path="base.safetensors", **changed):
    save_file({name: one.clone() for name, one in (Tied().state_dict() | changed).items()}, path)


def pretrained(path="base.safetensors"):
    with torch.device("meta"):
        return load_pretrained(Tied(), path)


def left_out_of(path="ckpt"):
    weights = storage.read(path, SingleProcessCollectives())["model"]
    return {name for name, one in weights.items() if isinstance(one, LeftOutTensor)}


def fit(model, steps, ckpt_path=None, **arguments):
    (trainer := quiet_trainer(max_steps=steps, **arguments)).fit(model, loader(4), ckpt_path=ckpt_path)
    return trainer


@pytest.fixture
def trained():
    write_base()
    fit(model := pretrained(), 2).save_checkpoint("ckpt", exclude_pretrained=True)
    return model


@pytest.mark.parametrize("background", [False, True])
def test_a_fit_resumes_from_a_copy_of_the_base_to_the_unbroken_run(background):
    write_base()
    saver = ModelCheckpoint(".", every_n_train_steps=1, save_last=True, background=background, exclude_pretrained=True)
    fit(unbroken := pretrained(), 4)
    fit(pretrained(), 2, callbacks=[saver], enable_checkpointing=True)
    assert left_out_of("last.ckpt") == left_out_of(saver.best_model_path) == FROZEN
    assert not FROZEN & {
        name.removeprefix("model/") for file in Path("last.ckpt").glob("rank-*") for name in load_file(file)
    }
    shutil.move("base.safetensors", "copy.safetensors")
    fit(resumed := pretrained("copy.safetensors"), 4, "last.ckpt")
    assert_same_weights(resumed, unbroken, 0)


def test_another_base_or_none_is_refused(trained):
    write_base(**{"layers.3.bias": wave(3) + torch.tensor([0, 1e-6, 0])})
    with pytest.raises(CheckpointError, match=r"has other values for layers\.3\.bias"):
        fit(pretrained(), 4, "ckpt")
    with pytest.raises(CheckpointError, match=r"Call load_pretrained\(model, '.*base.safetensors'\)"):
        fit(Tied(), 4, "ckpt")
    with pytest.raises(CheckpointError, match=r"leaves out layers\.3\.weight"):
        Runtime(accelerator="cpu").load("ckpt")
    assert "has other values" in hf.command("export", "ckpt", "model.pt")[1]


def test_a_weight_that_has_changed_is_saved_and_one_that_has_not_is_restored():
    write_base()
    runtime = Runtime(accelerator="cpu")
    model = runtime.setup(pretrained())
    runtime.save("before", {"model": model}, exclude_pretrained=True)
    model.requires_grad_(False).layers[3].weight.data[2, 2] += 1
    runtime.save("ckpt", {"model": model}, exclude_pretrained=True)
    assert left_out_of() == {"layers.0.weight", "layers.0.bias", "layers.2.bias", "layers.3.bias"}
    runtime.load("before", {"model": model})
    assert_same_weights(model, Tied(), 0)


def test_weights_whose_source_is_gone_are_saved():
    write_base()
    trainer = fit(pretrained(), 1)
    Path("base.safetensors").unlink()
    with pytest.warns(UserWarning, match="leaves nothing out"):
        trainer.save_checkpoint("ckpt", exclude_pretrained=True)
    assert not left_out_of()


def test_a_load_hook_sees_every_weight(trained):
    model, seen = pretrained(), {}
    model.on_load_checkpoint = lambda checkpoint: seen.update(checkpoint["state_dict"])
    fit(model, 3, "ckpt")
    assert_same_weights(seen, trained, 0)


@pytest.mark.parametrize("output", [["model.safetensors"], ["model.pt"], ["model.ckpt", "--format", "lightning"]])
def test_every_export_has_every_weight(trained, output):
    assert "2 tensors of" in hf.command("show", "ckpt")[1]
    shutil.move("base.safetensors", "moved.safetensors")
    assert "--base" in hf.command("export", "ckpt", *output)[1]
    assert hf.command("export", "ckpt", *output, "--base", "moved.safetensors")[0] == 0
    found = load_file(output[0]) if output[0].endswith("safetensors") else torch.load(output[0])
    assert_same_weights(found.get("state_dict", found), trained, 0)


def test_each_ranks_box_is_compared_and_later_saves_read_no_source():
    save_file({"weight": (whole := wave(4, 6))}, "base.safetensors")
    records = [pretrained_tensors(load_pretrained(nn.Linear(6, 4, False), "base.safetensors")) for _ in range(4)]

    def save(group):
        planned = storage.plan("ckpt", {"model": {"weight": box_of(whole, [(1, 2), (0, 2)], group.rank)}}, group)
        left_out.without_unchanged(planned, {("model", "weight"): records[group.rank]["weight"]}, group).write(group)

    assert on_threads(4, save) == [None] * 4
    shutil.move("base.safetensors", "moved.safetensors")
    assert on_threads(4, save) == [None] * 4 and left_out_of() == {"weight"}
    assert json.loads(Path("ckpt/checkpoint.json").read_text())["version"] == 2
    Runtime(accelerator="cpu").load("ckpt", {"model": load_pretrained(nn.Linear(6, 4, False), "moved.safetensors")})
    shutil.move("moved.safetensors", "base.safetensors")
    whole[3, 5] = 0
    with pytest.warns(UserWarning, match="leaves nothing out"):
        assert on_threads(4, save) == [None] * 4
    assert_same(Runtime(accelerator="cpu").load("ckpt")["model"], {"weight": whole})


def test_the_released_format_resumes():
    model = pretrained(RELEASED / "format-2-base.safetensors")
    fit(model, 4, RELEASED / "format-2-left-out.ckpt")
    fit(unbroken := Tied(), 4)
    assert_same_weights(model, unbroken)


@pytest.mark.slow
def test_a_model_that_stores_other_names_is_completed_from_its_base():
    pytest.importorskip("transformers")
    hf.make_base(kind="mixtral")
    (net := hf.on_meta()).model.requires_grad_(False)
    hf.fit(hf.Tuning(net)).save_checkpoint("ckpt", exclude_pretrained=True)
    assert "net.model.layers.0.mlp.experts.gate_up_proj" in left_out_of()
    hf.export()
    hf.assert_same_logits(hf.loaded("out"), net)
    assert "still needs" in hf.export("--force", to="base", status=2)


CASES = Cases()


def lora_moves_between_strategies_and_exports(first, then):
    peft = pytest.importorskip("peft")
    runtime, path = Runtime(strategy="ddp", accelerator="cpu"), f"{first}.ckpt"
    if runtime.is_global_zero:
        hf.make_base(tie_word_embeddings=True)
    runtime.barrier()

    def tuning():
        return hf.Tuning(hf.with_lora(hf.on_meta(), modules_to_save=["norm"]))

    saver = ModelCheckpoint(".", first, every_n_train_steps=1, exclude_pretrained=True, enable_version_counter=False)
    wanted = hf.fit(tuning(), 2, strategy="ddp", devices=2, batch_size=2).full_state_dict()
    hf.fit(tuning(), 1, strategy=first, devices=2, batch_size=2, callbacks=[saver], enable_checkpointing=True)
    assert len(left_out_of(path)) == 11
    trainer = hf.fit(tuning(), 2, path, strategy=then, devices=2, batch_size=2)
    trainer.save_checkpoint(path, exclude_pretrained=True)
    if runtime.is_global_zero:
        hf.export(source=path, to=first)
        plain = hf.Tuning(hf.with_lora(hf.loaded("base"), modules_to_save=["norm"]))
        plain.load_state_dict(wanted)
        hf.assert_same_logits(peft.PeftModel.from_pretrained(hf.loaded("base"), first), plain.net, 1e-5)


CASES["fsdp_then_sharded"] = lambda: lora_moves_between_strategies_and_exports("fsdp", "ddp_sharded")
CASES["ddp_then_fsdp"] = lambda: lora_moves_between_strategies_and_exports("ddp", "fsdp")
test_on_two_ranks = pytest.mark.slow(rank_tests(CASES))
