"""What a Trainer and a Runtime both need: starting or joining the ranks, and the calls that all ranks make."""

import gc
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from .._utils.trees import map_tensors
from ..connector import AcceleratorConnector
from ..distributed.collectives import Collectives
from ..distributed.gather import gather_with_gradients
from ..errors import ConfigurationError
from ..launchers.job import Job
from ..launchers.start import caller_is_rank, join, run_once, run_ranks
from ..selection.plan import Plan
from ..strategies import Strategy
from .checkpoints.saver import saver
from .rank import LiveRank
from .settings import one_of

T = TypeVar("T")
_VALUES_COMPARED = 256


class Session:
    """A connector, and this process's rank while the job runs. Only the connector is pickled."""

    def __init__(self, connector: AcceleratorConnector, skips_steps: bool = False) -> None:
        self.connector = connector
        #: The loop runs no step on a rank that has no batch, as the Trainer's does.
        self._skips_steps = skips_steps
        self.rank: LiveRank | None = None
        #: Counts the calls that every rank must make, so that a loader can tell whether a loop's body has any.
        self.collective_calls = 0
        #: Ranks that have no batch are waiting to learn whether the loop's body makes such a call.
        self.poll_is_open = False
        #: This rank is running a filler batch.
        self.on_filler = False
        #: This rank is in a block that the others run at another time.
        self.runs_alone = False
        self._bind(connector.strategy)

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, (self.connector, self._skips_steps)

    @property
    def plan(self) -> Plan:
        return (self.rank or self.connector).plan

    @property
    def strategy(self) -> Strategy:
        return self._bind((self.rank or self.connector).strategy)

    def _bind(self, strategy: Strategy) -> Strategy:
        """One object may serve several sessions in turn."""
        strategy.planned, strategy.communicator = self.plan, self
        return strategy

    @property
    def device(self) -> torch.device:
        return torch.device(self.plan.device) if self.rank is None else self.rank.device

    def run(self, work: Callable[[], T], stoppable: bool = False, holders: Iterable[object] = ()) -> T:
        """Starts the ranks and runs `work` on each. Returns this process's result, or else its node's first."""
        saver().wait()  # The work may load what an earlier loop is still saving.
        self._prepare_launch()
        return run_ranks(self.plan, partial(self._run_as_rank, work, stoppable), holders)[0]

    def run_collective(self, name: str, work: Callable[[Collectives], T]) -> T:
        """`run` for the ranks of a script that each call the method `name`."""
        return self.run(lambda: work(self.begin_collective(name).collectives))

    def join(self) -> LiveRank:
        """This process's rank. Outside `run`, the first call makes the process a rank until it exits."""
        if self.rank is None:
            self._prepare_launch()
            job = join(self.plan)
            job.watch_until_exit()
            with job.watch():
                self._become_rank(job)
        return cast(LiveRank, self.rank)

    def _become_rank(self, job: Job) -> LiveRank:
        rank = self.rank = LiveRank(job, self.strategy)
        self._bind(rank.strategy)
        self.connector.tell_environment(job.plan)
        return rank

    def _prepare_launch(self) -> None:
        self.connector.prepare_launch()
        self.strategy.check(self.plan)

    def _run_as_rank(self, work: Callable[[], T], stoppable: bool, job: Job) -> T:
        with job.watch(stoppable=stoppable):
            rank = self._become_rank(job)
            if (planned := self.connector.plan).num_nodes is None:  # MPI's ranks learn their nodes at the rendezvous.
                self.connector.plan = replace(planned, node_rank=job.plan.node_rank, num_nodes=job.plan.num_nodes)
            try:
                with saver().finishing():
                    return work()
            finally:
                self.rank, self.poll_is_open = None, False
                rank.collectives.close()
                self.connector.teardown()
                if rank.device.type == "cuda":
                    gc.collect()  # Loops and back ends refer to each other, and hold device memory until then.
                    torch.cuda.empty_cache()

    def refuse_if_alone(self) -> None:
        if self.runs_alone:
            problem = "A call that needs every rank was made inside rank_zero_first, where the others wait."
            raise ConfigurationError(problem, "Make it after the block.")

    def count_collective_call(self) -> None:
        self.refuse_if_alone()
        self.collective_calls += 1
        if self.poll_is_open:
            self.answer_poll(needs_all_ranks=True)

    def answer_poll(self, needs_all_ranks: bool) -> bool:
        """Closes the poll, if one is open, and returns whether any rank answered that it needs all ranks."""
        was_open, self.poll_is_open = self.poll_is_open, False
        return was_open and any(self.join().collectives.all_gather_object(needs_all_ranks))

    def begin_collective(self, barrier_name: str | None = None) -> LiveRank:
        """Starts a call that every rank makes. With a name, all ranks first wait at that named barrier."""
        self.count_collective_call()
        rank = self.join()
        rank.job.record_progress()
        if barrier_name is not None:
            rank.job.named_barrier(barrier_name)
        return rank

    def call_on_ranks(self, method: str, *arguments: Any) -> Any:
        """Makes a collective call of the strategy's, also between two runs."""
        call, plan = partial(getattr(self, method), *arguments), self.plan
        if self.rank is not None:
            if self._skips_steps:
                self.refuse_missing_ranks(f"trainer.strategy.{method}")
            return call()
        if caller_is_rank(plan):
            return run_once(plan, partial(self.run, call))
        if plan.num_nodes == 1 and method in ("barrier", "broadcast"):  # No other process runs the script.
            return arguments[0] if arguments else None
        problem = f"The strategy's {method} was called in a process that only starts the {plan.launcher} ranks."
        raise ConfigurationError(problem, "Call it in a hook or a step, or in the function that you launch.")

    def refuse_missing_ranks(self, called: str) -> None:
        """Before a collective of the user's, which would otherwise wait for a rank that has gone on without it."""
        if not self.join().job.all_ranks_reach(f"{called} (a rank that has no batch runs no step)"):
            problem = f"{called} was called on some ranks only. A rank that has no batch runs no step."
            raise ConfigurationError(problem, "Give the loader drop_last=True, or call it in an epoch's hook.")

    def barrier(self) -> None:
        self.begin_collective().collectives.barrier()

    def broadcast(self, obj: T, src: int) -> T:
        if not 0 <= src < self.plan.world_size:
            raise ConfigurationError(
                f"broadcast got src={src!r}.", f"Name a rank from 0 to {self.plan.world_size - 1}."
            )
        collectives = self.begin_collective().collectives
        shared = collectives.broadcast_object(map_tensors(obj, lambda tensor: tensor.detach().cpu()), src)
        return map_tensors(shared, lambda tensor: tensor.to(self.device))  # type: ignore[no-any-return]

    def all_reduce(self, data: Any, reduce_op: Any) -> Any:
        name = str(getattr(reduce_op, "name", reduce_op)).lower().replace("avg", "mean")  # also torch's ReduceOp
        operation: Any = one_of("reduce_op", name, ("mean", "sum", "min", "max"))
        rank = self.begin_collective()
        if operation == "mean":
            return self.map_as_tensors(data, lambda tensor: rank.collectives.all_reduce(tensor) / rank.collectives.size)

        def reduce(tensor: Tensor) -> Tensor:
            if operation == "sum":
                _refuse_values_by_rank(rank, tensor, "all_reduce")
            return rank.shards.all_reduce(tensor, operation)

        return self.map_as_tensors(data, reduce)

    def all_gather(self, data: Any, sync_grads: bool | None = None) -> Any:
        """Stacks every data shard's number or tensor along a new first dimension, or each in a dict, list or tuple."""
        rank = self.begin_collective()
        collectives = rank.shards

        def stack(tensor: Tensor) -> Tensor:
            _refuse_values_by_rank(rank, tensor, "all_gather")
            keeps_gradient = keeps_gradients(tensor, sync_grads)
            shapes, fillers = zip(*collectives.all_gather_object((tuple(tensor.shape), self.on_filler)), strict=True)
            if sync_grads and torch.is_grad_enabled() and any(fillers):
                problem = f"all_gather(sync_grads=True) would count the filler batch of rank {fillers.index(True)}."
                raise ConfigurationError(problem, "Give the training loader drop_last=True.")
            if len(set(shapes)) > 1:
                problem = f"all_gather got tensors of the shapes {list(shapes)}, in rank order."
                fix = "Pad them to one shape, use drop_last=True, or reduce sums and counts with all_reduce."
                raise ConfigurationError(problem, fix)
            return (
                gather_with_gradients(tensor, collectives)
                if keeps_gradient
                else collectives.all_gather(tensor.detach())
            )

        return self.map_as_tensors(data, stack)

    def map_as_tensors(self, data: Any, change: Callable[[Tensor], Tensor]) -> Any:
        """Applies `change` to each tensor and number in `data`, on this rank's device, and moves a tensor back.

        A sum that starts as `torch.tensor(0.0)` stays on the CPU of a rank that has no batch, and must meet the others.
        """
        device = self.device
        return map_tensors(
            data,
            lambda tensor: change(tensor.to(device)).to(tensor.device),
            lambda number: change(torch.as_tensor(number, device=device)),
        )


def _refuse_values_by_rank(rank: LiveRank, tensor: Tensor, method: str) -> None:
    if rank.groups:
        fix = f"{method} counts each data shard once. For a value of each rank's own, call torch.distributed.{method}."
        sample = tensor.detach().reshape(-1)[:: (tensor.numel() // _VALUES_COMPARED) | 1]
        rank.groups.shards.refuse_different(sample, f"the value that {method} got", fix)


def keeps_gradients(tensor: Tensor, sync_grads: bool | None) -> bool:
    """Whether `all_gather` must keep `tensor` in the autograd graph. It warns where the user has not said."""
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    if needs_gradient and sync_grads is None:
        warnings.warn(
            "all_gather got a tensor that needs gradients, and its result has none. "
            "Pass sync_grads=True to keep them, or sync_grads=False to say that you do not need them.",
            stacklevel=1,
        )
    return needs_gradient and bool(sync_grads)


class Forwarded(Generic[T]):
    """In a class, `world_size = Forwarded[int]("plan")` reads and writes `self.plan.world_size`."""

    def __init__(self, holder: str, name: str = "") -> None:
        self._holder, self._name = holder, name

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = self._name or name

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return cast(T, self if instance is None else getattr(getattr(instance, self._holder), self._name))

    def __set__(self, instance: Any, value: T) -> None:
        setattr(getattr(instance, self._holder), self._name, value)
