"""The table of launchers, and the calls that start a plan's ranks or join them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch.distributed as dist

from ..environments import rank_zero
from ..errors import ConfigurationError
from ..selection.plan import Plan
from . import attach, command, delegate, rerun
from .call import Call
from .job import Job
from .supervisor import Order
from .variables import rank_variables, with_handover

T = TypeVar("T")


@dataclass(frozen=True)
class Launcher:
    """It has `join` if the caller is itself a rank, and `run` if the ranks are elsewhere."""

    join: Callable[[Plan], Job] | None = None
    run: Callable[[Plan, Callable[[Job], Any]], list[Any]] | None = None


def _alone(plan: Plan) -> Job:
    return Job(plan, dist.HashStore(), variables=with_handover(rank_variables(plan), plan, plan.launcher))


def _as_local_rank(plan: Plan, work: Callable[[Job], T]) -> Callable[[int], T]:
    def in_rank(local_rank: int) -> T:
        job = attach.join_started(plan.for_local_rank(local_rank))
        rank_zero.announce(job.plan.global_rank)
        with job.watch():
            return work(job)

    return in_rank


def _spawn(plan: Plan, work: Callable[[Job], T]) -> list[T]:
    return delegate.spawn(Order(plan, Call(_as_local_rank(plan, work), forked=False), "spawn"))


def _fork(plan: Plan, work: Callable[[Job], T]) -> list[T]:
    if dist.is_initialized():
        raise ConfigurationError(
            "This process has a process group, from an earlier run or of its own, and a forked rank would crash on it.",
            "Use strategy='ddp_spawn', or put the forked runs first.",
            {"strategy": "ddp_spawn"},
        )
    return delegate.fork(Order(plan, Call(_as_local_rank(plan, work), forked=True), "fork"))


LAUNCHERS = {
    "inline": Launcher(join=_alone),
    "external": Launcher(join=lambda plan: attach.join(plan) if plan.world_size > 1 else _alone(plan)),
    "subprocess": Launcher(join=rerun.join),
    "spawn": Launcher(run=_spawn),
    "fork": Launcher(run=_fork),
    # Their ranks are plain processes, which take their device and open their rendezvous themselves.
    "xla": Launcher(run=_spawn),
    "horovod": Launcher(run=_spawn),
}


def _obstacle(plan: Plan) -> str | None:
    """Why the subprocess launcher cannot work in this process."""
    reruns = plan.launcher == "subprocess" and plan.local_world_size != 1 and not rerun.is_child()
    return command.why_not_repeatable() if reruns else None


def _launcher(plan: Plan) -> Launcher:
    return LAUNCHERS["spawn" if _obstacle(plan) else plan.launcher]


def runs_here(plan: Plan) -> bool:
    """Whether this process is itself a rank, so that `work` changes the caller's own objects."""
    return _launcher(plan).join is not None


def join(plan: Plan) -> Job:
    """Start this node's other ranks if need be, and meet all ranks. A second call meets the same ones."""
    if plan.launch_refusal:
        raise plan.launch_refusal
    if joiner := _launcher(plan).join:
        return joiner(plan)
    obstacle = _obstacle(plan)
    raise ConfigurationError(
        f"The other ranks cannot be started by running this process's command again: {obstacle}."
        if obstacle
        else f"The {plan.launcher} launcher runs its ranks in other processes, so it needs a function to give them.",
        "Put the training code in a function and start it with launch(function, devices=...), "
        "or in a script and start that with `accelerator-connector run`.",
    )


def run_ranks(plan: Plan, work: Callable[[Job], T]) -> list[T]:
    """Run `work` on this node's ranks. Returns this process's own result if it is one, or else one for each."""
    if plan.launch_refusal:
        raise plan.launch_refusal
    runner = _launcher(plan).run
    if runner is None:
        job = join(plan)
        with job.watch():
            return [work(job)]
    if obstacle := _obstacle(plan):
        warnings.warn(
            f"This process's command cannot be run again for the other ranks: {obstacle}. "
            "They are spawned instead, as for strategy='ddp_spawn'; the training is the same.",
            stacklevel=2,
        )
        plan = replace(plan, launcher="spawn")
    return runner(plan, work)


def once(plan: Plan, call: Callable[[], T]) -> T:
    """Make `call` once for the whole script, although the subprocess launcher's children run all of it too.

    A child that has no place in `plan` gets the parent's result, which must be small and picklable.
    """
    return rerun.once((plan.local_world_size or 1) if plan.launcher == "subprocess" else 1, call)
