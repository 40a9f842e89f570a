"""torch's private API, where it has no public one. FSDP and pipelining are slow to import, and have their own files."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch, worker

#: The base of every batch norm layer, and that of batch norm and instance norm.
BatchNorm = _BatchNorm
NormBase = _NormBase
#: The operator behind `Tensor.item()`.
ITEM_OPERATOR = torch.ops.aten._local_scalar_dense.default
#: The product of several pairs of matrices, with which experts run.
GROUPED_MM_OPERATOR = torch.ops.aten._grouped_mm.default
#: What torch.compile and the activation checkpointing wrapper insert into a model's state dict keys.
WRAPPER_PREFIXES = ("_orig_mod.", "_checkpoint_wrapped_module.")
#: A context in which operators are real, even while torch.compile traces.
without_dispatch_modes = _disable_current_modes
_SLOTS = ("_parameters", "_buffers", "_modules")
_RNN_WEIGHT_CACHES = ("_flat_weights", "_flat_weight_refs")


# Memory.


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has a type for it. The CPU's, Apple's and XLA's raise a RuntimeError from any operator."""
    signs = ("can't allocate memory", "not enough memory", "out of memory", "resource_exhausted")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error).lower() for sign in signs)


def sparse_nbytes(tensor: Tensor) -> int:
    """The public `values()` and `indices()` refuse a tensor that is not coalesced."""
    return tensor._values().nbytes + tensor._indices().nbytes


# Modules and optimizers.


def parameter_slots(layer: nn.Module) -> dict[str, Any]:
    """The live dict of a layer's own parameters. Writing to it skips `__setattr__`'s checks."""
    return layer._parameters


def buffer_slots(layer: nn.Module) -> dict[str, Any]:
    return layer._buffers


def submodule_slots(layer: nn.Module) -> dict[str, Any]:
    return layer._modules


def shallow_copy(layer: nn.Module, convert: Callable[[Any], Any]) -> nn.Module:
    """A layer with the same attributes, whose own parameters, buffers and submodules went through `convert`."""
    attributes, copied = vars(layer), object.__new__(type(layer))
    slots = {kind: {name: convert(value) for name, value in attributes[kind].items()} for kind in _SLOTS}
    vars(copied).update(attributes, **slots)
    return copied


def plain_attributes(layer: nn.Module) -> dict[str, Any]:
    """A layer's attributes, without those in which torch keeps its tensors and submodules."""
    return {name: value for name, value in vars(layer).items() if name not in _SLOTS + _RNN_WEIGHT_CACHES}


def reset_method(layer: nn.Module) -> Callable[[], None] | None:
    """The method that initialises a layer's weights. That of MultiheadAttention and Transformer is private."""
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def customises_loading(layer: nn.Module) -> bool:
    """Whether `load_state_dict` runs code of the layer's own, which may accept other shapes and keys."""
    overrides = type(layer)._load_from_state_dict is not nn.Module._load_from_state_dict
    return overrides or bool(layer._load_state_dict_pre_hooks)


def load_entries(module: nn.Module, entries: dict[str, Any]) -> list[str]:
    """Loads some of a module's state, and returns the keys that it did not take."""
    state: Any = OrderedDict(entries)
    # Without their versions, layers take the entries for those of an old torch.
    state._metadata = getattr(module.state_dict(keep_vars=True), "_metadata", None)
    return list(module.load_state_dict(state, strict=False).unexpected_keys)


def uncompiled(module: Any) -> Any:
    """The module inside what `torch.compile` returned, or else `module` itself."""
    return vars(module).get("_modules", {}).get("_orig_mod", module) if isinstance(module, nn.Module) else module


def compile_like(compiled: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled with the settings that `torch.compile` was given for the module `compiled`."""
    return compiled.dynamo_ctx(function)  # type: ignore[no-any-return]


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def count_writes(tensors: Iterable[Tensor]) -> int:
    """A number that grows whenever one of the tensors is changed in place, other than through `.data`."""
    return sum(tensor._version for tensor in tensors)


def without_subclass_functions() -> AbstractContextManager[Any]:
    """A context in which no tensor's `__torch_function__` runs."""
    return torch._C.DisableTorchFunctionSubclass()


def replace_data(tensor: Any, values: Any) -> None:
    """`tensor.data = values`, which for a DTensor would leave its local part as it was."""
    with without_subclass_functions():
        tensor.data = values
        if hasattr(tensor, "_local_tensor"):
            tensor._local_tensor, tensor._spec = values._local_tensor, values._spec


def gradient_hooks(tensors: Iterable[Tensor]) -> list[tuple[Tensor, dict[int, Any]]]:
    """The tensors that went through `register_hook`, each with the live dict of its hooks."""
    with torch._C.DisableTorchFunctionSubclass():
        return [(tensor, tensor._backward_hooks) for tensor in tensors if tensor._backward_hooks]


def move_gradient_hooks(old: Tensor, new: Tensor) -> None:
    """Their handles still remove them."""
    if old._backward_hooks:
        old._backward_hooks.update(new._backward_hooks or {})
        new._backward_hooks = old._backward_hooks
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """`Module.to` with a conversion of our own."""
    module._apply(convert)


def move_unregistered_state(module: nn.Module, device: torch.device) -> None:
    """Moves what `module.to` would beside parameters and buffers: a layer such as a metric extends it in `_apply`."""
    stays = set(map(id, chain(module.parameters(), module.buffers())))
    for layer in module.modules():
        if not type(layer)._apply.__module__.startswith("torch."):
            layer._apply(lambda tensor: tensor if id(tensor) in stays or tensor.is_meta else tensor.to(device))


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning that it steps before its optimizer has."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def multiply_all(tensors: list[Tensor], factor: float | Tensor) -> None:
    """In place, with one kernel where the device allows it."""
    torch._foreach_mul_(tensors, factor)


def norm_of_each(tensors: list[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, order, dtype=dtype)


def is_in_place(operator: Any) -> bool:
    """Whether an operator that a `TorchDispatchMode` was given writes to an argument."""
    return bool(operator._schema.is_mutable)


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments of such an operator by name, with the defaults of those that were left out."""
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


# DistributedDataParallel.


class FixedBucketDDP(DistributedDataParallel):
    """A DistributedDataParallel whose buckets are the same in every step, so that a resumed run is bit-equal.

    torch rebuilds its buckets after the first step, and a gradient's position decides in which order the ranks'
    values are added. This class rebuilds them at once, last layer first, as backward usually fills them.
    """

    def __init__(self, module: nn.Module, **settings: Any) -> None:
        would_rebuild = settings.get("static_graph") or not settings.get("find_unused_parameters")
        self.rebuilds_at_once = would_rebuild and dist.get_world_size() > 2  # The sum of two has only one order.
        super().__init__(module, **settings)
        if self.rebuilds_at_once:
            self.reducer._push_all_rebuilt_params()
            self.reducer._rebuild_buckets()

    def _build_params_for_reducer(self) -> tuple[list[nn.Parameter], list[bool]]:
        parameters, sparse = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        return (parameters[::-1], sparse[::-1]) if self.rebuilds_at_once else (parameters, sparse)

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """torch would refuse a SyncBatchNorm layer on a CPU, whose forward the engine has replaced."""

    def check_all_reduced(self) -> None:
        """Raises RuntimeError if the last backward left a bucket waiting for a gradient."""
        self.reducer._check_reducer_finalized()

    def compiling_by_bucket(self) -> AbstractContextManager[None]:
        """A context in which torch.compile ends a graph at each bucket, so that averaging overlaps with backward."""
        return self._inside_ddp_forward()

    def remove_hooks(self) -> None:
        self.reducer._remove_autograd_hooks()


# Process groups.


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def collective_counts() -> dict[str, int]:
    """Process group -> how many collectives this rank has begun on it. NCCL's names begin with "nccl"."""
    counts = {}
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError, AttributeError, ValueError):  # Not every back end counts, and a group may end.
            count = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
            counts[f"{dist.get_backend(group)} {group.group_name}"] = count
    return counts


def abort_process_groups() -> None:
    """`destroy_process_group` without waiting for other ranks, or for collectives that will never end."""
    dist.distributed_c10d._abort_process_group()


@contextmanager
def default_group_timeout(timeout: timedelta) -> Iterator[None]:
    """Sets the timeout of the groups that are made in the block. A device mesh and DeepSpeed give theirs none."""
    defaults = vars(dist.distributed_c10d)
    before = {name: defaults[name] for name in ("default_pg_timeout", "default_pg_nccl_timeout")}
    defaults.update(dict.fromkeys(before, timeout))
    try:
        yield
    finally:
        defaults.update(before)


# DataLoader.


def has_default_collation() -> bool:
    """Whether nobody has registered another way for `default_collate` to treat tensors or tuples."""
    from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

    takes_tuples = any(issubclass(tuple, kind) for kind in default_collate_fn_map)
    return default_collate_fn_map.get(Tensor) is collate_tensor_fn and not takes_tuples


def has_default_iteration(loader: DataLoader[Any]) -> bool:
    """False for a subclass that changes what iterating gives."""
    kind = type(loader)
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def keeps_own_iterator(loader: DataLoader[Any]) -> bool:
    """True for a subclass that keeps one iterator running across epochs."""
    standard = ("_iterator", "sampler", "batch_sampler", "dataset")
    return any(isinstance(value, Iterator) for name, value in vars(loader).items() if name not in standard)


def detach_workers(loader: DataLoader[Any]) -> Any:
    """Makes the loader forget its persistent workers, and returns the iterator that owns them, or None."""
    running, loader._iterator = loader._iterator, None
    return running


def stop_workers(loader: DataLoader[Any]) -> None:
    running = detach_workers(loader)
    # A subclass may wrap torch's iterator, which then stops as it is collected.
    if hasattr(running, "_shutdown_workers") and loader.num_workers:
        running._shutdown_workers()
        for process in running._workers:
            process.kill()
            # With pinning, older versions keep each worker in an exit handler, and with it two descriptors.
            process.join()
            process._popen.close()


def wrap_batch_loading(wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """In a worker: has `wrapper` make each call that loads and collates a batch of a map-style dataset."""
    fetcher: Any = fetch._MapDatasetFetcher
    load = fetcher.fetch
    fetcher.fetch = lambda self, keys: wrapper(lambda: load(self, keys))


def set_worker_info(info: Any) -> None:
    """Replaces what `get_worker_info()` returns in this worker."""
    worker._worker_info = info
