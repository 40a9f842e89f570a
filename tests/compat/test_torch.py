"""The private names of torch that `_compat` uses still exist. `_compat` is not imported, so that each fails alone."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from tests.compat.names import unlisted_names
from tests.compat.probes import assert_exists, one_rank, prefixed

CORE = {
    "torch": """_foreach_mul_ _foreach_norm ops.aten._local_scalar_dense ops.aten._grouped_mm
        _subclasses.fake_tensor.FakeTensorMode""",
    "torch.Tensor": "_values _indices _version _base _backward_hooks _post_accumulate_grad_hooks",
    "torch.nn.modules.batchnorm": "_BatchNorm _NormBase",
    "torch.utils": """_python_dispatch.TorchDispatchMode _python_dispatch._disable_current_modes _pytree.tree_leaves
        _pytree.tree_map""",
    "torch.utils.data": """_utils.worker._worker_info _utils.fetch._MapDatasetFetcher.fetch DataLoader._get_iterator
        _utils.collate.collate_tensor_fn _utils.collate.default_collate_fn_map""",
    "torch.distributed.distributed_c10d": """_get_default_store _world.pg_map _abort_process_group default_pg_timeout
        default_pg_nccl_timeout""",
    "torch._C": "DisableTorchFunctionSubclass",
    "DTensor": "_local_tensor _spec",
    "Worker": "_popen.close",
    "Module": "_apply _parameters _buffers _modules _load_from_state_dict _load_state_dict_pre_hooks",
    "StateDict": "_metadata",
    "RNN": "_flat_weights _flat_weight_refs",
    "MultiheadAttention": "_reset_parameters",
    "CompiledModule": "_orig_mod dynamo_ctx",
    "CheckpointWrapper": "_checkpoint_wrapped_module",
    "Optimizer": "_opt_called",
    "Operator": "_schema.is_mutable _schema.arguments",
    "ProcessGroup": "_get_sequence_number_for_group",
    "DataLoader": "_iterator _iterator._shutdown_workers _iterator._workers",
    "DDP": "_build_params_for_reducer _inside_ddp_forward _passing_sync_batchnorm_handle",
    "DDP.reducer": "_push_all_rebuilt_params _rebuild_buckets _check_reducer_finalized _remove_autograd_hooks",
}
FSDP = {
    "torch": """Tensor._is_view Tensor._version Tensor._post_accumulate_grad_hooks ops.aten._unsafe_view
        utils._pytree.tree_leaves utils._pytree.tree_map_only autograd._is_checkpoint_valid
        _C.DisableTorchFunctionSubclass _C._EnableTorchFunction utils._foreach_utils._foreach_supported_types""",
    "SpectralNorm": "_u _v",
    "torch.optim.optimizer": "_foreach_supported_types",
    "torch.distributed._composable.contract": "REGISTRY_KEY STATE_KEY",
    "torch.distributed._composable_state": "_module_state_mapping",
    "FSDPModule": "_is_fsdp_managed_module _fsdp_use_orig_params",
    "FSDPState": """_fsdp_param_group _lazy_init _pre_forward _post_forward _root_post_backward_final_callback
        _pre_forward_hook_handle _post_forward_hook_handle""",
    "FSDPParamGroup": """pre_forward post_forward pre_backward post_backward reshard reduce_grads all_reduce_grads
        fsdp_params is_unsharded _partial_reduce_output _orig_dtype _init_mp_dtypes _to_sharded
        _register_post_backward_hook mp_policy
        _module_to_pre_save_state_dict_hook_handle _module_to_pre_load_state_dict_hook_handle""",
    "FSDPParam": """sharded_param _unsharded_param unsharded_accumulated_grad accumulate_unsharded_grad_if_needed
        to_accumulated_grad_if_needed _post_load_hook_handle to_unsharded _setattr_on_modules _sharded_param_data
        init_dtype_attrs reset_sharded_param sharded_param._local_tensor _module_info.module._parameters""",
}
PARALLEL = {
    "torch._C": "DisableTorchFunction _autograd._top_saved_tensors_default_hooks",
    "torch._dynamo": "config.nontraceable_tensor_subclasses config.recompile_limit config.accumulated_recompile_limit",
    "torch.distributed.tensor.placement_types": "_StridedShard",
    "Module": "_forward_hooks _forward_pre_hooks _forward_pre_hooks_with_kwargs",
}
PIPELINING = {"PipelineStage": "_get_init_p2p_neighbors_ops", "Schedule": "_n_microbatches"}
#: Module of `_compat` -> the names that it uses.
NAMES = {
    "torch": prefixed(CORE),
    "torch_fsdp": prefixed(FSDP),
    "torch_parallel": prefixed(PARALLEL),
    "torch_pipelining": prefixed(PIPELINING),
}
OUR_FSDP_NAMES = """_listener _hooks _state _group _params _pairs _plain _is_hidden _enter _leave _show _hide _release
    _before_backward _after_backward _reduce_all _hook_inputs _"""
# Not every torch has `_distribute_module_applied`. It is only removed, and test_rank_groups.py splits a model twice.
OURS = {"torch_fsdp": OUR_FSDP_NAMES.split(), "torch_parallel": ["_distribute_module_applied"]}


@pytest.fixture(scope="module")
def objects():
    with one_rank():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.step()
        loader = DataLoader([0], num_workers=1, persistent_workers=True)
        list(loader)
        sharded = fully_shard(nn.Linear(1, 1), mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
        sharded(torch.ones(1, 1))
        state = fully_shard.state(sharded)
        group = getattr(state, "_fsdp_param_group", None)
        stage = PipelineStage(nn.Linear(1, 1), 0, 1, torch.device("cpu"))
        found = {
            "Module": nn.Linear(1, 1),
            "StateDict": nn.Linear(1, 1).state_dict(),
            "RNN": nn.GRU(1, 1),
            "MultiheadAttention": nn.MultiheadAttention(1, 1),
            "CompiledModule": torch.compile(nn.Linear(1, 1), backend="eager"),
            "CheckpointWrapper": checkpoint_wrapper(nn.Linear(1, 1)),
            "Optimizer": optimizer,
            "Operator": torch.ops.aten.normal_.default,
            "ProcessGroup": dist.group.WORLD,
            "DataLoader": loader,
            "Worker": loader._iterator._workers[0],
            "DDP": nn.parallel.DistributedDataParallel(nn.Linear(1, 1)),
            "SpectralNorm": nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)).parametrizations.weight[0],
            "DTensor": DTensor.from_local(torch.ones(1), DeviceMesh.from_group(dist.group.WORLD, "cpu")),
            "FSDPModule": sharded,
            "FSDPState": state,
            "FSDPParamGroup": group,
            "FSDPParam": getattr(group, "fsdp_params", [None])[0],
            "PipelineStage": stage,
            "Schedule": ScheduleGPipe(stage, 1),
        }
        yield found
        found.clear()  # pytest keeps the dict, and with it the loader's worker


@pytest.mark.parametrize("name", sorted({name for names in NAMES.values() for name in names}))
def test_torch_still_has(name, objects):
    assert_exists(name, objects)


@pytest.mark.parametrize("module", NAMES)
def test_every_private_name_is_listed(module):
    assert unlisted_names(module, NAMES[module], OURS.get(module, ())) == []


def test_dtensors_errors_are_still_recognised(objects):
    from accelerator_connector._compat.torch_fsdp import is_unsupported_operation_error

    weight = fully_shard(nn.Linear(2, 2), mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu")).weight
    weight.grad = torch.ones_like(weight)
    with pytest.raises((RuntimeError, AssertionError)) as unsupported:
        torch.optim.SGD([weight], fused=True).step()
    with pytest.raises(RuntimeError) as other:
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert is_unsupported_operation_error(unsupported.value) and not is_unsupported_operation_error(other.value)
