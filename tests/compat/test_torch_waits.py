"""torch still waits where `_compat/torch_waits.py` looks for it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives

from accelerator_connector._compat.torch import FixedBucketDDP
from accelerator_connector._compat.torch_waits import reporting_waits
from tests.compat.names import unlisted_names
from tests.compat.probes import assert_exists, one_rank

NAMES = [
    "torch._C._current_graph_task_id",
    "torch.autograd.Variable._execution_engine.queue_callback",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor.trigger_wait",
]
#: Not every torch has these, and the test below holds that one of their names is there.
RENAMED = ["_allgather_base", "_reduce_scatter_base"]


class Heard(list):
    def begin_wait(self):
        self.append("begin")

    def end_wait(self):
        self.append("end")


def test_every_private_name_is_listed_and_exists():
    assert unlisted_names("torch_waits", NAMES + RENAMED) == []
    for name in NAMES:
        assert_exists(name, {})


def test_each_kind_of_wait_is_heard_and_only_in_the_block():
    with one_rank():
        ddp, one, heard = FixedBucketDDP(nn.Linear(1, 1)), torch.ones(1), Heard()
        #: A call, and the waits in it: that of the group's method, which is NCCL's, and that for gloo's work.
        calls = [
            (lambda: dist.all_reduce(one), 2),
            (lambda: dist.all_gather_into_tensor(one.clone(), one), 2),
            (lambda: dist.reduce_scatter_tensor(one.clone(), one), 2),
            (lambda: _functional_collectives.all_reduce(one, "sum", dist.group.WORLD) + 1, 1),
            (lambda: ddp(one).backward(), 1),
        ]
        with reporting_waits(heard, True, (Heard, ())):
            for call, waits in calls:
                call()
                assert heard == ["begin", "end"] * waits
                heard.clear()
        for call, _ in calls:
            call()
        assert not heard
