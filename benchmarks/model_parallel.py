"""Times a Llama's step under tensor and context parallel, beside the same layout written by hand.

    python benchmarks/model_parallel.py [--accelerator cuda] [--rounds 20] [--only tensor context]

Each round times one step of each, in turns. It exits with 1 if a ratio's whole 95% interval is below the target.
"""

import argparse
import statistics
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
import transformers
from ratios import Ratio
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn import functional as F

from accelerator_connector import Runtime, launch

TARGET = 0.97
#: Name -> the strategy, and the sizes of the data, context and tensor axes.
LAYOUTS = {
    "tensor": ("ddp", 1, 1, 2),
    "context": ("ddp", 1, 2, 1),
    "tensor-fsdp": ("fsdp", 2, 1, 2),
    "context-fsdp": ("fsdp", 2, 2, 1),
    "tensor-context": ("fsdp", 1, 2, 2),
}


def llama(hidden):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": 4, "vocab_size": 4096}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=4, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def split_layers(model, mesh):
    """With one all-reduce for the inputs of q, k and v, and the logits left split."""
    replicated = {"input_kwarg_layouts": {"hidden_states": Replicate()}}
    plan = {
        "model.embed_tokens": tp.RowwiseParallel(input_layouts=Replicate()),
        "model.layers.*.self_attn": tp.PrepareModuleInput(
            **replicated, desired_input_kwarg_layouts={"hidden_states": Replicate()}
        ),
        "model.layers.*.mlp": tp.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
        "model.layers.*.self_attn.[qkv]_proj": tp.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": tp.RowwiseParallel(),
        "model.layers.*.mlp.gate_proj": tp.ColwiseParallel(),
        "model.layers.*.mlp.up_proj": tp.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": tp.RowwiseParallel(),
        "lm_head": tp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    tp.parallelize_module(model, mesh, plan)


def use_ulysses(model, mesh):
    def swap(tensor, cut, joined):
        parts = torch.stack(tensor.chunk(mesh.size(), cut))
        return torch.cat(all_to_all_single_autograd(parts, None, None, mesh.get_group()).unbind(), joined)

    def attend(module, query, key, value, mask, scaling, **_):
        whole = [swap(one, 1, 2) for one in (query, key, value)]
        output = F.scaled_dot_product_attention(*whole, is_causal=True, scale=scaling, enable_gqa=True)
        return swap(output, 2, 1).transpose(1, 2), None

    transformers.AttentionInterface.register("ulysses", attend)
    model.config._attn_implementation = "ulysses"


def step_by_hand(layout, model, tokens):
    strategy, data, context, tensor = layout
    kind, model = tokens.device.type, model.to(tokens.device)
    mesh = init_device_mesh(kind, (data * context, tensor), mesh_dim_names=("data", "tensor"))
    sequence = init_device_mesh(kind, (data, context, tensor), mesh_dim_names=("rest", "context", "others"))["context"]
    if tensor > 1:
        split_layers(model, mesh["tensor"])
    if context > 1:
        use_ulysses(model, sequence)
    if strategy == "fsdp":
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh["data"])
    elif context > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    groups = [[one for one in model.parameters() if one.dim() == dims] for dims in (1, 2)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups])
    whole = tokens, F.pad(tokens[:, 1:], (0, 1), value=-100), torch.arange(tokens.size(1), device=kind)[None]
    inputs, targets, positions = (one.chunk(context, 1)[sequence.get_local_rank()] for one in whole)
    share = context / (whole[1] >= 0).sum()

    def step():
        with tp.loss_parallel() if tensor > 1 else nullcontext():
            logits = model(inputs, position_ids=positions).logits
            total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
            loss = (total.to_local() if tensor > 1 else total) * share
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(name, options):
    """Each round's seconds for a step by hand, and for one of ours."""
    strategy, _, context, tensor = layout = LAYOUTS[name]
    runtime = Runtime(
        accelerator=options.accelerator, strategy=strategy, tensor_parallel=tensor, context_parallel=context
    )
    plain = llama(options.hidden)
    model, optimizer = runtime.setup(plain, torch.optim.AdamW(plain.parameters()))
    tokens = torch.randint(4096, (2, options.tokens)).to(runtime.device)

    def ours():
        runtime.backward(loss := model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def timed(step):
        dist.barrier()
        start = time.perf_counter()
        loss = runtime.all_reduce(step().cpu()).item()
        return time.perf_counter() - start, loss

    steps, rounds = [step_by_hand(layout, llama(options.hidden), tokens), ours], []
    for index in range(4 + options.rounds):
        results = {step: timed(step) for step in steps[:: -1 if index % 2 else 1]}
        (by_hand, expected), (own, loss) = map(results.get, steps)
        assert index > 3 or abs(loss - expected) < 1e-3 * expected, "The two do not train alike."
        rounds.append((by_hand, own))
    return list(zip(*rounds[4:], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1024, help="in each of a batch's two sequences")
    parser.add_argument("--only", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    options, verdicts = parser.parse_args(), []
    for name in options.only:
        _, data, context, tensor = LAYOUTS[name]
        by_hand, own = launch(measure, name, options, devices=data * context * tensor)[0]
        ratio, seconds = Ratio.of(by_hand, own), statistics.median(by_hand)
        verdicts.append(verdict := ratio.verdict(TARGET, at_least=True))
        print(f"{name:15} {ratio} of the speed by hand, at least {TARGET}: {verdict}; {seconds:.2f} s a step")
    return "missed" in verdicts


if __name__ == "__main__":
    sys.exit(main())
