"""An adapter's settings at a load, its export from stage 3, and its export with a config that names no base."""

import json
from pathlib import Path

import pytest
import torch

from accelerator_connector import ConfigurationError, Runtime, load_pretrained
from tests.training.checkpoints.helpers import save
from tests.training.checkpoints.hf_models import (
    Tuning,
    assert_same_logits,
    export,
    fit,
    loaded,
    make_base,
    tiny,
    with_lora,
)

pytestmark = [pytest.mark.slow, pytest.mark.preload("transformers")]
transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

SCALES = [{"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 1}}]


@pytest.mark.parametrize("source", ["adapter", "adapter/adapter_model.safetensors"])
@pytest.mark.parametrize("setting", [*SCALES, {"init_lora_weights": "pissa"}], ids=str)
def test_a_folder_with_other_settings_is_refused(setting, source):
    [name] = setting
    for saved, built in ((setting, {}), ({}, setting)):
        with_lora(tiny(), **saved).save_pretrained("adapter")
        with pytest.raises(ConfigurationError, match=rf"adapter_config.json has {name}=.*the model has {name}="):
            load_pretrained(with_lora(tiny(), **built), source)


def test_another_methods_settings_are_compared_too():
    def loha(alpha):
        return peft.get_peft_model(tiny(), peft.LoHaConfig(r=2, alpha=alpha, target_modules=["q_proj"]))

    loha(2).save_pretrained("adapter")
    with pytest.raises(ConfigurationError, match=r"Build the adapter with alpha=2\."):
        load_pretrained(loha(4), "adapter")


def test_settings_that_do_not_change_the_result_may_differ_or_be_absent():
    (net := with_lora(tiny(), init_lora_weights=False, lora_dropout=0.1)).save_pretrained("adapter")
    settings = json.loads((file := Path("adapter/adapter_config.json")).read_text())
    del settings["use_rslora"], settings["qalora_group_size"]  # as an older PEFT wrote it
    file.write_text(json.dumps({**settings, "alpha_pattern": None}))
    assert_same_logits(load_pretrained(with_lora(tiny(), target_modules=r".*\.[qv]_proj"), "adapter"), net)


@pytest.mark.parametrize("setting", SCALES, ids=str)
def test_a_checkpoint_with_other_settings_is_refused(setting):
    [name], runtime = setting, Runtime(accelerator="cpu")
    fit(Tuning(with_lora(tiny())), 1).save_checkpoint("ckpt")
    other = Tuning(with_lora(tiny(), **setting))
    for load in (lambda: fit(other, ckpt_path="ckpt"), lambda: runtime.load("ckpt", {"model": other})):
        with pytest.raises(ConfigurationError, match=rf"'default' in .*ckpt has {name}="):
            load()
    assert fit(Tuning(with_lora(tiny(), lora_dropout=0.1)), ckpt_path="ckpt").global_step == 2


def test_the_fixes_for_a_config_without_its_base_lead_to_an_export():
    make_base()
    net = with_lora(loaded("base"), init_lora_weights=False, modules_to_save=["lm_head"])
    peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"]).save_pretrained("config")
    save("ckpt", {"model": Tuning(net).state_dict()})
    for half in ("base", "config", "config/adapter_config.json"):
        assert "--base" in export("--config", half, status=2)
    export("--config", "config/adapter_config.json", "--base", "base")
    assert_same_logits(peft.PeftModel.from_pretrained(loaded("base"), "out"), net)


@pytest.mark.backend("deepspeed")
def test_whole_layers_of_an_adapter_are_exported_from_stage_3():
    from accelerator_connector import launch

    make_base()
    launch(save_partitioned, devices=1)
    export()
    wanted = with_lora(loaded("base"), init_lora_weights=False, modules_to_save=["lm_head"])
    assert_same_logits(peft.PeftModel.from_pretrained(loaded("base"), "out"), wanted)


def save_partitioned():
    runtime = Runtime(strategy="deepspeed_stage_3", accelerator="cpu", timeout=60)
    net = with_lora(loaded("base"), init_lora_weights=False, modules_to_save=["lm_head"])
    model, _ = runtime.setup(net, torch.optim.SGD([one for one in net.parameters() if one.requires_grad], lr=0.1))
    runtime.save("ckpt", {"model": model})
