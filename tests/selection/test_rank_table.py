"""Ranks are known right after construction: with no process group, address, node list or real GPU."""

import os

import pytest
import torch

from accelerator_connector import Trainer, rank_zero_only, strategies
from accelerator_connector.environments import LocalEnvironment, SLURMEnvironment, TorchElasticEnvironment

VARIABLES = {
    LocalEnvironment: "LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=8",
    SLURMEnvironment: "SLURM_JOB_NAME=job SLURM_LOCALID=1 SLURM_NODEID=1 SLURM_PROCID=3 SLURM_NTASKS=4",
    TorchElasticEnvironment: "LOCAL_RANK=1 GROUP_RANK=1 RANK=3 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2",
}
pytestmark = [pytest.mark.parametrize("kind", VARIABLES), pytest.mark.filterwarnings("ignore:WORLD_SIZE=8")]


def set_variables(mocker, kind):
    variables = dict(pair.split("=") for pair in VARIABLES[kind].split())
    mocker.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": "0,1,2,4", **variables}, clear=True)


def check(trainer, kind, spawns=False):
    expected, launch_refusal = (3, 1, 1, 4), "MASTER_ADDR|cuda:2"
    if trainer.plan.strategy == "ddp2":
        expected, launch_refusal = (1, 1, 1, 2), "one process on each node|cuda:2"
    elif spawns and kind is LocalEnvironment:
        expected, launch_refusal = (2, 0, 1, 4), "LOCAL_RANK=1"
    assert (trainer.global_rank, trainer.local_rank, trainer.node_rank, trainer.world_size) == expected
    assert rank_zero_only.rank == expected[0]
    assert type(trainer.training_type_plugin.cluster_environment) is kind
    assert any(words in str(trainer.plan.launch_refusal) for words in launch_refusal.split("|"))
    assert any("WORLD_SIZE=8 is ignored" in warning for warning in trainer.plan.warnings) == (kind is LocalEnvironment)


@pytest.mark.parametrize(
    "name", ["DDPPlugin", "DDPShardedPlugin", "DDP2Plugin", "DeepSpeedPlugin", "RPCSequentialPlugin"]
)
def test_injected(mocker, kind, name):
    environment = kind()
    set_variables(mocker, kind)
    devices = [torch.device("cuda", 1), torch.device("cuda", 2)]
    strategy = getattr(strategies, name)(parallel_devices=devices, num_nodes=2, cluster_environment=environment)
    trainer = Trainer(plugins=[strategy])
    assert trainer.training_type_plugin is strategy
    check(trainer, kind)


@pytest.mark.parametrize("name", ["ddp", "ddp_sharded", "ddp2", "ddp_spawn", "ddp_cpu"])
def test_named(mocker, kind, name):
    set_variables(mocker, kind)
    mocker.patch("torch.cuda.is_available", return_value=True)
    mocker.patch("torch.cuda.device_count", return_value=4)
    devices = {"num_processes": 2} if name == "ddp_cpu" else {"gpus": [1, 2]}
    check(Trainer(accelerator=name, num_nodes=2, **devices), kind, spawns=name in ("ddp_spawn", "ddp_cpu"))
