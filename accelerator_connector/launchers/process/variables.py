"""The environment variables and the thread count that a rank runs with."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import psutil

from ...environments.detection import handover
from ...environments.detection.variables import Variables, is_loopback
from ...selection.plan import Plan
from .network import LOOPBACK_INTERFACE, address_facing, interface_variables

#: torch's name for "the store is already there; rank 0 need not open one".
STORE_IS_OPEN = "TORCHELASTIC_USE_AGENT_STORE"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def rank_variables(plan: Plan) -> dict[str, str]:
    """torchrun's variables, and defaults for those that the user left unset."""
    known = {
        "RANK": plan.global_rank,
        "LOCAL_RANK": plan.local_rank,
        "GROUP_RANK": plan.node_rank,
        "ROLE_RANK": plan.global_rank,
        "WORLD_SIZE": plan.world_size,
        "LOCAL_WORLD_SIZE": plan.local_world_size,
        "GROUP_WORLD_SIZE": plan.num_nodes,
        "ROLE_WORLD_SIZE": plan.world_size,
        "MASTER_ADDR": plan.main_address,
        "MASTER_PORT": plan.main_port,
    }
    defaults = {}
    if not cuda_has_started():
        defaults["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if plan.world_size == 1 or is_loopback(plan.main_address or ""):
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK_INTERFACE)
    return {name: str(value) for name, value in known.items() if value is not None} | unless_set(defaults)


def started_rank_variables(plan: Plan, launcher: str, extra: Variables, flags: Mapping[str, Any]) -> dict[str, str]:
    """The variables to add for a rank that we start."""
    added = {**rank_variables(plan), STORE_IS_OPEN: "True", **extra}
    if plan.main_address and not is_loopback(plan.main_address):
        added |= unless_set(interface_variables([address_facing(plan.main_address)]))
    return with_launch_info(added, plan, launcher, flags)


def with_launch_info(added: Variables, plan: Plan, launcher: str, flags: Mapping[str, Any]) -> dict[str, str]:
    """`added`, and the variable that tells a rank who started it and what `added` replaced."""
    replaced = {name: os.environ.get(name) for name in [*added, handover.VARIABLE]}
    info = handover.LaunchInfo(launcher, dict(flags), replaced, plan.script)
    return {**added, handover.VARIABLE: info.text()}


def unless_set(defaults: Variables) -> dict[str, str]:
    return {name: value for name, value in defaults.items() if not os.environ.get(name)}


@contextlib.contextmanager
def setting(variables: Variables) -> Iterator[None]:
    """Sets environment variables for a block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def thread_variables(plan: Plan) -> dict[str, str]:
    """The variable that gives each of a node's ranks its share of the cores, unless the user has chosen."""
    return {"OMP_NUM_THREADS": str(share)} if (share := _share_of_cores(plan)) else {}


def share_cores(plan: Plan) -> int | None:
    """What `thread_variables` does, for a rank whose torch is already loaded. Returns the count that it replaced."""
    import torch

    share, before = _share_of_cores(plan), torch.get_num_threads()
    # A launcher that binds each rank to cores of its own has shared them out already.
    bound = plan.launcher == "external" and _usable_cpus() < (os.cpu_count() or 1)
    if not share or share >= before or bound:
        return None
    torch.set_num_threads(share)
    return before


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cores() -> int:
    return psutil.cpu_count(logical=False) or _usable_cpus()


def _share_of_cores(plan: Plan) -> int | None:
    """None where there is nothing to share, or the user has chosen."""
    ranks = plan.local_world_size or 1
    if ranks == 1 or any(os.environ.get(name) for name in _THREAD_VARIABLES) or chosen_threads():
        return None
    return max(1, min(_usable_cpus(), _cores()) // ranks)


def chosen_threads() -> int | None:
    """torch's thread count, unless that is its default."""
    cpus, cores, torch = _usable_cpus(), _cores(), sys.modules.get("torch")
    torchs_defaults = (cpus, cores, cpus * cores // (os.cpu_count() or cores))
    return torch.get_num_threads() if torch and torch.get_num_threads() not in torchs_defaults else None


def cuda_has_started() -> bool:
    """Also true after `torch.cuda.is_available()`, which starts the driver unknown to torch."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
