"""`generate` gives one process's tokens where weights are sharded, however long each rank's answer is."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from accelerator_connector import ConfigurationError, Runtime, Trainer, TrainModule
from tests.ranks import Cases, rank_tests

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.preload("transformers")]
CASES = Cases()
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
PROMPTS = torch.tensor([[5, 6, 7, 5, 6], [9, 3, 9, 3, 4], [8, 8, 2, 4, 11]])
TOKENS = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": None}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, initializer_range=0.3, tie_word_embeddings=True, **sizes, **TOKENS)
    return transformers.LlamaForCausalLM(config)


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "initializer_factor": 3.0}
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, eos_token_id=None, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=32, n_positions=7, n_embd=16, n_layer=2, n_head=2, **TOKENS)
    return transformers.GPT2LMHeadModel(config)


class Plain(nn.Module):
    """Its loop calls the layers one by one."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def generate(self, tokens, max_new_tokens, skips=False):
        for _ in range(max_new_tokens):
            hidden = self.embedding(tokens).sum(1)
            for block in self.blocks[skips:]:
                hidden = block(hidden).sin()
            tokens = torch.cat([tokens, self.head(hidden).argmax(-1, keepdim=True)], 1)
        return tokens


def sharded(strategy):
    """DeepSpeed would keep weights as small as these whole."""
    if strategy == "fsdp":
        return {"strategy": strategy, "accelerator": "cpu", "timeout": 60}
    from accelerator_connector.strategies import DeepSpeedStrategy

    config = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    return {"strategy": DeepSpeedStrategy(config=config), "accelerator": "cpu", "timeout": 60}


@CASES.add
def in_a_loop_of_ones_own(strategy):
    ways = {
        llama: [{}, {"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 2}, {"guidance_scale": 2.0}],
        lora: [{}],
        t5: [{}, {"num_beams": 2}],
        Plain: [{}],
    }

    def work(runtime):
        rank = runtime.global_rank
        for build, all_options in ways.items():
            plain, model = build().eval(), runtime.setup(build().eval())
            for turn, options in enumerate(all_options):
                answers = []
                for one in (plain, model):
                    torch.manual_seed(rank)
                    prompt = {"tokens" if build is Plain else "input_ids": PROMPTS[rank : rank + 1]}
                    with torch.no_grad():
                        answers.append(one.generate(**prompt, max_new_tokens=(1, 4)[(rank + turn) % 2], **options))
                assert torch.equal(*answers), (build, options)

    Runtime(**sharded(strategy)).launch(work)


@CASES.add
def a_finished_rank_keeps_its_cache_and_stays_within_the_positions(strategy):
    def work(runtime):
        prompt = PROMPTS[: 1 + runtime.global_rank, : (5, 2)[runtime.global_rank]]
        models = gpt2().eval(), runtime.setup(gpt2().eval())
        expected, found = (one.generate(prompt, max_length=7, return_dict_in_generate=True) for one in models)
        assert torch.equal(found.sequences, expected.sequences)
        assert found.past_key_values.get_seq_length() == expected.past_key_values.get_seq_length()

    Runtime(**sharded(strategy)).launch(work)


class OwnAnswers:
    """Trains on its own answers, whose lengths follow from the prompt and the step."""

    def __init__(self):
        super().__init__()
        self.net, self.seen = llama(), {}

    def answer(self, prompt):
        return self.net.generate(prompt, max_new_tokens=1 + int(prompt.sum() + len(self.seen)) % 4)

    def training_step(self, batch, batch_idx):
        tokens = self.answer(batch)
        return self.net(tokens, labels=tokens).loss

    def predict_step(self, batch, batch_idx):
        return self.answer(batch)

    def on_train_epoch_end(self):
        self.seen[len(self.seen)] = self.answer(PROMPTS[dist.get_rank()][None]).tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)


def check_against_plain_loop(model, prompts):
    plain = type(model)()
    optimizer = plain.configure_optimizers()
    for _ in range(2):
        for step in prompts.split(2):
            optimizer.zero_grad()
            torch.stack([plain.training_step(prompt[None], 0) for prompt in step]).mean().backward()
            optimizer.step()
        plain.on_train_epoch_end()
    assert model.seen == plain.seen
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    assert "generate" not in vars(model.net)
    return plain


@CASES.add
def in_steps_and_hooks_with_filler_batches(strategy):
    model = type("Model", (OwnAnswers, TrainModule), {})()
    trainer = Trainer(**sharded(strategy), max_epochs=2, **QUIET)
    trainer.fit(model, DataLoader(PROMPTS))
    plain = check_against_plain_loop(model, PROMPTS)
    found = trainer.predict(model, DataLoader(PROMPTS))
    assert [one.tolist() for one in found] == [plain.answer(prompt[None]).tolist() for prompt in PROMPTS]


@CASES.add
def under_lightning(strategy):
    from accelerator_connector.integrations.lightning import connect

    lightning = pytest.importorskip("lightning")
    model = type("Model", (OwnAnswers, lightning.LightningModule), {})()
    lightning.Trainer(**connect(**sharded(strategy)), max_epochs=2, **QUIET).fit(model, DataLoader(PROMPTS[:2]))
    check_against_plain_loop(model, PROMPTS[:2])


@CASES.add
def what_cannot_stay_in_lockstep_is_refused(strategy):
    def work(runtime):
        rank, module = runtime.global_rank, Plain()
        model = runtime.setup(module)
        with pytest.raises(ConfigurationError, match=r"rank 0 calls 'blocks\.0' where rank 1 calls 'blocks\.1'"):
            module.generate(PROMPTS, 1, skips=rank == 1)
        with pytest.raises(ConfigurationError, match=r"torch\.no_grad"):
            module.generate(PROMPTS, 1 + rank)
        if strategy == "fsdp":  # A copy is a plain module, which needs no other rank.
            whole = copy.deepcopy(module)
            assert rank or torch.equal(whole.generate(PROMPTS, 2), Plain().generate(PROMPTS, 2))
        if rank == 0:
            with pytest.raises(ConfigurationError, match="Call it on every rank"):
                model.generate(PROMPTS, 1)
        runtime.barrier()

    Runtime(**sharded(strategy)).launch(work)


def under(strategy):
    return rank_tests({name: partial(case, strategy) for name, case in CASES.items()})


test_under_fsdp = under("fsdp")
test_under_zero_3 = pytest.mark.backend("deepspeed")(under("deepspeed_stage_3"))
