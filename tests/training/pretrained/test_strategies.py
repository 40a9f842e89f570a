"""Pretrained models and frozen bfloat16 weights on two ranks: each strategy trains as one plain process does."""

import sys
from functools import partial
from itertools import product

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

from accelerator_connector import ConfigurationError, Runtime, TrainModule, load_pretrained
from accelerator_connector.cli.main import main
from accelerator_connector.strategies import DDPFullyShardedStrategy
from accelerator_connector.strategies.common.meta_device import materialize
from tests.helpers import QUIET, Regression, assert_same_weights, loader, quiet_trainer, train_plainly
from tests.processes import ROOT, python
from tests.ranks import rank_tests
from tests.training.pretrained.models import DECODER, TOKENS, counting_reads, loaded, save, with_mean_rows

pytestmark = [pytest.mark.slow, pytest.mark.preload("transformers")]


def own(name):
    """Each rank writes the same files for itself."""
    return f"{Runtime().global_rank}-{name}"


def whole_state(trainer):
    return Runtime().broadcast(trainer.full_state_dict())


def saved_regression():
    model = Regression()
    for parameter in model.parameters():
        parameter.data.mul_(-2)
    save_file(model.state_dict(), own("plain.safetensors"))
    with torch.device("meta"):
        return model, Regression()


def a_plain_module_trains_and_resumes(strategy):
    wanted, model = saved_regression()
    batches = loader(8 if strategy == "pipeline" else 4)
    with counting_reads() as reads:
        trainer = quiet_trainer(strategy=strategy)
        trainer.fit(load_pretrained(model, own("plain.safetensors")), batches)
        trainer.save_checkpoint("first.ckpt")
        trainer.validate(model, batches, verbose=False)
        trainer, again = quiet_trainer(strategy=strategy, max_epochs=2), saved_regression()[1]
        trainer.fit(load_pretrained(again, own("plain.safetensors")), batches, ckpt_path="first.ckpt")
    assert_same_weights(whole_state(trainer), train_plainly(wanted, loader(8), epochs=2))
    copies = 1 if strategy in ("fsdp", "pipeline", "deepspeed_stage_3") else 2
    assert Runtime().all_reduce(sum(reads), "sum") == copies * sum(one.numel() for one in wanted.parameters())


class Tuned(TrainModule):
    def __init__(self, build, lora):
        super().__init__()
        self.build, self.lora = build, lora

    def configure_model(self):
        import peft

        self.net = self.build()
        torch.manual_seed(1)
        if self.lora is not None:
            with self.net.device:
                self.net = peft.get_peft_model(self.net, peft.LoraConfig(r=2, target_modules=["q_proj"], **self.lora))
        torch.manual_seed(1)  # Meta adapters draw their numbers at set-up.

    def loss(self, tokens):
        return self.net(tokens, labels=tokens).loss

    def training_step(self, tokens, batch_idx):
        return self.loss(tokens)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def transformers_train_in_full_and_with_adapters(strategy):
    Runtime().barrier()  # Rank 0 writes, once it has joined and the others have read the earlier files.
    mixtral = save("moe", "MixtralForCausalLM", DECODER, num_local_experts=3)
    llama = save("llama", tie_word_embeddings=True)
    Runtime().barrier()
    adapters = ({"modules_to_save": ["norm"]}, {"use_dora": True}, {"init_lora_weights": "pissa"})
    for kind, folder, lora in [(mixtral, "moe", None), *((llama, "llama", one) for one in adapters)]:
        wanted = Tuned(partial(kind.from_pretrained, folder), lora)
        wanted.configure_model()
        with counting_reads() as reads:
            trainer = quiet_trainer(strategy=strategy)
            trainer.fit(Tuned(partial(loaded, kind, folder), lora), DataLoader(TOKENS, 2))
        assert_same_weights(whole_state(trainer), train_plainly(wanted, DataLoader(TOKENS, 4)))
        if strategy != "ddp" and lora in (None, adapters[0]):
            assert sum(reads) < 0.7 * sum(one.numel() for one in wanted.parameters())


def added_tokens_train_resume_and_export(strategy):
    from peft import PeftModel

    def build(load):
        model = load(folder)
        model.resize_token_embeddings(41)
        return model

    for tied, lora in ((False, None), (True, {})):
        Runtime().barrier()
        kind, path = save(folder := f"tied-{tied}", tie_word_embeddings=tied), f"{strategy}-{tied}.ckpt"
        Runtime().barrier()
        wanted = Tuned(lambda: with_mean_rows(kind.from_pretrained(folder), 41), lora)  # noqa: B023
        wanted.configure_model()
        for epochs in (1, 2):
            trainer, model = (
                quiet_trainer(strategy=strategy, max_epochs=epochs),
                Tuned(partial(build, partial(loaded, kind)), lora),
            )
            trainer.fit(model, DataLoader(TOKENS + 4, 2), ckpt_path=path if epochs == 2 else None)
            trainer.save_checkpoint(path, exclude_pretrained=tied)
        assert_same_weights(whole_state(trainer), train_plainly(wanted, DataLoader(TOKENS + 4, 4), epochs=2))
        out = own(f"{path}-out")
        assert main(["checkpoint", "export", path, out, "--format", "huggingface"]) == 0
        found = PeftModel.from_pretrained(build(kind.from_pretrained), out) if tied else kind.from_pretrained(out)
        torch.testing.assert_close(found(TOKENS + 4).logits, wanted.net(TOKENS + 4).logits)
        if tied:
            again = load_pretrained(PeftModel.from_pretrained(build(partial(loaded, kind)), out), out)
            materialize(again)
            torch.testing.assert_close(again(TOKENS + 4).logits, found(TOKENS + 4).logits)


class HalfFrozen(Regression):
    """The first layer is frozen in bfloat16, and `unfreeze_at` says in which epoch it starts to train."""

    def __init__(self, unfreeze_at=None, dtype=torch.bfloat16):
        super().__init__(partial(nn.LayerNorm, 8))
        self.layers[:2].bfloat16().to(dtype).requires_grad_(False)
        self.unfreeze_at = unfreeze_at

    def on_train_epoch_start(self):
        if self.unfreeze_at is not None and self.current_epoch >= self.unfreeze_at:
            self.layers[0].requires_grad_()


def a_frozen_half_layer_stays_half_until_it_is_unfrozen(strategy):
    def fit(model, epochs, **arguments):
        trainer = quiet_trainer(strategy=strategy, precision="bf16-mixed", max_epochs=epochs)
        trainer.fit(model, loader(), **arguments)
        return trainer

    found, wanted = (whole_state(fit(HalfFrozen(None, dtype), 1)) for dtype in (torch.bfloat16, torch.float32))
    assert found["layers.0.weight"].dtype == torch.bfloat16
    assert_same_weights({name: one.float() for name, one in found.items()}, wanted, 0)
    if strategy.startswith("deepspeed"):
        with pytest.raises(ConfigurationError, match="was unfrozen after set-up"):
            fit(HalfFrozen(1), 2)
        return
    fit(HalfFrozen(1), 2).save_checkpoint("unfrozen.ckpt")
    resumed = fit(HalfFrozen(1), 3, ckpt_path="unfrozen.ckpt")
    assert_same_weights(whole_state(resumed), whole_state(fit(HalfFrozen(1, torch.float32), 3)), 0)


def offloaded_and_hybrid_shards_are_read_in_a_loop_of_ones_own():
    for options in ({"cpu_offload": True}, {"hybrid": 1}):
        (wanted, model), runtime = saved_regression(), Runtime(strategy=DDPFullyShardedStrategy(**options))
        model = runtime.setup(load_pretrained(model, own("plain.safetensors")))
        assert torch.equal(model(torch.ones(1, 6)), wanted(torch.ones(1, 6)))


def lightnings_trainer_reads_them():
    import lightning

    from accelerator_connector.integrations.lightning import connect

    class Lit(lightning.LightningModule):
        forward, loss, configure_optimizers = Regression.forward, Regression.loss, Regression.configure_optimizers

        def configure_model(self):
            self.layers = saved_regression()[1].layers
            load_pretrained(self, own("plain.safetensors"))

        def training_step(self, batch):
            return self.loss(batch)

    trainer = lightning.Trainer(**connect(strategy="fsdp"), **QUIET, max_epochs=1, enable_model_summary=False)
    trainer.fit(Lit(), DataLoader(loader().dataset, 24, sampler=range(24)))
    trainer.save_checkpoint("lit.ckpt")
    assert_same_weights(torch.load("lit.ckpt")["state_dict"], train_plainly(saved_regression()[0], loader(24)))


def ranks_that_would_read_different_things_are_refused():
    runtime, (_, model) = Runtime(strategy="fsdp"), saved_regression()
    with pytest.raises(ConfigurationError, match="reads 4 tensors on rank 0, and 0 tensors on rank 1"):
        runtime.setup(model if runtime.global_rank else load_pretrained(model, own("plain.safetensors")))


def cases(functions, strategies):
    return {(function.__name__, name): partial(function, name) for function, name in product(functions, strategies)}


PLAIN = (a_plain_module_trains_and_resumes, a_frozen_half_layer_stays_half_until_it_is_unfrozen)
OTHERS = (
    offloaded_and_hybrid_shards_are_read_in_a_loop_of_ones_own,
    lightnings_trainer_reads_them,
    ranks_that_would_read_different_things_are_refused,
)
test_on_two_ranks = rank_tests(
    cases(PLAIN, ["ddp", "ddp_sharded", "fsdp", "pipeline"])
    | cases([transformers_train_in_full_and_with_adapters], ["ddp", "fsdp"])
    | cases([added_tokens_train_resume_and_export], ["fsdp"])
    | {function.__name__: function for function in OTHERS}
)
test_under_deepspeed = pytest.mark.backend("deepspeed")(
    rank_tests(
        cases(PLAIN, ["deepspeed_stage_2", "deepspeed_stage_3"])
        | cases(
            [transformers_train_in_full_and_with_adapters, added_tokens_train_resume_and_export], ["deepspeed_stage_3"]
        )
    )
)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_loading_takes_a_rank_little_more_than_its_share_of_memory():
    script = ROOT / "benchmarks" / "pretrained_memory.py"
    printed = python(
        script, "--strategies", "fsdp", "--hidden", "512", "--layers", "8", "--ranks", "2", "--limit", "0.7"
    )
    assert printed.stdout.count("% of the model") == 2


def test_spawned_ranks_read_for_a_pickled_model_and_the_script_gets_the_result():
    wanted, model = saved_regression()
    quiet_trainer(strategy="ddp_spawn", devices=2).fit(load_pretrained(model, own("plain.safetensors")), loader())
    quiet_trainer().validate(model, loader(), verbose=False)
    assert_same_weights(model, train_plainly(wanted, loader(8)))


def test_only_the_computing_type_stays():
    for precision, dtype in product(("16-mixed", "bf16-mixed"), (torch.float16, torch.bfloat16)):
        model = HalfFrozen(None, dtype)
        Runtime(accelerator="cpu", devices=1, precision=precision).setup(model)
        stays = (precision == "16-mixed") == (dtype == torch.float16)
        assert model.layers[0].weight.dtype == (dtype if stays else torch.float32)
