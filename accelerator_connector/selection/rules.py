"""The decision tables, in the order in which resolving consults them.

Every row that depends on the strategy lists its families by name. So a new family matches no row, and fails the
audit, until its rows in the strategy, mesh, precision and batch norm tables are stated.
"""

from ..environments.detection.catalog import TABLE as ENVIRONMENT
from ..tables import Refuse, Row, Table
from .catalog import ACCELERATORS, DEVICE_KINDS, FAMILIES, PRECISIONS

AS_NAMED = "as named"
AS_PLANNED = "as planned"

_SPANS = "one_rank one_node many_nodes"
_MANY_RANKS = "one_node many_nodes"
_DEVICE_KINDS = " ".join(DEVICE_KINDS)
_FAMILIES = " ".join(FAMILIES)
_XLA = "single_tpu tpu_spawn"

_ANY_ACCELERATOR = {"accelerator": None}
_ANY_STRATEGY = {"strategy": None}
_ON_THE_CPU = {"accelerator": "cpu"}
_ONE_RANK = ({"devices": 1}, {"num_nodes": None}, {"environment": "local"})

# The formatter would give each axis a line of its own, and a row would no longer read as one.
# fmt: off
ACCELERATOR = Table(
    "accelerator",
    "Which kind of device?",
    {
        "asked": " ".join(ACCELERATORS),
        "strategy_runs_on": "any torch cuda_cpu tpu ipu",
        "gpu": "none cuda mps",
        "tpu": "no yes emulated",
        "ipu": "no yes",
        "job": "alone shared",
    },
    [
        Row("cpu", "cpu", "The CPU was asked for.", asked="cpu"),
        Row("cuda", "cuda", "A GPU was asked for, and there is a CUDA one.", asked="gpu cuda", gpu="cuda"),
        Row("mps", "mps", "A GPU was asked for, and there is Apple's.", asked="gpu mps", gpu="mps"),
        Row("tpu", "tpu", "A TPU was asked for, and there is one.", asked="tpu", tpu="yes"),
        Row("tpu-emulated", "tpu", "PJRT_DEVICE=CPU is set, so XLA's CPU devices stand in for a TPU.",
            asked="tpu", tpu="emulated"),
        Row("ipu", "ipu", "An IPU was asked for, and there is one.", asked="ipu", ipu="yes"),
        Row("no-gpu", Refuse("", (_ANY_ACCELERATOR,)), "No GPU is visible.", asked="gpu", gpu="none"),
        Row("no-cuda", Refuse("", (_ANY_ACCELERATOR,)), "No CUDA GPU is visible.", asked="cuda", gpu="none mps"),
        Row("no-mps", Refuse("", (_ANY_ACCELERATOR,)), "There is no Apple GPU.", asked="mps", gpu="none cuda"),
        Row("no-tpu", Refuse("To rehearse on XLA's CPU devices, set PJRT_DEVICE=CPU.", (_ANY_ACCELERATOR,)),
            "There is no TPU.", asked="tpu", tpu="no"),
        Row("no-ipu", Refuse("", (_ANY_ACCELERATOR,)), "There is no IPU.", asked="ipu", ipu="no"),
        Row("auto-tpu", "tpu", "A TPU is the best device here that the strategy runs on.",
            asked="auto", strategy_runs_on="any tpu", tpu="yes"),
        Row("auto-tpu-emulated", "tpu",
            "The strategy runs on XLA, and with PJRT_DEVICE=CPU its CPU devices stand in for a TPU.",
            asked="auto", strategy_runs_on="tpu", tpu="emulated"),
        Row("auto-no-tpu", Refuse("To rehearse on XLA's CPU devices, set PJRT_DEVICE=CPU.", (_ANY_STRATEGY,)),
            "The strategy needs a TPU, and there is none.", asked="auto", strategy_runs_on="tpu", tpu="no"),
        Row("auto-ipu", "ipu", "An IPU is the best device here.",
            asked="auto", strategy_runs_on="any", tpu="no emulated", ipu="yes"),
        Row("auto-ipu-needed", "ipu", "The strategy needs an IPU, and there is one.",
            asked="auto", strategy_runs_on="ipu", ipu="yes"),
        Row("auto-no-ipu", Refuse("", (_ANY_STRATEGY,)), "The strategy needs an IPU, and there is none.",
            asked="auto", strategy_runs_on="ipu", ipu="no"),
        Row("auto-cuda", "cuda", "A CUDA GPU is the best device here.",
            asked="auto", strategy_runs_on="any", gpu="cuda", tpu="no emulated", ipu="no"),
        Row("auto-mps", "mps", "Apple's GPU (MPS) is the best device here.",
            asked="auto", strategy_runs_on="any", gpu="mps", tpu="no emulated", ipu="no", job="alone"),
        Row("auto-past-mps", "cpu", "Apple's GPU (MPS) cannot serve a launcher's ranks, so they use the CPU.",
            asked="auto", strategy_runs_on="any", gpu="mps", tpu="no emulated", ipu="no", job="shared"),
        Row("auto-cpu", "cpu", "No accelerator is visible.",
            asked="auto", strategy_runs_on="any", gpu="none", tpu="no emulated", ipu="no"),
        Row("fit-cuda", "cuda", "A CUDA GPU is the best device here that the strategy runs on.",
            asked="auto", strategy_runs_on="torch cuda_cpu", gpu="cuda"),
        Row("fit-mps", "mps", "Apple's GPU (MPS) is the best device here that the strategy runs on.",
            asked="auto", strategy_runs_on="torch", gpu="mps", job="alone"),
        Row("fit-shared-past-mps", "cpu", "Apple's GPU (MPS) cannot serve a launcher's ranks, so they use the CPU.",
            asked="auto", strategy_runs_on="torch", gpu="mps", job="shared"),
        Row("fit-past-mps", "cpu", "The strategy does not run on Apple's GPU (MPS), so it uses the CPU.",
            asked="auto", strategy_runs_on="cuda_cpu", gpu="mps"),
        Row("fit-cpu", "cpu", "No GPU is visible.", asked="auto", strategy_runs_on="torch cuda_cpu", gpu="none"),
    ],
)

LAYOUT = Table(
    "layout",
    "What decides how many ranks there are?",
    {
        "started": "nothing allocation by_hand tasks ranks",
        "processes_on_a_node": "one several",
        "nodes_asked": "one many",
    },
    [
        Row("no-launcher", "flags", "No launcher started this process, so devices and num_nodes decide.",
            started="nothing"),
        Row("allocation", "flags", "An allocation is not a launch: only this process runs, and the flags decide.",
            started="allocation", nodes_asked="one"),
        Row("allocation-many-nodes", Refuse("", ({"num_nodes": None},)),
            "An allocation is not a launch: nothing has started a process on the other nodes.",
            started="allocation", nodes_asked="many"),
        Row("by-hand", "hand", "The ranks were numbered by hand, so the flags' counts win over WORLD_SIZE.",
            started="by_hand"),
        Row("task-for-each-node", "node", "The scheduler started one process on each node, which has all its devices.",
            started="tasks", processes_on_a_node="one"),
        Row("task-for-each-rank", "launcher", "The scheduler started several processes on a node: each is one rank.",
            started="tasks", processes_on_a_node="several"),
        Row("final-counts", "launcher", "The launcher started every rank, and its counts are final.", started="ranks"),
    ],
)

_CUDA_OR_CPU_ONLY = "ddp ddp_sharded ddp_fully_sharded deepspeed dp ddp2 horovod pipeline"
STRATEGY = Table(
    "strategy",
    "Which algorithm?",
    {"asked": f"auto {_FAMILIES}", "accelerator": _DEVICE_KINDS, "span": _SPANS},
    [
        Row("auto-one-rank", "single_device", "One rank has nothing to synchronise.",
            asked="auto", accelerator="cpu cuda mps", span="one_rank"),
        Row("auto-many-ranks", "ddp", "For several ranks DDP communicates least: each holds the whole model.",
            asked="auto", accelerator="cpu cuda", span=_MANY_RANKS),
        Row("auto-one-tpu", "single_tpu", "One TPU device runs through XLA.",
            asked="auto", accelerator="tpu", span="one_rank"),
        Row("auto-many-tpus", "tpu_spawn", "XLA runs a replica on each TPU device.",
            asked="auto", accelerator="tpu", span=_MANY_RANKS),
        Row("ipu", "ipu", "poptorch drives all of a node's IPUs from one process.",
            asked="auto ipu", accelerator="ipu", span="one_rank"),
        Row("ipu-many-ranks", Refuse("", (*_ONE_RANK[1:], _ON_THE_CPU)), "IPUs are driven from one process.",
            asked="auto ipu", accelerator="ipu", span=_MANY_RANKS),
        Row("auto-mps-many-ranks", Refuse("", (_ON_THE_CPU,)), "Apple's GPU (MPS) cannot serve several ranks.",
            asked="auto", accelerator="mps", span=_MANY_RANKS),
        Row("single-device", AS_NAMED, "One process trains on one device.",
            asked="single_device", accelerator="cpu cuda mps", span="one_rank"),
        Row("single-device-many-ranks", Refuse("", (_ANY_STRATEGY, *_ONE_RANK)),
            "It has one rank; several would each train a model of their own.",
            asked="single_device", accelerator="cpu cuda mps", span=_MANY_RANKS),
        Row("ddp", AS_NAMED, "Each rank holds the whole model, and gradients are averaged.",
            asked="ddp", accelerator="cpu cuda"),
        Row("sharded", AS_NAMED, "Each rank holds the whole model, and its share of gradients and optimizer state.",
            asked="ddp_sharded", accelerator="cpu cuda"),
        Row("fully-sharded", AS_NAMED, "Each rank holds its share of parameters, gradients and optimizer state.",
            asked="ddp_fully_sharded", accelerator="cpu cuda"),
        Row("deepspeed", AS_NAMED, "DeepSpeed shards as much as its ZeRO stage says.",
            asked="deepspeed", accelerator="cpu cuda"),
        Row("dp", AS_NAMED, "One process splits each batch over its devices (on a CPU, over threads).",
            asked="dp", accelerator="cpu cuda", span="one_rank"),
        Row("dp-many-processes", Refuse("", ({"strategy": "ddp"}, {"strategy": "ddp2"}, *_ONE_RANK[1:])),
            "DP is one process on one node; several would each train a model of their own.",
            asked="dp", accelerator="cpu cuda", span=_MANY_RANKS),
        Row("ddp2", AS_NAMED, "Each node's one process splits the batch over its devices, and the nodes run DDP.",
            asked="ddp2", accelerator="cpu cuda"),
        Row("horovod", AS_NAMED, "Each rank holds the whole model, and Horovod averages the gradients.",
            asked="horovod", accelerator="cpu cuda"),
        Row("pipeline", AS_NAMED, "Each rank holds one stage of the model, and micro-batches flow through them.",
            asked="pipeline", accelerator="cpu cuda"),
        Row("not-on-mps", Refuse("", (_ON_THE_CPU, _ANY_STRATEGY)),
            "torch has no parallel training on Apple's GPU (MPS).", asked=_CUDA_OR_CPU_ONLY, accelerator="mps"),
        Row("not-on-tpu-or-ipu", Refuse("", (_ANY_STRATEGY, _ANY_ACCELERATOR)),
            "TPUs and IPUs have strategies of their own.",
            asked=f"single_device {_CUDA_OR_CPU_ONLY}", accelerator="tpu ipu"),
        Row("single-tpu", AS_NAMED, "One process trains on one TPU device.",
            asked="single_tpu", accelerator="tpu", span="one_rank"),
        Row("single-tpu-many-ranks", Refuse("", ({"strategy": "tpu_spawn"}, *_ONE_RANK)), "It has one rank.",
            asked="single_tpu", accelerator="tpu", span=_MANY_RANKS),
        Row("tpu-spawn", AS_NAMED, "XLA runs a replica on each TPU device.", asked="tpu_spawn", accelerator="tpu"),
        Row("needs-tpu", Refuse("", (_ANY_ACCELERATOR, _ANY_STRATEGY)), "It runs only on a TPU.",
            asked=_XLA, accelerator="cpu cuda mps ipu"),
        Row("needs-ipu", Refuse("", (_ANY_ACCELERATOR, _ANY_STRATEGY)), "It runs only on an IPU.",
            asked="ipu", accelerator="cpu cuda mps tpu"),
    ],
)

_TAKES_DEGREES = {"asked": "auto ddp ddp_fully_sharded", "accelerator": "cpu cuda"}
_NO_DEGREES = {"tensor_parallel": None, "context_parallel": None}
#: A refusal lists the nearest degrees that work in place of this.
NEAREST = "Use the nearest degrees that work, which the refusal lists."
_NEAREST = Refuse(NEAREST)
_OTHER_SHARDING = "ddp_sharded deepspeed pipeline"
_WHOLE_MODEL = f"single_device dp ddp2 horovod {_XLA} ipu"
MESH = Table(
    "mesh",
    "With tensor_parallel or context_parallel above 1, can the ranks form the groups?",
    {
        "asked": f"auto {_FAMILIES}",
        "accelerator": _DEVICE_KINDS,
        "ranks": "divided undivided",
        "tensor_groups": "in_a_node across_nodes",
        "hybrid_groups": "divided undivided",
    },
    [
        Row("groups", "groups", "Ranks of a tensor or context group work on one batch; the strategy joins the groups.",
            **_TAKES_DEGREES, ranks="divided", tensor_groups="in_a_node", hybrid_groups="divided"),
        Row("ranks-undivided", _NEAREST, "The product of the degrees must divide the number of ranks.",
            **_TAKES_DEGREES, ranks="undivided"),
        Row("tensor-across-nodes", _NEAREST,
            "A tensor group communicates in every layer, so it must be consecutive ranks on one node.",
            **_TAKES_DEGREES, ranks="divided", tensor_groups="across_nodes"),
        Row("hybrid-undivided", Refuse("", ({"strategy": "fsdp"},)),
            "The product of the degrees must divide the number of ranks that share a copy under hybrid sharding.",
            **_TAKES_DEGREES, ranks="divided", tensor_groups="in_a_node", hybrid_groups="undivided"),
        Row("other-sharding", Refuse("", ({"strategy": "fsdp"}, _NO_DEGREES)),
            "Of the strategies that divide a model, only FSDP works with the degrees.",
            asked=_OTHER_SHARDING, accelerator="cpu cuda"),
        Row("other-replicas", Refuse("", ({"strategy": "ddp"}, _NO_DEGREES)),
            "Of the strategies that keep a model whole, only DDP works with the degrees.",
            asked=_WHOLE_MODEL, accelerator="cpu cuda"),
        Row("other-device", Refuse("", (_NO_DEGREES,)), "The degrees work on CUDA GPUs and CPUs only.",
            asked=f"auto ddp ddp_fully_sharded {_OTHER_SHARDING} {_WHOLE_MODEL}", accelerator="mps tpu ipu"),
    ],
)

_USABLE = {"tensor_plan": "usable", "context_plan": "usable"}
SPLIT = Table(
    "split",
    "With a degree above 1 and a known model, can the model be split?",
    {**dict.fromkeys(_USABLE, "usable unusable"), "undivided": "nothing heads kv_heads ffn local_heads sequence"},
    [
        Row("divides", "split", "The degrees divide all that is known of the model's shape.",
            **_USABLE, undivided="nothing"),
        Row("no-plan", Refuse("Give the strategy a tensor_plan."), "It has no usable tensor plan.",
            tensor_plan="unusable"),
        Row("no-blocks", Refuse("Give the strategy a context_plan."),
            "It has no blocks that can run on a part of the sequence.", tensor_plan="usable", context_plan="unusable"),
        Row("heads", _NEAREST, "Each rank of a tensor group takes an equal number of whole heads.",
            **_USABLE, undivided="heads kv_heads"),
        Row("ffn", _NEAREST, "Each rank of a tensor group takes an equal part of the MLP.",
            **_USABLE, undivided="ffn"),
        Row("local-heads", _NEAREST,
            "In attention, a context group divides the heads that tensor parallel leaves to a rank.",
            **_USABLE, undivided="local_heads"),
        Row("sequence", Refuse("Or pad the sequences to a multiple of context_parallel."),
            "Each rank of a context group takes an equal part of the sequence.",
            **_USABLE, undivided="sequence"),
    ],
)

_NEEDS_HOROVODRUN = Refuse("To keep Horovod, start the job with horovodrun.", ({"strategy": "ddp"},))
LAUNCHER = Table(
    "launcher",
    "Who starts the ranks?",
    {
        "ranks": "alone running one_here by_hand to_start",
        "starts_by": "subprocess spawn fork xla horovod",
        "script": "repeatable notebook test_runner worker stdin",
        "started_by": "horovodrun mpi other",
        "span": _SPANS,
    },
    [
        Row("alone", "inline", "The one rank is this process.", ranks="alone"),
        Row("running", "external", "Every rank is already running, so we start none.",
            ranks="running by_hand", starts_by="subprocess xla"),
        Row("attach", "external",
            "Every rank is already running, so the strategy attaches to them with its options, and starts none.",
            ranks="running", starts_by="spawn fork"),
        Row("one-for-each-node", "external", "Each node's process is its only rank, so we start none.",
            ranks="one_here", starts_by="subprocess spawn fork xla"),
        Row("script", "subprocess", "This process is the node's first rank, and runs the script again for each other.",
            ranks="to_start", starts_by="subprocess", script="repeatable"),
        Row("notebook", "spawn", "A notebook has no script to run again, so its work is sent to fresh processes.",
            ranks="to_start", starts_by="subprocess", script="notebook"),
        Row("test-runner", "spawn", "This process is a test runner, and would run every test again.",
            ranks="to_start", starts_by="subprocess", script="test_runner"),
        Row("worker", "spawn", "This process is a worker of another program, whose command is not its own.",
            ranks="to_start", starts_by="subprocess", script="worker"),
        Row("stdin", "spawn", "This process's program came from standard input, which cannot be read twice.",
            ranks="to_start", starts_by="subprocess", script="stdin"),
        Row("spawn", "spawn", "The strategy asks for a fresh process for each rank, while this one waits.",
            ranks="to_start by_hand", starts_by="spawn"),
        Row("fork", "fork", "The strategy asks for a fork of this process for each rank, while this one waits.",
            ranks="to_start by_hand", starts_by="fork"),
        Row("xla", "xla", "Each XLA device gets a fresh process of its own.", ranks="to_start", starts_by="xla"),
        Row("horovod-running", "external", "Every rank is already running, under a launcher that Horovod knows.",
            ranks="running", starts_by="horovod", started_by="horovodrun mpi"),
        Row("horovod-one-node", "external", "Every rank is already running, and on one node they use loopback.",
            ranks="running", starts_by="horovod", started_by="other", span="one_rank one_node"),
        Row("horovod-script", "horovod", "This process starts a fresh one for each rank, and waits for them.",
            ranks="to_start", starts_by="horovod", span="one_rank one_node"),
        Row("horovod-other-launcher", _NEEDS_HOROVODRUN,
            "Across nodes, Horovod's ranks find each other only under horovodrun, or mpirun with an MPI build.",
            ranks="running", starts_by="horovod", started_by="other", span="many_nodes"),
        Row("horovod-by-hand", _NEEDS_HOROVODRUN, "Horovod cannot join processes that were started one by one.",
            ranks="one_here by_hand", starts_by="horovod"),
        Row("horovod-many-nodes", _NEEDS_HOROVODRUN, "From a script, Horovod starts ranks on one node only.",
            ranks="to_start", starts_by="horovod", span="many_nodes"),
    ],
)

_FULL = {"precision": "32-true"}
_BF16 = {"precision": "bf16-mixed"}
_DEEPSPEED = "deepspeed deepspeed_offload"
# The families that train in every precision that their device has.
_EVERY_PRECISION = f"single_device ddp ddp_sharded ddp_fully_sharded dp ddp2 horovod {_XLA} ipu"
_NOT_DEEPSPEED = f"{_EVERY_PRECISION} pipeline"
_VARIANTS = " ".join(variant for family in FAMILIES.values() for variant in family.variants.values())
PRECISION = Table(
    "precision",
    "In which type are the master weights kept?",
    {"precision": " ".join(PRECISIONS), "strategy": f"{_FAMILIES} {_VARIANTS}", "accelerator": _DEVICE_KINDS},
    [
        Row("full", "float32", "Everything is in float32; with precision left out, a model keeps its own types.",
            precision="32-true", strategy=f"{_NOT_DEEPSPEED} {_DEEPSPEED}"),
        Row("double", "float64", "Everything is in float64.",
            precision="64-true", strategy=_NOT_DEEPSPEED, accelerator="cpu cuda"),
        Row("double-device", Refuse("", (_FULL,)), "This kind of device has no float64.",
            precision="64-true", strategy=f"{_NOT_DEEPSPEED} {_DEEPSPEED}", accelerator="mps tpu ipu"),
        Row("double-deepspeed", Refuse("", (_FULL,)), "DeepSpeed does not train in float64.",
            precision="64-true", strategy=_DEEPSPEED, accelerator="cpu cuda"),
        Row("mixed-16", "float32", "The step computes in float16, with a scaled loss.",
            precision="16-mixed", strategy=_EVERY_PRECISION, accelerator="cpu cuda mps"),
        Row("mixed-bf16", "float32", "The step computes in bfloat16.",
            precision="bf16-mixed", strategy=_NOT_DEEPSPEED, accelerator="cpu cuda mps tpu"),
        Row("mixed-deepspeed", "float32", "DeepSpeed computes on a half-precision working copy of the weights.",
            precision="16-mixed bf16-mixed", strategy=_DEEPSPEED, accelerator="cpu cuda mps tpu"),
        Row("mixed-16-pipeline", Refuse("", (_BF16,)), "A pipeline cannot scale the loss, which float16 needs.",
            precision="16-mixed", strategy="pipeline", accelerator="cpu cuda mps"),
        Row("mixed-16-tpu", Refuse("", (_BF16,)), "A TPU's mixed precision is bfloat16 only.",
            precision="16-mixed", strategy=_NOT_DEEPSPEED, accelerator="tpu"),
        Row("half-16", "float16", "Everything is in float16.", precision="16-true", strategy=_NOT_DEEPSPEED),
        Row("half-16-deepspeed", Refuse("", ({"precision": "16-mixed"},)),
            "DeepSpeed steps float16 weights through a float32 copy.", precision="16-true", strategy=_DEEPSPEED),
        Row("half-bf16", "bfloat16", "Everything is in bfloat16.",
            precision="bf16-true", strategy=f"{_NOT_DEEPSPEED} deepspeed", accelerator="cpu cuda mps tpu"),
        Row("half-bf16-offload", Refuse("", (_BF16,)), "DeepSpeed offloads only an optimizer that is in float32.",
            precision="bf16-true", strategy="deepspeed_offload", accelerator="cpu cuda mps tpu"),
        Row("half-ipu", Refuse("", ({"precision": "16-true"},)), "An IPU trains in 32-true or 16-true only.",
            precision="16-mixed bf16-mixed bf16-true", strategy=f"{_NOT_DEEPSPEED} {_DEEPSPEED}", accelerator="ipu"),
    ],
)

_SHARES_STATISTICS = "ddp ddp_sharded ddp_fully_sharded deepspeed horovod"
_NO_SYNC = Refuse("", ({"sync_batchnorm": None},))
BATCHNORM = Table(
    "batchnorm",
    "Over which samples does batch norm take its statistics?",
    {"sync_batchnorm": "no yes", "strategy": _FAMILIES},
    [
        Row("own-batch", "each rank's", "Each replica normalises its own batch.",
            sync_batchnorm="no", strategy=f"single_device {_SHARES_STATISTICS} dp ddp2 pipeline ipu {_XLA}"),
        Row("one-device", "all ranks'", "One device already sees the whole batch.",
            sync_batchnorm="yes", strategy="single_device"),
        Row("synchronised", "all ranks'", "The ranks pool their statistics in each batch norm layer.",
            sync_batchnorm="yes", strategy=_SHARES_STATISTICS),
        Row("threads", Refuse("", ({"strategy": "ddp"}, {"sync_batchnorm": None})),
            "Replicas inside one process cannot pool their statistics.", sync_batchnorm="yes", strategy="dp ddp2"),
        Row("stages", _NO_SYNC, "A pipeline normalises each micro-batch alone, on one rank.",
            sync_batchnorm="yes", strategy="pipeline"),
        Row("compiled", _NO_SYNC, "On a TPU or IPU the step is a compiled graph, whose layers do not pool statistics.",
            sync_batchnorm="yes", strategy=f"ipu {_XLA}"),
    ],
)

_ALL_GRADIENTS = "replicated bucketed"
_DDP_INSTEAD = Refuse("Or use an optimizer that treats each element alone, such as AdamW.", (
    _ANY_STRATEGY, {"strategy": "ddp"}, {"tensor_parallel": None},
))
OPTIMIZER = Table(
    "optimizer",
    "With a known optimizer that needs more than its own elements, can the strategy run it?",
    {
        "needs": "whole_tensors plain_tensors all_gradients all_parameters",
        "scheme": f"{_ALL_GRADIENTS} sharded_states fully_sharded zero stages",
    },
    [
        Row("whole-model", "runs", "Each rank's optimizer has the whole model.", scheme=_ALL_GRADIENTS),
        Row("whole-tensors", "runs", "The optimizer sees each of its weights as a whole.",
            needs="whole_tensors", scheme="sharded_states fully_sharded stages"),
        Row("flat-slices", _DDP_INSTEAD, "It looks at whole tensors, and DeepSpeed gives an optimizer flat slices.",
            needs="whole_tensors", scheme="zero"),
        Row("plain-tensors", "runs", "The optimizer gets plain tensors.",
            needs="plain_tensors", scheme="sharded_states zero stages"),
        Row("sharded-tensors", _DDP_INSTEAD, "It uses an operation that torch cannot run on sharded weights.",
            needs="plain_tensors", scheme="fully_sharded"),
        Row("all-gradients", "runs", "FSDP's shards act as whole tensors, and each rank has a shard of all.",
            needs="all_gradients", scheme="fully_sharded"),
        Row("some-gradients", _DDP_INSTEAD, "It looks at the whole model's gradient, and would see one rank's share.",
            needs="all_gradients", scheme="sharded_states zero stages"),
        Row("some-parameters", _DDP_INSTEAD, "It keeps state that spans all parameters.",
            needs="all_parameters", scheme="sharded_states fully_sharded zero stages"),
    ],
)

#: The strategies that `auto` may move to, each under the memory table's axis that says whether it fits.
CANDIDATES = {"sharded_fits": "ddp_sharded", "hybrid_fits": "fsdp_hybrid", "fully_sharded_fits": "ddp_fully_sharded"}
_AUTO_DOES_NOT_FIT = {"limit": "known", "asked": "auto", "plan_fits": "no"}
MEMORY = Table(
    "memory",
    "Does the model fit, and how much sharding does it need?",
    {
        "limit": "unknown known",
        "asked": "auto named by_speed",
        "plan_fits": "no yes",
        **dict.fromkeys(CANDIDATES, "no yes"),
    },
    [
        Row("no-limit", AS_PLANNED, "The device's memory is not known, so it decides nothing.", limit="unknown"),
        Row("layouts-fit", AS_PLANNED, "Memory rules out what is too big, and speed chooses among the rest.",
            limit="known", asked="by_speed"),
        Row("fits", AS_PLANNED, "The model fits as planned.", limit="known", asked="auto named", plan_fits="yes"),
        Row("named-too-big", AS_PLANNED, "The model may not fit, but a named strategy is never changed.",
            limit="known", asked="named", plan_fits="no"),
        Row("shard-states", "ddp_sharded",
            "The whole model with its optimizer is too big, so gradients and optimizer state are sharded.",
            **_AUTO_DOES_NOT_FIT, sharded_fits="yes"),
        Row("shard-in-a-node", "fsdp_hybrid",
            "The parameters must be sharded too. A node can hold the model, so they never cross the network.",
            **_AUTO_DOES_NOT_FIT, sharded_fits="no", hybrid_fits="yes"),
        Row("shard-everything", "ddp_fully_sharded", "The parameters must be sharded too, over all ranks.",
            **_AUTO_DOES_NOT_FIT, sharded_fits="no", hybrid_fits="no", fully_sharded_fits="yes"),
        Row("nothing-fits", Refuse("To try all the same, name a strategy."),
            "No strategy that auto chooses from fits the model.",
            **_AUTO_DOES_NOT_FIT, sharded_fits="no", hybrid_fits="no", fully_sharded_fits="no"),
    ],
)

_AUTO_BY_SPEED = {"speed": "known", "asked": "auto"}
SPEED = Table(
    "speed",
    "With a known model on a named device, which of the layouts that fit is taken?",
    {"speed": "unknown known", "asked": "auto named", "allowed_layouts": "none fastest_is_simplest simpler_ties"},
    [
        Row("speed-unknown", AS_PLANNED, "Speed is not known, so it decides nothing.", speed="unknown"),
        Row("named-stays", AS_PLANNED, "A named strategy is never changed, so the ranking is only advice.",
            speed="known", asked="named"),
        Row("none-allowed", AS_PLANNED, "No layout that auto may take leaves the headroom free, so memory decides.",
            **_AUTO_BY_SPEED, allowed_layouts="none"),
        Row("fastest", "fastest", "Of the layouts that auto may take, this is the fastest, and no simpler one ties.",
            **_AUTO_BY_SPEED, allowed_layouts="fastest_is_simplest"),
        Row("simplest-of-a-tie", "simplest",
            "Of the layouts that auto may take, this is the simplest that ties with the fastest.",
            **_AUTO_BY_SPEED, allowed_layouts="simpler_ties"),
    ],
)
# fmt: on

#: The launcher table's rows that spawn ranks because the command cannot be run again. Launching warns about them.
CANNOT_RERUN = ("test-runner", "worker", "stdin")
#: Rows whose outcome may surprise, so that even the short summary of a plan gives their reason.
NOTEWORTHY = {
    *("auto-past-mps", "fit-past-mps", "fit-shared-past-mps", "tpu-emulated", "auto-tpu-emulated"),
    *("attach", "notebook", "shard-states", "shard-in-a-node", "shard-everything", "fastest", "simplest-of-a-tie"),
}

_FOR_ANY_JOB = (ENVIRONMENT, ACCELERATOR, LAYOUT, STRATEGY, MESH, LAUNCHER, PRECISION, BATCHNORM)
TABLES = {table.name: table for table in (*_FOR_ANY_JOB, SPLIT, OPTIMIZER, MEMORY, SPEED)}
