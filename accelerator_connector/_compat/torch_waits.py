"""The places at which torch makes a rank wait for other ranks. It has no public way to time them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .torch import FixedBucketDDP

#: NCCL runs these on the caller's stream, and returns nothing to wait for. Some have one name in each version of torch.
COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "allgather", "broadcast", "reduce", "reduce_scatter", "alltoall", "barrier"),
    *("_allgather_base", "_reduce_scatter_base", "alltoall_base"),
    *("all_gather_single", "reduce_scatter_single", "all_to_all_single"),
)
#: A class, and those of its methods that wait.
WaitingMethods = tuple[type, tuple[str, ...]]


class WaitListener(Protocol):
    """Is told of each wait. One may begin inside another."""

    def begin_wait(self) -> None: ...

    def end_wait(self) -> None: ...


@contextmanager
def reporting_waits(listener: WaitListener, on_gpu: bool, more: WaitingMethods) -> Iterator[None]:
    """In the block, `listener` hears of the waits of this thread and its backward, in torch's methods and in `more`."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    methods = [more, (dist.Work, ("wait",)), (AsyncCollectiveTensor, ("trigger_wait", "wait"))]
    if on_gpu:  # FSDP and DeepSpeed communicate on streams of their own, which the step's stream then waits for.
        methods += [
            (dist.ProcessGroup, COLLECTIVES),
            (torch.cuda.Stream, ("wait_event", "synchronize")),
            (torch.cuda.Event, ("wait", "synchronize")),
        ]
    with ExitStack() as undo:

        def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, torch.compiler.disable(wrapper(getattr(owner, name), listener)))

        for owner, names in methods:
            for name in names:
                if hasattr(owner, name):
                    wrap(owner, name, _reported)
        wrap(FixedBucketDDP, "forward", _reporting_end_of_backward)
        yield


def _reported(method: Callable[..., Any], listener: WaitListener) -> Callable[..., Any]:
    thread = get_ident()

    def waiting(*args: Any, **kwargs: Any) -> Any:
        if get_ident() != thread and torch._C._current_graph_task_id() == -1:  # A GPU's backward has its own thread.
            return method(*args, **kwargs)
        listener.begin_wait()
        try:
            return method(*args, **kwargs)
        finally:
            listener.end_wait()

    return waiting


def _reporting_end_of_backward(forward: Callable[..., Tensor], listener: WaitListener) -> Callable[..., Tensor]:
    """DDP waits in C++, in a callback that it queues during backward. One of ours runs before it, and one after."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def begin() -> None:
        listener.begin_wait()
        queue(listener.end_wait)

    def forward_loss(*args: Any) -> Tensor:
        if (loss := forward(*args)).requires_grad:
            loss.register_hook(lambda _: queue(begin))
        return loss

    return forward_loss
