"""Times planning: a 70B model on 1,024 ranks from its config, one `resolve` call, and the whole `explain` process.

    python benchmarks/planning.py [--repeats 3] [--json]

Processes are timed by the wall clock, with their CPU time beside it. The status is 1 if a figure misses its target.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from accelerator_connector import Machine, ModelSize, resolve

EXPLAIN = (sys.executable, "-m", "accelerator_connector", "explain")
CLUSTER = ("--machine", "cuda=8,memory=80GB", "--num-nodes", "128", "--precision", "bf16-mixed")
BATCH = ("--batch", "1x1024")
# The shape of Llama 3 70B.
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
}
PARAMETERS = 70_553_706_496


def process(*command):
    """Its output, wall seconds, CPU seconds and peak resident megabytes."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as running:
        output = running.stdout.read()
        _, status, usage = os.wait4(running.pid, 0)
        running.returncode = os.waitstatus_to_exitcode(status)
    assert running.returncode == 0, command
    resident = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, resident


def medians(repeats, *command):
    outputs, *figures = zip(*(process(*command) for _ in range(repeats)), strict=True)
    return outputs[0], *map(statistics.median, figures)


def microseconds(**arguments):
    machine = Machine(cuda=8, device_memory="80GB")
    timer = timeit.Timer(lambda: resolve(env={}, machine=machine, **arguments), timer=time.process_time)
    return statistics.median(timer.repeat(repeat=9, number=200)) / 200 * 1e6


def ranking_milliseconds():
    """With a `global_batch_size`, so that every degree and micro-batch is tried."""
    model = ModelSize(PARAMETERS, layers=80, hidden=8192, heads=64, kv_heads=8, ffn=28672, gated=True, vocab=128256)
    job = {"machine": Machine(cuda=8, device_name="H100"), "num_nodes": 128, "precision": "bf16-mixed", "env": {}}
    timer = timeit.Timer(
        lambda: resolve(model=model, batch=(1, 4096), global_batch_size=4096, **job), timer=time.process_time
    )
    return statistics.median(timer.repeat(repeat=9, number=1)) * 1000


def figures(repeats):
    """Each one's name, value, unit and target."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        output, wall, cpu, resident = medians(repeats, *EXPLAIN, "--model", folder, *CLUSTER, *BATCH, "--json")
        _, ranked, _, _ = process(*EXPLAIN, "--model", folder, "--machine", "cuda=8,device=H100", *CLUSTER[2:], *BATCH)
    plan = json.loads(output)
    assert (plan["strategy"], plan["world_size"]) == ("ddp_fully_sharded", 1024)
    assert plan["memory"]["strategies"]["ddp"]["parameters"] == 4 * PARAMETERS
    yield "70B on 1,024 ranks, from its config", wall, "s", 15
    yield "  its CPU time", cpu, "s", None
    yield "  its peak memory", resident, "MB", 1000
    yield "  with its layouts ranked", ranked, "s", None
    yield "ranking ModelSize 70B on 1,024 GPUs", ranking_milliseconds(), "ms", 200
    yield "one resolve", microseconds(), "us", 200
    yield "one resolve of ModelSize('70B')", microseconds(model=ModelSize("70B"), num_nodes=128), "us", 200
    for name, words in (("explain", ()), ("explain --model 70B", ("--model", "70B", *CLUSTER))):
        _, wall, cpu, _ = medians(3 * repeats, *EXPLAIN, *words)
        yield f"{name}, whole process", 1000 * wall, "ms", None
        yield "  its CPU time", 1000 * cpu, "ms", None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    found = list(figures(arguments.repeats))
    if arguments.json:
        print(json.dumps([dict(zip(("name", "value", "unit", "target"), row, strict=True)) for row in found], indent=2))
    else:
        for name, value, unit, target in found:
            verdict = "" if target is None else f"under {target:,}: {'met' if value < target else 'missed'}"
            print(f"{name:38}{value:8.1f} {unit:3} {verdict}".rstrip())
    return int(any(target and value >= target for _, value, _, target in found))


if __name__ == "__main__":
    sys.exit(main())
