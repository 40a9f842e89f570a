"""The DTensor that user code sees as a weight or a gradient. It acts as the whole tensor, and gathers where it must."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from ..._compat.torch import tree_leaves, tree_map
from ..._compat.torch_fsdp import allow_foreach, replace_local, version_of, without_subclass_functions
from ...distributed.mesh import fill_shard, has_shards, local_tensor
from ...distributed.shards import StoredTensor
from ...distributed.tensor_functions import ASSIGNMENTS, METADATA, function_name, names, written_by
from ...errors import ConfigurationError
from ..common.checks import PLAIN_DDP
from ..common.half_weights import is_half, noticing
from ..model_parallel.partial_tensor import PartialTensor

if TYPE_CHECKING:
    from .gathering import GatheredWeights


#: These too read no values.
_METADATA = METADATA | names(
    "__get__ __set__ __delete__ __repr__ detach detach_ empty_like zeros_like ones_like full_like"
)
_noticing = torch.compiler.disable(noticing)
_FACTORIES = names("new new_empty new_zeros new_ones new_full new_tensor")
#: A shard of the result needs only the same shard of each argument.
_ELEMENTWISE = names(
    """add sub mul div truediv rsub radd rmul rtruediv rdiv neg abs sign sqrt rsqrt square pow exp log reciprocal lerp
    addcmul addcdiv clamp clip clamp_min clamp_max maximum minimum copy zero fill nan_to_num masked_fill clone
    contiguous to float double half bfloat16 cpu cuda type_as"""
)
#: Each rank reduces its shard. An optimizer's results, and `_foreach` ones, are joined only when they are read.
_REDUCTIONS = names("norm linalg_vector_norm sum")
_VIEWS = names(
    """getitem iter select narrow view view_as reshape reshape_as flatten unflatten ravel t T mT H mH transpose permute
    swapaxes movedim diagonal squeeze unsqueeze chunk split unbind"""
)
_ONLY_A_SHARD = (
    "A sharded tensor was pickled, as by torch.save, and holds only this rank's part: "
    "that file alone cannot restore the model. "
    "For whole weights, call full_state_dict() on every rank and save rank 0's result."
)


class ShardedTensor(DTensor):
    """A plain DTensor cannot be mixed with tensors, and under autograd it would give each rank its own gradient."""

    owner: "GatheredWeights"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented if PartialTensor in types else _noticing(_dispatch, func, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        with without_subclass_functions():
            if has_shards(self) or not self.owner.is_active:
                return str(super().__repr__())  # type: ignore[no-untyped-call]
            return repr(self.owner.gather(self, "repr"))  # This rank's part of a sum would mislead.

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not isinstance(self, nn.Parameter):
            return self.detach().clone()
        with without_subclass_functions():
            whole = self.owner.gather(self, "copy.deepcopy")
            return nn.Parameter(whole.float() if is_half(self) else whole.clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.owner.is_active and self.device_mesh.size() > 1:
            warnings.warn(_ONLY_A_SHARD, stacklevel=1)
        with _as_plain_dtensor(self):
            return self.detach().__reduce_ex__(protocol)


@dataclass
class _Origin:
    """A sharded tensor, and the whole copy that its views are taken from."""

    sharded: ShardedTensor
    whole: Tensor
    owner: "GatheredWeights"
    writes: int


class _GatheredView(Tensor):
    """A slice of a sharded tensor. It is a copy, so it follows the shards' changes and hands its own back."""

    origin: _Origin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch_view(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


allow_foreach(ShardedTensor)


def adopt(value: Any, owner: "GatheredWeights") -> Any:
    if type(value) is DTensor:
        value.__class__ = ShardedTensor
        value.owner = owner  # type: ignore[attr-defined]
    return value


def disown(tensor: Tensor) -> None:
    if isinstance(tensor, ShardedTensor):
        del tensor.owner
        tensor.__class__ = DTensor  # type: ignore[assignment]


@contextmanager
def _as_plain_dtensor(tensor: Tensor) -> Iterator[None]:
    """torch 2.9 asserts that a DTensor and its view are of one class."""
    tensor.__class__ = DTensor
    try:
        yield
    finally:
        tensor.__class__ = ShardedTensor


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with without_subclass_functions():
        name = function_name(func)
        if func.__name__ in _METADATA and name not in _VIEWS and args and isinstance(args[0], ShardedTensor):
            if func.__name__ == "__set__" and name in ("data", "grad") and args[1] is not None:
                return _assign(name, *args)
            with _as_plain_dtensor(args[0]) if name in ("data", "detach") else nullcontext():
                result = func(*args, **kwargs)
            return adopt(result, args[0].owner)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
        if not sharded or not (owner := sharded[0].owner).is_active or func.__name__ in _METADATA:
            return func(*args, **kwargs)
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            problem = "Gradients were asked for with respect to sharded weights, which are not in the loss's graph."
            raise ConfigurationError(problem, f"Run backward on the whole loss and read .grad, or use {PLAIN_DDP}.")
        if name in _FACTORIES or (name in ("to", "type_as") and not isinstance(args[0], DTensor)):
            return _on(lambda one: local_tensor(one).detach(), func, args, kwargs)
        is_list = name.startswith("_foreach_") or (
            name == "stack" and not any(one.dim() or one.requires_grad for one in tensors)
        )
        if is_list and args and len(groups := _by_layout(args[0])) > 1:
            return _in_groups(owner, name, func, args, kwargs, groups)
        # torch's initialisers come here before they turn gradients off.
        with torch.set_grad_enabled(torch.is_grad_enabled() and getattr(func, "__module__", "") != "torch.nn.init"):
            result = _operate(owner, name, func, args, kwargs, tensors)
        if name in ("numpy", "__array__"):
            result.flags.writeable = False  # It is a copy, so a write would be lost.
        return result


def _operate(
    owner: "GatheredWeights", name: str, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
) -> Any:
    operation = "item" if name == "__float__" else name.removeprefix("_foreach_").strip("_")  # not `.float()`
    operation = operation[1:] if name in ASSIGNMENTS else operation
    targets = written_by(name, args, kwargs)
    written = [target for target in targets if isinstance(target, DTensor)]
    records = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if written:
        owner.before_write(tensors)
        is_local = operation in _ELEMENTWISE and all(map(has_shards, targets))
        is_local = is_local and all(has_shards(tensor) or not tensor.dim() for tensor in tensors)
        if records and any(target.requires_grad for target in written):
            return func(*args, **kwargs)  # torch's own error
    else:
        is_mixed = any(not isinstance(tensor, DTensor) and tensor.dim() for tensor in tensors)
        # The norm of stacked norms is joined at once, so that one rank alone may print what clipping returns.
        is_reduction = operation in _REDUCTIONS and all(map(has_shards, tensors))
        # Partial sums in half precision round differently, and an optimizer such as Muon amplifies that.
        is_reduction &= not (owner.in_update and tensors[0].element_size() == 2)
        is_reduction |= operation == "stack" and all(isinstance(tensor, DTensor) for tensor in tensors)
        is_local = (operation in _ELEMENTWISE or is_reduction) and not (records or is_mixed or targets)
    is_local = is_local and _are_cut_alike(tensors)
    if is_local and written:
        owner.record_local_write(name, args, kwargs)
    if is_local:
        with implicit_replication():
            result = func(*args, **kwargs)
        if name in _REDUCTIONS and not (owner.in_update or has_shards(result)):
            return owner.gather(result, name)  # A plain tensor, which `torch.tensor([...])` and NumPy can read.
        return tree_map(lambda one: adopt(one, owner), result)

    # Offloaded shards are on another device than the tensors that they are combined with.
    device = next((one.device for one in tensors if not isinstance(one, DTensor) and one.dim()), None)
    copies = {id(one): owner.whole(one, name, device) for one in dict.fromkeys(tensors) if isinstance(one, DTensor)}
    versions = {key: version_of(whole) for key, whole in copies.items() if not whole.is_inference()}
    result = _on(lambda one: copies[id(one)], func, args, kwargs)
    for target in written:
        _store(target, copies[id(target)], owner)
        versions.pop(id(target), None)
    if any(version_of(copies[key]) != version for key, version in versions.items()):
        problem = f"{name} changes a sharded weight as a side effect, as max_norm does, and the change would be lost."
        raise ConfigurationError(problem, f"Change the weight itself after each optimizer step, or use {PLAIN_DDP}.")
    if written:
        return written[0] if isinstance(result, Tensor) else result
    if operation in _VIEWS and isinstance(args[0], ShardedTensor) and not records:
        return _as_views(result, _Origin(args[0], copies[id(args[0])], owner, owner.writes))
    return result


def _layout(tensor: Tensor) -> Any:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None


def _by_layout(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions of the tensors that are cut alike. Experts, and weights under tensor parallel, differ."""
    groups = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[_layout(tensor)].append(index)
    return list(groups.values())


def _in_groups(
    owner: "GatheredWeights", name: str, func: Any, args: Any, kwargs: dict[str, Any], groups: list[list[int]]
) -> Any:
    """Runs an operation on lists once for each group, as DTensor takes one mesh at a time."""
    results: dict[int, Any] = {}
    for group in groups:
        own = [[one[index] for index in group] if isinstance(one, list | tuple) else one for one in args]
        if (result := _dispatch(func, own, kwargs)) is not None:
            results.update(zip(group, owner.gather(result, name) if name == "stack" else result, strict=True))
    ordered = [results[index] for index in sorted(results)]
    return torch.stack(ordered) if name == "stack" else ordered or None


def _are_cut_alike(tensors: Sequence[Tensor]) -> bool:
    meshes = {one.device_mesh for one in tensors if isinstance(one, DTensor)}
    return len(meshes) < 2 and len({_layout(one) for one in tensors if has_shards(one)}) < 2


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _dispatch_view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with without_subclass_functions():
        name = function_name(func)
        origins = [one.origin for one in tree_leaves((args, kwargs)) if isinstance(one, _GatheredView)]
        written = [one.origin for one in written_by(name, args, kwargs) if isinstance(one, _GatheredView)]
        for origin in origins if func.__name__ not in _METADATA else ():
            if origin.writes != origin.owner.writes and origin.owner.is_active:
                origin.whole.copy_(origin.owner.gather(origin.sharded, name))
                origin.writes = origin.owner.writes
        args, kwargs = tree_map(
            lambda one: one.as_subclass(Tensor) if isinstance(one, _GatheredView) else one, (args, kwargs)
        )
    result = func(*args, **kwargs)
    with without_subclass_functions():
        for origin in written:
            _store(origin.sharded, origin.whole, origin.owner)
            origin.owner.before_write([])
            origin.writes = origin.owner.writes
        for origin in origins[:1]:
            result = _as_views(result, origin)
    return result


def _as_views(result: Any, origin: _Origin) -> Any:
    if type(result) in (tuple, list):
        return type(result)(_as_views(one, origin) for one in result)
    if type(result) is Tensor and result.untyped_storage().data_ptr() == origin.whole.untyped_storage().data_ptr():
        result = result.as_subclass(_GatheredView)
        result.origin = origin
    return result


def _store(target: Tensor, whole: Tensor, owner: "GatheredWeights") -> None:
    """Takes this rank's part of `whole`."""
    assert isinstance(target, DTensor)
    owner.record_write(whole)
    if has_shards(target):
        fill_shard(target, StoredTensor.of(whole.detach()))
    else:  # the result of a reduction
        replicas = DTensor.from_local(whole.detach(), target.device_mesh)
        local_tensor(target).copy_(replicas.redistribute(placements=target.placements).to_local())


def _on(replace: Callable[[Tensor], Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map(lambda one: replace(one) if isinstance(one, DTensor) else one, (args, kwargs))
    return func(*args, **kwargs)


def _assign(name: str, target: ShardedTensor, value: Tensor) -> None:
    """`target.data = value` or `target.grad = value`. As in one process, the tensor that it replaces stays as it is."""
    if (value.shape, value.dtype) != (target.shape, target.dtype):
        problem = f"A sharded weight's .{name} was given another shape or type, which 'fsdp' cannot follow."
        raise ConfigurationError(problem, f"Resize or convert the weight before set-up, or use {PLAIN_DDP}.")
    if not has_shards(value) or not _are_cut_alike([target, value]):
        whole, value = target.owner.gather(value, name), torch.empty_like(target)
        _store(value, whole, target.owner)
    if name == "grad":
        target.grad = value
    else:
        replace_local(target, local_tensor(value).detach())
        target.owner.after_replacement()
