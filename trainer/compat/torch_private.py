"""Every private name of torch that we use. tests/compat checks that each still does what we rely on.

Most are plain aliases, because an alias costs no extra call and the compiler still recognises it.
"""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import _reduction
from torch.utils import _python_dispatch, _pytree

# Modes, which are shown each call to torch.
unseen_by_modes = torch._C.DisableTorchFunction
mode_count = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at
pop_mode = torch._C._pop_torch_function_stack
push_mode = torch._C._push_on_torch_function_stack
dispatch_mode_count = torch._C._len_torch_dispatch_stack
TorchDispatchMode = _python_dispatch.TorchDispatchMode


@contextlib.contextmanager
def modes_set_aside() -> Iterator[None]:
    """Suspend the active modes. Unlike under `unseen_by_modes`, a mode entered inside the block works."""
    modes = [pop_mode() for _ in range(mode_count())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            push_mode(mode)


# What state torch is in.
autocast_suspended = torch._C._DisableAutocast
any_autocast_is_on = torch._C._is_any_autocast_enabled
in_functorch_transform = torch._C._are_functorch_transforms_active
is_batched_by_autograd = torch._C._functorch.is_legacy_batchedtensor  # as with `is_grads_batched`
is_profiling = torch.autograd._profiler_enabled
system_allows_amx = torch.cpu._init_amx
TORCH_EXTENSION = torch._C.__file__


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def hasten_backward(tensor: Tensor) -> None:
    """Run the backward of the op that made this tensor as soon as its gradient is complete.

    Of the ops that are ready, autograd takes the one with the highest number, which is normally the latest.
    """
    if (node := tensor.grad_fn) is not None:
        node._set_sequence_nr(2**62)  # type: ignore[attr-defined]


# Operators.
OP_NAMESPACES = (torch._VF, torch._C._nn)
TensorBase = torch._C.TensorBase
LIBRARY_OP_TYPES = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
schema_of = operator.attrgetter("_schema")
CAST_OP = torch.ops.aten._to_copy.default
cross_entropy_loss = torch._C._nn.cross_entropy_loss
legacy_reduction = _reduction.legacy_get_string
attention_backend = torch._fused_sdp_choice
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_sub = torch._foreach_sub

# Tensors.
tree_leaves = _pytree.tree_leaves
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
is_view = Tensor._is_view
storage_identity: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
local_shard: Callable[[Any], Tensor] = operator.attrgetter("_local_tensor")

# Modules. Each table is the module's own dict, so writing to it changes the module.
Convolution = nn.modules.conv._ConvNd
PARAMETER_TABLE = "_parameters"  # its key in `vars(module)`


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def saved_buffer_names(module: nn.Module) -> list[str]:
    # A scripted module's table cannot be iterated itself.
    return [name for name, _ in module._buffers.items() if name not in module._non_persistent_buffers_set]


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], strict: bool = True) -> None:
    """`load_state_dict` for plain tensors by name, which lack the note of each layer's version.

    Without that note a layer takes the weights for ones of its oldest format, and MNASNet refuses them.
    """
    noted: Any = collections.OrderedDict(weights)
    noted._metadata = {
        name: {"version": module._version} for name, module in model.named_modules(remove_duplicate=False)
    }
    model.load_state_dict(noted, strict)


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def replace_convolution(module: nn.Module, convolve: Callable[..., Tensor]) -> None:
    """The layer's `forward` then calls `convolve(input, weight, bias)`."""
    vars(module)["_conv_forward"] = convolve


def before_data_parallel(module: nn.Module, replicate: Callable[[], Any]) -> None:
    vars(module)["_replicate_for_data_parallel"] = replicate


def stop_reducing(engine: nn.parallel.DistributedDataParallel) -> None:
    """Take DDP's hooks off its model's parameters now, rather than when it is collected."""
    engine._remove_autograd_hooks()


def finish_reducing(engine: nn.parallel.DistributedDataParallel, started: int) -> None:
    """Join, with zeros, the collectives that DDP's other ranks have left in this step, as `Join` does.

    `started` counts the buckets of gradients that this rank has sent.
    """
    # In its second step, DDP's first forward pass has the ranks agree on new buckets. This call does that if
    # it is still due. It raises if the backward pass has begun, and by then the buckets are agreed.
    with contextlib.suppress(RuntimeError):
        engine.reducer._rebuild_buckets()
    buckets = engine.reducer._get_zeros_like_grad_buckets()[started:]
    for bucket in buckets:
        torch.distributed.all_reduce(bucket.buffer())
    if buckets and engine.find_unused_parameters:
        engine._match_unused_params_allreduce()


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning, after a skipped step, that it was stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True


def optimizer_states(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The optimizer's state tables. timm's Lookahead keeps a second one in the optimizer that it wraps."""
    inner = getattr(optimizer, "_base_optimizer", None)
    if inner is None or inner.state is optimizer.state:
        return [optimizer.state]
    return [optimizer.state, inner.state]


# The iterator of a DataLoader that has workers.
def loader_workers(batches: Any) -> list[Any]:
    return list(batches._workers)


def stop_watching_workers(batches: Any) -> None:
    """Stop torch from raising an error for each worker that we kill."""
    if batches._worker_pids_set:
        torch.utils.data._utils.signal_handling._remove_worker_pids(id(batches))
        batches._worker_pids_set = False


def shut_down_workers(batches: Any) -> None:
    batches._shutdown_workers()
