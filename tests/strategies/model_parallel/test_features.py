"""What else a model or a step may do under tensor and context parallel, and what is refused."""

import copy
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, SequenceParallel
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

from accelerator_connector import ConfigurationError, Runtime, load_pretrained
from accelerator_connector.strategies import DDPStrategy, FSDPStrategy
from accelerator_connector.strategies.engine import Engine
from tests.ranks import Cases, rank_tests

from .models import (
    MODELS,
    PLAIN_PLAN,
    VOCABULARY,
    Attention,
    Plain,
    Task,
    assert_same,
    check,
    fit,
    in_one_process,
    own_loss,
    pretrained,
    samples,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.preload("transformers")]

CASES = Cases()
TENSOR, CONTEXT = {"tensor_parallel": 2}, {"context_parallel": 2}


def under_both(function):
    for name, degree in (("tensor", TENSOR), ("context", CONTEXT)):
        CASES[function.__name__, name] = partial(function, degree)


def set_up(net, **flags):
    runtime = Runtime(accelerator="cpu", **flags)
    trained = [one for one in net.parameters() if one.requires_grad]
    return runtime, *runtime.setup(net, torch.optim.SGD(trained, lr=0.1))


def batch():
    return default_collate(samples()[:4])


def refused(words, net, **flags):
    with pytest.raises(ConfigurationError, match=words):
        fit(Task(net), samples(), **flags)


# Hugging Face models.


@under_both
def other_architectures(degree):
    experts = {"num_local_experts": 4, "router_jitter_noise": 0.0}
    for kind, changes in (("phi3", {}), ("gemma3_text", {"final_logit_softcapping": 3.0}), ("mixtral", experts)):
        check(Task(pretrained(kind, **changes)), **degree)


@under_both
def activation_checkpointing(degree):
    check(Task(MODELS["qwen3"]()), strategy=FSDPStrategy(activation_checkpointing=True), **degree)
    for reentrant in (False, True):
        net = MODELS["llama"]()
        net.gradient_checkpointing_enable({"use_reentrant": reentrant})
        check(Task(net), **degree)


@under_both
def two_lengths_before_one_backward(degree):
    def loss(net, batch):
        return own_loss(net, batch) + own_loss(net, {key: value[:, :10] for key, value in batch.items()})

    check(Task(MODELS["llama"](), loss=loss), strategy=FSDPStrategy(activation_checkpointing=True), **degree)


@under_both
def lora(degree):
    targets = ["q_proj", "v_proj", "o_proj", "down_proj", "embed_tokens"]
    config = peft.LoraConfig(r=3, target_modules=targets, modules_to_save=["lm_head"])
    check(Task(peft.get_peft_model(MODELS["qwen3"](), config)), **degree)


@under_both
def meta_and_pretrained_weights(degree):
    net, folder = MODELS["llama"](), next(iter(degree))
    Runtime(accelerator="cpu").barrier()
    net.save_pretrained(folder)
    dist.barrier()

    def on_meta():
        with torch.device("meta"):
            return MODELS["llama"]()

    trainer = fit(Task(load_pretrained(on_meta(), folder)), samples(), strategy="fsdp", **degree)
    assert_same(trainer.full_state_dict(), in_one_process(Task(net), samples())[0], 1e-5)
    split, plain = (set_up(on_meta(), **flags) for flags in ({"strategy": "fsdp", **degree}, {"strategy": "ddp"}))
    assert_same(split[0].full_state_dict(split[1]), plain[0].full_state_dict(plain[1]), 0)


@under_both
def outputs_are_whole(degree):
    net = MODELS["qwen3"]()
    expected = copy.deepcopy(net)(**batch(), output_hidden_states=True, num_items_in_batch=7)
    runtime, model, _ = set_up(net, **degree)
    torch.testing.assert_close(runtime.gather_for_metrics(model(**batch()).logits), expected.logits)
    found = model(**batch(), output_hidden_states=True, num_items_in_batch=7)
    assert found.logits.shape == expected.logits.shape
    torch.testing.assert_close(found.loss, expected.loss)
    torch.testing.assert_close(found.logits + 0 * expected.logits, expected.logits)
    torch.testing.assert_close(torch.stack(found.hidden_states), torch.stack(expected.hidden_states))


@under_both
def own_loss_keeps_a_part_of_the_logits(degree):
    net, kept = pretrained("llama", vocab_size=1001), []
    model = set_up(net, **degree)[1]
    rows = default_collate(samples(length=61)[:4])
    model(**rows)  # The first call is checked unsplit.
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.shape.numel()) or one, lambda one: one):
        output = model(**rows)
    assert 0.4 < max(kept) / output.logits.numel() < 0.6
    assert output.logits.gathered is None


@under_both
def logits_on_one_rank_are_refused(degree):
    runtime, model, _ = set_up(MODELS["llama"](), **degree)
    with_loss, without = model(**batch()).logits, model(batch()["input_ids"]).logits
    if runtime.global_rank == 0:
        assert without.argmax(-1).shape == (4, 13)
        with pytest.raises(ConfigurationError, match="not every rank calls it"):
            with_loss.argmax(-1)
    dist.barrier()


@under_both
def generate(degree):
    net = MODELS["llama"]().eval()
    prompt, options = batch()["input_ids"][:1], {"max_new_tokens": 4, "do_sample": False}
    expected = net.generate(prompt, **options)
    assert torch.equal(set_up(net, **degree)[1].generate(prompt, **options), expected)


@under_both
def mixed_precision(degree):
    for name in ("qwen3", "plain"):
        strategy = FSDPStrategy(tensor_plan=PLAIN_PLAN if name == "plain" else None)
        check(Task(MODELS[name]()), tolerance=1e-2, strategy=strategy, precision="bf16-mixed", **degree)


@under_both
def compiled_blocks(degree):
    net, graphs = pretrained("llama", num_hidden_layers=3, use_cache=False), []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph.forward

    expected, _ = in_one_process(Task(net), samples()[:8])
    for block in net.model.layers:
        block.compile(backend=backend)
    with torch._dynamo.config.patch(recompile_limit=2 if degree is TENSOR else 8):
        assert_same(fit(Task(net), samples()[:8], **degree).full_state_dict(), expected, 1e-5)
    assert sum("silu" in graph and "linear" in graph for graph in graphs) >= (3 if degree is TENSOR else 1)
    torch.compiler.reset()


@under_both
def the_model_is_plain_afterwards(degree):
    task = Task(MODELS["qwen3"]())
    expected, _ = in_one_process(task, samples(), epochs=2)
    copies = []
    task.on_train_epoch_end = lambda: copies.append(copy.deepcopy(task.net))
    task.optimizer_name = "sgd"
    fit(task, samples(), max_epochs=2, **degree)
    if dist.get_rank() == 0:  # Neither needs another rank.
        task.net.load_state_dict({name.removeprefix("net."): value for name, value in expected.items()})
        torch.testing.assert_close(copies[-1](**batch()).logits, task.net(**batch()).logits, atol=1e-4, rtol=0)
    assert not any("forward" in vars(layer) for layer in task.modules())


@under_both
def a_loss_on_a_gradient_is_refused(degree):
    net = MODELS["llama"]()
    inputs = net.model.embed_tokens(batch()["input_ids"]).detach().requires_grad_()
    logits = set_up(net, **degree)[1](inputs_embeds=inputs).logits
    with pytest.raises(ConfigurationError, match="create_graph=True"):
        torch.autograd.grad(logits.sum(), inputs, create_graph=True)


@CASES.add
def under_ddp_one_rank_may_evaluate_alone():
    net, tokens = MODELS["llama"]().eval(), batch()["input_ids"][:1]
    logits, answer = net(tokens).logits, net.generate(tokens, max_new_tokens=3)
    runtime, model, _ = set_up(net, **CONTEXT)
    if runtime.global_rank == 0:
        assert torch.equal(model.generate(tokens, max_new_tokens=3), answer)
        with torch.no_grad():
            torch.testing.assert_close(net(tokens).logits, logits)
            with pytest.raises(ConfigurationError, match="not every rank calls it"):
                model(tokens)
    dist.barrier()


@CASES.add
def a_cache_that_was_left_empty_is_refused():
    model, tokens = set_up(MODELS["llama"](), **CONTEXT)[1], batch()["input_ids"]
    with torch.no_grad():
        caches = [
            next(one for one in model(tokens, **asked).values() if isinstance(one, transformers.Cache))
            for asked in ({"use_cache": True}, {})
        ]
        assert caches[0].get_seq_length() == 13
        with pytest.raises(ConfigurationError, match="use_cache=True"):
            model(tokens[:, :1], None, None, caches[1])


@CASES.add
def a_plan_adds_to_the_models_own():
    task, widths = Task(pretrained("apertus")), []
    task.on_train_epoch_end = lambda: widths.append(len(task.net.model.layers[1].mlp.up_proj.weight.to_local()))
    check(task, strategy=DDPStrategy(tensor_plan={"act_fn": "replicated_with_grad_allreduce"}), **TENSOR)
    assert widths == [24]
    whole_attention = DDPStrategy(tensor_plan={"[qkvo]_proj": "replicate"})
    refused("same values", MODELS["qwen3"](), strategy=whole_attention, **TENSOR)


@CASES.add
def a_compiled_model():
    net = pretrained("llama", num_hidden_layers=1, tie_word_embeddings=True)
    expected, _ = in_one_process(Task(net), samples()[:8])
    net.compile(backend="eager")
    assert_same(fit(Task(net), samples()[:8], **TENSOR).full_state_dict(), expected, 1e-5)
    torch.compiler.reset()


@CASES.add
def what_a_hugging_face_model_cannot_do():
    eager = MODELS["llama"]()
    eager.set_attn_implementation("eager")
    refused("attn_implementation='sdpa'", eager, **CONTEXT)
    refused("output_router_logits", pretrained("mixtral", output_router_logits=True), **CONTEXT)
    dora = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True)
    eager.config.output_attentions = True
    refused("some of the heads", eager, **TENSOR)
    refused("cannot split 'net.model.layers.0.self_attn'", pretrained("cohere", use_qk_norm=True), **TENSOR)
    refused("plain LoRA", peft.get_peft_model(MODELS["llama"](), dora), **TENSOR)


@under_both
def a_plugins_own_engine_is_refused(degree):
    class Alone(DDPStrategy):
        def setup(self, module, optimizer, site):
            return Engine(module, optimizer, site)

    refused("Engine does not split a model", MODELS["llama"](), strategy=Alone(), **degree)


@CASES.add
def a_tensor_group_on_two_nodes_is_refused():
    class Cyclic(DDPStrategy):
        def setup(self, module, optimizer, site):
            return super().setup(module, optimizer, replace(site, plan=replace(site.plan, node_rank=dist.get_rank())))

    refused("on two nodes", MODELS["llama"](), strategy=Cyclic(), **TENSOR)


# Plain models.


class Fused(Attention):
    def __init__(self):
        nn.Module.__init__(self)
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, mask):
        q, k, v = (one.unflatten(2, (-1, 8)).transpose(1, 2) for one in self.qkv(x).chunk(3, -1))
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


@CASES.add
def a_fused_projection_is_refused_and_its_fix_works():
    plan = {"qkv": ColwiseParallel(), "out": RowwiseParallel()}
    net = Plain(Fused)
    for block in net.blocks:
        nn.init.zeros_(block.attention.out.weight)  # The block's output shows nothing.
    refused("output_layouts=Replicate", net, strategy=DDPStrategy(tensor_plan=plan), **TENSOR)
    plan = {"qkv": ColwiseParallel(output_layouts=Replicate()), "out": RowwiseParallel(input_layouts=Replicate())}
    check(Task(Plain(Fused)), strategy=DDPStrategy(tensor_plan=plan), **TENSOR)


class Normed(Attention):
    def __init__(self):
        super().__init__()
        self.q_norm = nn.RMSNorm(8)

    def forward(self, x, mask):
        q, k, v = (layer(x).unflatten(2, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(self.q_norm(q), k, v, mask).transpose(1, 2).flatten(2))


@CASES.add
def a_whole_weight_on_split_heads_is_refused_and_its_fix_works():
    for precision in ("32-true", "bf16-mixed"):
        strategy = DDPStrategy(tensor_plan=PLAIN_PLAN)
        refused(r"net.blocks.\*.attention.q_norm", Plain(Normed), strategy=strategy, precision=precision, **TENSOR)
    plan = {**PLAIN_PLAN, "net.blocks.*.attention.q_norm": "replicated_with_grad_allreduce"}
    check(Task(Plain(Normed)), strategy=DDPStrategy(tensor_plan=plan), **TENSOR)


@CASES.add
def torchs_other_styles():
    """Sequence parallel, in the MLPs."""
    plan = {
        "mlp.0": SequenceParallel(),
        "mlp.1": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "mlp.3": RowwiseParallel(),
        "mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)),
    }
    net = Plain()
    for block in net.blocks:
        block.mlp.insert(0, nn.LayerNorm(32))
    check(Task(net), samples(length=12), strategy=DDPStrategy(tensor_plan=plan), **TENSOR)


@CASES.add
def plans_that_cannot_work():
    for words, plan in (
        (r"Did you mean 'net.blocks.\*.mlp'", {"net.block.*.mlp": ColwiseParallel()}),
        ("not a plain nn.Linear", {"mlp": ColwiseParallel()}),
        ("the style 'columns'", {"mlp.0": "columns"}),
        ("the style <class", {"mlp.0": ColwiseParallel}),
        ("does not map", ["mlp.0"]),
    ):
        refused(words, Plain(), strategy=DDPStrategy(tensor_plan=plan), **TENSOR)
    refused("tensor_plan=", Plain(), **TENSOR)
    refused("bucket_cap_mb", MODELS["llama"](), strategy=DDPStrategy(bucket_cap_mb=1), **TENSOR)
    tied = {"embed_tokens": "colwise_gather_output", "lm_head": "colwise_gather_output"}
    refused("in two ways", MODELS["llama"](), strategy=DDPStrategy(tensor_plan=tied), **TENSOR)


@CASES.add
def a_step_reads_split_weights_whole_and_cannot_write_them():
    def with_decay(net, batch):
        return own_loss(net, batch) + 1e-3 * sum(one.square().sum() for one in net.parameters())

    def writing(net, batch):
        net.lm_head.weight.data.mul_(0.5)

    check(Task(MODELS["llama"](), loss=with_decay), **TENSOR)
    with pytest.raises(ConfigurationError, match="outside the step"):
        fit(Task(MODELS["llama"](), loss=writing), samples(), **TENSOR)


def rotate(x, angles):
    return x * angles.cos() + x.roll(1, -1) * angles.sin()


class Rotary(Attention):
    def forward(self, x, mask, positions=None):
        angles = (torch.arange(x.size(1)) if positions is None else positions)[:, None] * torch.linspace(0, 1, 8)
        q, k, v = (layer(x).unflatten(2, (-1, 8)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        attended = F.scaled_dot_product_attention(rotate(q, angles), rotate(k, angles), v, mask)
        return self.out(attended.transpose(1, 2).flatten(2))


class ByHand(Attention):
    def forward(self, x, mask):
        return self.out((self.q(x) @ self.k(x).mT).softmax(-1) @ self.v(x))


class Convolved(nn.Module):
    def __init__(self, last=nn.Identity):
        super().__init__()
        self.convolution, self.last = nn.Conv1d(32, 32, 3, padding=1), last(32)
        nn.init.zeros_(self.convolution.weight)

    def forward(self, x, mask):
        return self.last(self.convolution(x.mT)).mT


class WithAuxiliaryLoss(Attention):
    def forward(self, x, mask):
        self.penalties = [self.q(x).square().mean()] if self.training else []
        return super().forward(x, mask)


@under_both
def values_that_leave_a_block_by_another_way(degree):
    strategy = partial(DDPStrategy, tensor_plan=PLAIN_PLAN)
    refused("keeps a tensor in '.*penalties'", Plain(WithAuxiliaryLoss), strategy=strategy(), **degree)
    net = Plain()
    net.blocks[0].attention.q.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="a hook on a Linear"):
        fit(Task(net), samples()[:4], strategy=strategy(), **degree)


class Recomputed(Attention):
    def forward(self, x, mask):
        return checkpoint(super().forward, x, mask, use_reentrant=False)


class Torchs(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, x, mask):
        return self.attention(x, x, x, attn_mask=~mask.expand(-1, 4, -1, -1).flatten(0, 1), need_weights=False)[0]


@CASES.add
def blocks_that_need_the_whole_sequence_are_refused_and_the_fixes_work():
    for attention in (Rotary, ByHand, Convolved):
        refused("context_plan", Plain(attention), **CONTEXT)
    refused("BatchNorm1d", Plain(partial(Convolved, nn.BatchNorm1d)), **CONTEXT)
    refused("Checkpoint whole blocks", Plain(Recomputed), **CONTEXT)
    check(Task(Plain(ByHand)), strategy=DDPStrategy(context_plan={"blocks.*.mlp": 1}), **CONTEXT)
    net = Plain(Rotary)
    for block in net.blocks:
        block.attention.register_forward_pre_hook(lambda _, inputs: (*inputs, torch.arange(inputs[0].size(1))))
    check(Task(net), strategy=DDPStrategy(context_plan={"attention": {"x": 1, "positions": 0}}), **CONTEXT)


@CASES.add
def torchs_own_attention():
    check(Task(Plain(Torchs)), **CONTEXT)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0.0)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    net = nn.ModuleDict({"embed": nn.Embedding(VOCABULARY, 32), "encoder": encoder, "head": nn.Linear(32, VOCABULARY)})

    def loss(net, batch):
        causal = nn.Transformer.generate_square_subsequent_mask(13)
        logits = net.head(net.encoder(net.embed(batch["input_ids"].T), causal, is_causal=True))
        return F.cross_entropy(logits[:-1].permute(1, 2, 0), batch["labels"][:, 1:])

    check(Task(copy.deepcopy(net), loss=loss), **CONTEXT)
    plan = {"linear1": "colwise", "linear2": "rowwise"}
    check(Task(net, loss=loss), strategy=DDPStrategy(tensor_plan=plan), **TENSOR)


@under_both
def a_hand_written_loop_with_torchs_clipping(degree):
    net = MODELS["qwen3"]()
    expected, _ = in_one_process(Task(net), samples(), clip=1.5)
    runtime = Runtime(accelerator="cpu", strategy="fsdp", **degree)
    model, optimizer = runtime.setup(net, Task(net).configure_optimizers())
    for rows in runtime.setup_dataloaders(DataLoader(samples(), 4)):
        optimizer.zero_grad()
        runtime.backward(model(**rows).loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.5)
        optimizer.step()
    assert_same({f"net.{name}": one for name, one in runtime.full_state_dict(model).items()}, expected, 1e-5)


test_on_two_ranks = rank_tests(CASES)
