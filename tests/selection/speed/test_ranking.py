"""Which layouts are ranked, and which of them `auto` takes."""

import pickle
import time
from itertools import product

import pytest
from torch.nn import Linear

from accelerator_connector import ConfigurationError, Machine, ModelSize, estimate_memory, estimate_speed
from accelerator_connector.selection.speed.devices import MODELS
from accelerator_connector.strategies import FSDPStrategy
from tests.processes import python
from tests.selection.situations import plan, refusal

SMALL = ModelSize("124M", layers=12, hidden=768, heads=12, ffn=3072, gated=False, vocab=50257)
MIDDLE = ModelSize("8.03B", layers=32, hidden=4096, heads=32, kv_heads=8, ffn=14336, gated=True, vocab=128256)
LARGE = ModelSize("70.55B", layers=80, hidden=8192, heads=64, kv_heads=8, ffn=28672, gated=True, vocab=128256)
NODE = Machine(cuda=8, device_name="H100", network="3200Gbps")
SLOW_NETWORK = Machine(cuda=8, device_name="H100", network="100Gbps")
JOBS = [
    (SMALL, (8, 1024), 1, NODE),
    (SMALL, (1, 128), 4, SLOW_NETWORK),
    (MIDDLE, (1, 4096), 1, NODE),
    (MIDDLE, (2, 2048), 8, SLOW_NETWORK),
    (LARGE, (1, 4096), 128, NODE),
]
pytestmark = pytest.mark.filterwarnings("ignore:For .* under")


def planned(model, batch, nodes=1, machine=NODE, **more):
    return plan(machine=machine, model=model, batch=batch, num_nodes=nodes, precision="bf16-mixed", **more)


def keywords(row):
    """A row's flags, read as a script would read them."""
    return eval(f"dict({row.flags})", {"FSDPStrategy": FSDPStrategy})


@pytest.mark.parametrize(("model", "batch", "nodes", "machine"), JOBS)
def test_each_rows_flags_give_its_memory_its_speed_and_the_same_step(model, batch, nodes, machine):
    rows = planned(model, batch, nodes, machine, accumulate_grad_batches=2).memory.ranking.rows
    assert len({row.flags for row in rows}) == len(rows) > 5
    speeds = [row.speed.tokens_per_second for row in rows]
    assert speeds == sorted(speeds, reverse=True)
    for row in rows:
        flags = {"accumulate_grad_batches": 2, "num_nodes": nodes, "precision": "bf16-mixed", **keywords(row)}
        size = flags.pop("batch_size", batch[0])
        speed = estimate_speed(model, machine=machine, sequence_length=batch[1], batch_size=size, **flags)
        assert speed.tokens_per_step == batch[0] * batch[1] * 2 * 8 * nodes
        assert speed.tokens_per_second == pytest.approx(row.speed.tokens_per_second)
        memory = estimate_memory(model, world_size=8 * nodes, batch=(size, batch[1]), **flags)
        assert memory.peak == pytest.approx(row.memory.peak) and memory.peak <= 72e9


def test_every_kind_of_layout_is_listed():
    rows = planned(MIDDLE, (1, 2048), 4, accumulate_grad_batches=4).memory.ranking.rows
    listed = " ".join(row.flags for row in rows)
    for words in ("'fsdp'", "'fsdp_hybrid'", "no_reshard", "'ddp'", "tensor_parallel=8", "context_parallel=2"):
        assert words in listed
    assert "activation_checkpointing=True" in listed and "batch_size=4" in listed


@pytest.mark.parametrize(("job", "scale"), product(JOBS, (None, 1, 8)))
def test_auto_takes_the_simplest_layout_that_ties_with_the_fastest_that_it_may_take(job, scale):
    _, batch, nodes, _ = job
    size = scale and scale * batch[0] * 8 * nodes
    found = planned(*job, global_batch_size=size)
    layout, rows = found.memory.layout, found.memory.ranking.rows
    assert (found.family, found.options, found.degrees) == (
        layout.strategy.family,
        layout.strategy.options,
        layout.degrees,
    )
    assert layout.batch_size * layout.accumulation * found.mesh.data_shards == (size or batch[0] * 8 * nodes)
    if size is None:
        assert (layout.degrees, layout.batch_size, layout.accumulation) == ((1, 1), batch[0], 1)
        rows = [row for row in rows if "parallel" not in row.flags and "batch_size" not in row.flags]
    taken = next(row for row in rows if row.layout == layout)
    tie = rows[0].speed.tokens_per_second * (1 - rows[0].speed.error / 2)
    assert taken.speed.tokens_per_second >= tie
    assert all(row.speed.tokens_per_second < tie for row in rows if row.complexity < taken.complexity)
    assert found.decision("speed").row == ("fastest" if taken is rows[0] else "simplest-of-a-tie")
    assert pickle.loads(pickle.dumps(found)).explain() == found.explain()


def test_a_small_model_stays_with_ddp_although_another_is_a_little_faster():
    found = planned(SMALL, (16, 1024))
    assert (found.strategy, found.decision("speed").row) == ("ddp", "simplest-of-a-tie")
    assert found.memory.advice == ""


def test_speed_overrules_the_least_sharding():
    by_memory = planned(ModelSize("2B"), (1, 512), 2, Machine(cuda=8, device_memory="80GB"))
    by_speed = planned(ModelSize("2B"), (1, 512), 2, NODE)
    assert (by_memory.strategy, by_speed.strategy) == ("ddp", "ddp_fully_sharded")
    assert "strategy='fsdp" in by_speed.summary()


def test_degrees_and_the_micro_batch_are_advised_until_there_is_a_global_batch_size():
    job = (SMALL, (1, 256), 1, NODE)
    advised = planned(*job, accumulate_grad_batches=16)
    assert advised.memory.layout[2:] == (1, 16)
    assert "batch_size=16, accumulate_grad_batches=1 would be about" in advised.summary()
    assert "only under global_batch_size=128" in advised.explain().replace("\n ", "").replace("  ", " ")
    taken = planned(*job, global_batch_size=128)
    assert taken.memory.layout[2:] == (16, 1) and not taken.memory.advice
    held = planned(*job, global_batch_size=128, accumulate_grad_batches=16)
    assert held.memory.layout[2:] == (1, 16) and "accumulate_grad_batches=16 keeps auto from it" in held.memory.advice


def test_a_global_batch_size_lets_auto_split_a_sequence_that_fits_no_other_way():
    job = {"machine": NODE, "model": MIDDLE, "batch": (1, 131072), "num_nodes": 4, "precision": "bf16-mixed"}
    with pytest.raises(ConfigurationError, match="No strategy that auto chooses from fits"):
        plan(**job)
    found = plan(**job, global_batch_size=32)
    assert found.degrees.ranks > 1 and found.memory.layout.accumulation == found.degrees.ranks
    assert found.for_memory(None).degrees == (1, 1)


def test_a_global_batch_that_is_smaller_than_the_job_takes_degrees_or_is_refused():
    assert planned(MIDDLE, (1, 4096), 4, global_batch_size=8).mesh.data_shards <= 8
    for more in ({"strategy": "fsdp"}, {"tensor_parallel": 1, "context_parallel": 1}):
        with pytest.raises(ConfigurationError, match="global_batch_size=8 is not a multiple of"):
            planned(MIDDLE, (1, 4096), 4, global_batch_size=8, **more)


@pytest.mark.parametrize("degree", [1, 2, 8])
def test_a_named_degree_stays(degree):
    found = planned(LARGE, (1, 4096), 16, SLOW_NETWORK, global_batch_size=256, tensor_parallel=degree)
    assert found.tensor_parallel == degree
    assert {row.layout.degrees.tensor for row in found.memory.ranking.rows if row.allowed} == {degree}


@pytest.mark.parametrize("name", ["fsdp", "ddp_spawn", "deepspeed_stage_3", "dp", "pipeline", "horovod"])
def test_a_named_strategy_stays_and_is_ranked_among_the_others(name):
    found = planned(SMALL, (8, 128), strategy=name, global_batch_size=64)
    assert found == plan(machine=NODE, strategy=name, precision="bf16-mixed") and found.memory.layout is None
    assert found.decision("speed").row == "named-stays"
    assert sum(row["planned"] for row in found.to_dict()["ranking"]["layouts"]) == 1


def test_the_options_that_the_user_gave_are_kept_in_the_advice():
    strategy = FSDPStrategy(auto_wrap_policy={Linear}, hybrid=True)
    rows = planned(MIDDLE, (1, 2048), 2, strategy=strategy).memory.ranking.rows
    assert all(("auto_wrap_policy={Linear}" in row.flags) == ("FSDP" in row.flags) for row in rows)
    assert not any("'fsdp" in row.flags for row in rows)


def test_one_rank_keeps_its_strategy():
    job = {"machine": NODE, "model": ModelSize("1B"), "devices": 1, "precision": "bf16-mixed"}
    found = plan(**job, batch=(1, 128), global_batch_size=8)
    assert (found.strategy, found.memory.layout.batch_size) == ("single_device", 8)
    assert {row.allowed for row in found.memory.ranking.rows if "FSDP" in row.flags} == {False}
    with pytest.raises(ConfigurationError, match="activation_checkpointing=True"):
        plan(**job, batch=(16, 2048))


@pytest.mark.parametrize(("size", "nodes"), [("1B", 1), ("7B", 1), ("20B", 2), ("70B", 4)])
@pytest.mark.parametrize(
    ("name", "batch", "said"), [("H100", None, "No batch was given"), ("GeForce 256", (1, 64), "no figures for")]
)
def test_where_speed_is_unknown_memory_chooses_alone_and_the_plan_says_why(size, nodes, name, batch, said):
    found = planned(ModelSize(size), batch, nodes, Machine(cuda=8, device_memory="80GB", device_name=name))
    unnamed = planned(ModelSize(size), batch, nodes, Machine(cuda=8, device_memory="80GB"))
    assert found == unnamed and found.decisions[:-1] == unnamed.decisions
    assert said in found.decision("speed").reason and found.memory.ranking is None


@pytest.mark.parametrize("name", MODELS)
def test_a_known_device_has_its_makers_memory_unless_another_is_given(name):
    limit = plan(machine=Machine(cuda=1, device_name=name), model="1M").memory.limit
    assert 16e9 <= limit <= 256e9
    assert plan(machine=Machine(cuda=1, device_name=name, device_memory="3GB"), model="1M").memory.limit == 3e9
    assert plan(machine=Machine(cuda=1, device_name=name), model="1M", accelerator="cpu").memory.limit is None


@pytest.mark.parametrize("batch", [(2, 512), [2, 512], "2x512", " 2 X 512 ", ("2", "512"), "2\u00d7512"])
def test_a_sizes_batch_may_be_typed_in_several_ways(batch):
    assert estimate_memory(SMALL, batch=batch) == estimate_memory(SMALL, batch=(2, 512))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": SMALL, "batch": (0, 8)}, "cannot run batch=(0, 8)"),
        ({"model": SMALL, "batch": (1.5, 8)}, "cannot run batch=(1.5, 8)"),
        ({"model": SMALL, "batch": (1, 8), "global_batch_size": 0}, "global_batch_size=0 is not"),
        ({"model": SMALL, "global_batch_size": 8}, "but no batch"),
        ({"global_batch_size": 8}, "No model was given for global_batch_size"),
        ({"model": SMALL, "batch": (1, 8), "global_batch_size": 16, "accumulate_grad_batches": 4}, "accumulates 2"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    assert message in str(refusal(machine=NODE, **arguments))


def test_ranking_70b_on_1024_gpus_is_quick_and_needs_no_torch():
    start = time.process_time()
    assert len(planned(LARGE, (1, 4096), 128, global_batch_size=4096).memory.ranking.rows) > 50
    assert time.process_time() - start < 0.2
    program = "import sys; from accelerator_connector import Machine, resolve;"
    program += "print(resolve(model='7B', batch=(1, 512), machine=Machine(cuda=8, device_name='H100')).explain());"
    assert "Layouts that fit" in python("-c", program + "assert 'torch' not in sys.modules").stdout


def test_a_refusal_names_the_smaller_micro_batch_that_fits():
    job = {"machine": NODE, "model": "7B", "precision": "bf16-mixed"}
    fix = refusal(**job, batch=(64, 4096)).fix
    assert "batch_size=2, accumulate_grad_batches=32 would fit" in fix and "global_batch_size=512" in fix
    assert "larger devices" not in fix and plan(**job, batch=(64, 4096), global_batch_size=512).memory.layout


def test_advice_agrees_with_an_accumulation_that_was_given_beside_a_global_batch_size():
    step = {"global_batch_size": 32, "accumulate_grad_batches": 2}
    for row in planned(MIDDLE, (1, 4096), 2, SLOW_NETWORK, **step).memory.ranking.rows:
        flags = {**step, **keywords(row)}
        assert (
            planned(MIDDLE, (flags.pop("batch_size", 1), 4096), 2, SLOW_NETWORK, **flags).degrees == row.layout.degrees
        )
    with pytest.raises(ConfigurationError, match="x 2 data shards"):
        planned(MIDDLE, (1, 4096), 2, tensor_parallel=8, **step)
