"""Every name that a flag accepts, and what resolving needs to know about each strategy, device and environment."""

import signal
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps", "tpu", "ipu")
PRECISIONS = ("32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true")
PRECISION_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
#: A scheduler's request to stop, the warning that SLURM sends for `--signal=USR1@90`, and the loss of the terminal.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class Family(NamedTuple):
    """One training algorithm. Its key in `FAMILIES` is a strategy name, and needs rows in rules.py."""

    #: "module:Class", within `accelerator_connector.strategies`.
    class_path: str
    #: The accelerator table's `strategy_runs_on`.
    runs_on: str
    #: What a rank keeps in memory: a key of `memory.schemes.SCHEMES`.
    memory: str
    #: "device": a rank for each device. "node": one rank drives all of a node's. "one": it takes one device.
    rank_for_each: str = "device"
    #: The launcher table's `starts_by`, unless a name or an object asks for spawn or fork.
    starts_by: str = "subprocess"
    #: The module that it needs at launch, and what to install for it.
    needs: tuple[str, str] | None = None
    #: The options that the family's own name stands for.
    options: Mapping[str, Any] = {}
    #: An option -> the precision table's `strategy` when that option is on.
    variants: Mapping[str, str] = {}
    #: Its ranks are the nodes, however many processes a launcher started.
    ranks_are_nodes: bool = False
    #: Its ranks send to their neighbours, some more often than others, so their counts of collectives differ.
    point_to_point: bool = False
    #: Its ranks find each other without a main address.
    own_rendezvous: bool = False
    #: What its ranks divide among them: "nothing", "state" (weights, gradients or optimizer state) or "layers".
    divides: str = "nothing"


_XLA = ("torch_xla", "accelerator-connector[xla]")
_DEEPSPEED = ("deepspeed", "accelerator-connector[deepspeed]")
_HOROVOD = ("horovod", "accelerator-connector[horovod]")
_POPTORCH = ("poptorch", "Graphcore's Poplar SDK")
_OFFLOADS = {"offload_optimizer": "deepspeed_offload"}
FAMILIES = {
    "single_device": Family("single_device:SingleDeviceStrategy", "torch", "replicated", rank_for_each="one"),
    "ddp": Family("ddp:DDPStrategy", "cuda_cpu", "bucketed"),
    "ddp_sharded": Family(
        "sharded:DDPShardedStrategy", "cuda_cpu", "sharded_states", needs=("fairscale", "fairscale"), divides="state"
    ),
    "ddp_fully_sharded": Family("fully_sharded:DDPFullyShardedStrategy", "cuda_cpu", "fully_sharded", divides="state"),
    "deepspeed": Family(
        "deepspeed:DeepSpeedStrategy",
        "cuda_cpu",
        "zero",
        needs=_DEEPSPEED,
        options={"stage": 2},
        variants=_OFFLOADS,
        divides="state",
    ),
    "dp": Family("data_parallel:DataParallelStrategy", "cuda_cpu", "replicated", rank_for_each="node"),
    "ddp2": Family("data_parallel:DDP2Strategy", "cuda_cpu", "bucketed", rank_for_each="node", ranks_are_nodes=True),
    "horovod": Family(
        "horovod:HorovodStrategy", "cuda_cpu", "replicated", starts_by="horovod", needs=_HOROVOD, own_rendezvous=True
    ),
    "single_tpu": Family("xla:SingleTPUStrategy", "tpu", "replicated", rank_for_each="one", needs=_XLA),
    "tpu_spawn": Family("xla:TPUSpawnStrategy", "tpu", "replicated", starts_by="xla", needs=_XLA),
    "ipu": Family("ipu:IPUStrategy", "ipu", "replicated", rank_for_each="node", needs=_POPTORCH),
    "pipeline": Family("pipeline:PipelineStrategy", "cuda_cpu", "stages", point_to_point=True, divides="layers"),
}


class StrategySpec(NamedTuple):
    """A strategy as a name, a plugin or an injected object describes it."""

    family: str
    #: What `plan.strategy` shows.
    name: str
    #: "module:Class".
    class_path: str
    options: Mapping[str, Any]
    start_method: str = "subprocess"
    accelerator: str | None = None
    #: The user's own object, if one was injected.
    instance: Any = None

    def build(self) -> Any:
        """A new strategy object. This imports torch."""
        strategy = resolve_name(self.class_path)(**self.options)
        if self.start_method != "subprocess":  # Not every algorithm has a subclass for it.
            strategy.start_method = self.start_method
        return strategy

    def is_same_as(self, other: "StrategySpec") -> bool:
        """Whether the two train alike, however each was named and starts its ranks."""
        return (self.family, self.options) == (other.family, other.options)

    @property
    def variant(self) -> str:
        """The precision table's `strategy`: the family, unless an option that is on has rows of its own."""
        for option, variant in FAMILIES[self.family].variants.items():
            if self.options.get(option):
                return variant
        return self.family


def _spec(
    family: str, subclass: str = "", start_method: str = "subprocess", accelerator: str | None = None, **options: Any
) -> StrategySpec:
    module, _, own_class = FAMILIES[family].class_path.partition(":")
    path = f"accelerator_connector.strategies.{module}:{subclass or own_class}"
    return StrategySpec(family, family, path, {**FAMILIES[family].options, **options}, start_method, accelerator)


_DDP_ALIASES = {
    "ddp_spawn": _spec("ddp", "DDPSpawnStrategy", "spawn"),
    "ddp_cpu": _spec("ddp", "DDPSpawnStrategy", "spawn", "cpu"),
    "ddp_fork": _spec("ddp", start_method="fork"),
    "ddp_notebook": _spec("ddp", start_method="fork"),
}
_OFFLOAD_ALL: dict[str, Any] = {"offload_optimizer": True, "offload_parameters": True}
_ALIASES = {
    **_DDP_ALIASES,
    **{
        f"{name}_find_unused_parameters_{str(find).lower()}": spec._replace(options={"find_unused_parameters": find})
        for name, spec in {"ddp": _spec("ddp"), **_DDP_ALIASES}.items()
        for find in (True, False)
    },
    "ddp_sharded_spawn": _spec("ddp_sharded", "DDPSpawnShardedStrategy", "spawn"),
    "fsdp": _spec("ddp_fully_sharded"),
    "fsdp_native": _spec("ddp_fully_sharded"),
    "fsdp_cpu_offload": _spec("ddp_fully_sharded", cpu_offload=True),
    "fsdp_no_reshard": _spec("ddp_fully_sharded", reshard_after_forward=False),
    "fsdp_hybrid": _spec("ddp_fully_sharded", hybrid=True),
    "fsdp_hybrid_no_reshard": _spec("ddp_fully_sharded", hybrid=True, reshard_after_forward=False),
    "deepspeed_stage_1": _spec("deepspeed", stage=1),
    "deepspeed_stage_1_offload": _spec("deepspeed", stage=1, offload_optimizer=True),
    "deepspeed_stage_2": _spec("deepspeed", stage=2),
    "deepspeed_stage_2_offload": _spec("deepspeed", stage=2, offload_optimizer=True),
    "deepspeed_stage_3": _spec("deepspeed", stage=3),
    "deepspeed_stage_3_offload": _spec("deepspeed", stage=3, **_OFFLOAD_ALL),
    "deepspeed_stage_3_offload_nvme": _spec("deepspeed", stage=3, **_OFFLOAD_ALL, offload_device="nvme"),
    "single_xla": _spec("single_tpu"),
    "xla": _spec("tpu_spawn"),
}
#: Every built-in name: each family's own, followed by its aliases.
STRATEGIES = {
    name: spec
    for family in FAMILIES
    for name, spec in {family: _spec(family), **_ALIASES}.items()
    if spec.family == family
}


class DeviceKind(NamedTuple):
    """One outcome of the accelerator table."""

    #: torch's name for it, as in "xla:0".
    device_type: str
    #: The family whose layout applies when no strategy is named.
    default_layout: str = "ddp"
    #: A job takes one of a node's devices, or all of them.
    one_or_all: bool = False
    #: A module that counts these devices at launch, since those reached over a network are on no bus here.
    counted_by: str | None = None


DEVICE_KINDS = {
    "cpu": DeviceKind("cpu"),
    "cuda": DeviceKind("cuda"),
    "mps": DeviceKind("mps"),
    "tpu": DeviceKind("xla", one_or_all=True),
    "ipu": DeviceKind("ipu", default_layout="ipu", counted_by="poptorch"),
}


class EnvironmentTraits(NamedTuple):
    """What resolving knows about an environment beyond its variables."""

    #: The launcher table's `started_by`.
    started_by: str = "other"
    #: The ranks can learn the main address at launch, as they do from mpi4py.
    finds_address: bool = False
    #: A wrapper script may have confined each process to one GPU.
    may_bind_gpus: bool = False
    #: It may show each task a set of GPUs, and no variable says whether it did.
    binds_gpu_sets: bool = False
    #: It always numbers the ranks one node after another.
    numbers_by_node: bool = False
    #: The accelerator table's `job` is `shared` even for one process.
    always_shared: bool = False


_ENVIRONMENTS = {
    "local": EnvironmentTraits(numbers_by_node=True),
    "torchelastic": EnvironmentTraits(numbers_by_node=True),
    "run": EnvironmentTraits(numbers_by_node=True, always_shared=True),
    "mpi": EnvironmentTraits(started_by="mpi", finds_address=True, may_bind_gpus=True),
    "horovod": EnvironmentTraits(started_by="horovodrun"),
    "ray": EnvironmentTraits(may_bind_gpus=True),
    "flux": EnvironmentTraits(binds_gpu_sets=True),
    "lsf": EnvironmentTraits(binds_gpu_sets=True),
}


def traits_of(environment: str) -> EnvironmentTraits:
    return _ENVIRONMENTS.get(environment) or EnvironmentTraits()
