"""Maps torch's functions to op names, and says how each is to be cast."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from trainer import losses
from trainer.amp import fp32_convolution
from trainer.compat.torch_private import OP_NAMESPACES, TensorBase, schema_of
from trainer.config import op_names


class Kind(enum.Enum):
    PLAIN = enum.auto()
    NORM = enum.auto()  # only the input decides the dtype, and the weights are not cast down
    LOSS = enum.auto()  # runs as our loss, which reads any dtype
    IN_PLACE = enum.auto()  # counted, but untouched
    CAST = enum.auto()  # the user's own cast, also counted but untouched


class Op(NamedTuple):
    name: str
    kind: Kind


NORMS = frozenset("batch_norm instance_norm layer_norm group_norm rms_norm local_response_norm".split())

LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "cross_entropy": losses.cross_entropy,
    "binary_cross_entropy": losses.binary_cross_entropy,
    "binary_cross_entropy_with_logits": losses.binary_cross_entropy_with_logits,
}

# Their 16-bit kernels are missing on most devices, or exist only for some shapes.
FP32_ONLY = frozenset("fft complex inv det svd eig qr cholesky solve matrix_exp quantile".split())

# In place, these refuse a source whose dtype is not the destination's.
NEED_ONE_DTYPE = frozenset(
    """index_put index_add index_copy index_reduce scatter scatter_add scatter_reduce masked_scatter lerp
    addmm addmv addbmm baddbmm""".split()
)

_NAMESPACES = (torch, torch.Tensor, F, torch.linalg, torch.special, torch.fft, *OP_NAMESPACES)
_CASTS = "to type type_as float half bfloat16 double".split()


def as_one_batch_norm(input: torch.Tensor, forward: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Shows a mode `SyncBatchNorm` as one call, so that the statistics it exchanges are not rounded."""
    if torch.overrides.has_torch_function((input,)):
        return torch.overrides.handle_torch_function(as_one_batch_norm, (input,), input, forward=forward)
    return forward(input)


def _is_in_place(function: str) -> bool:
    if function.startswith("__"):
        return function.startswith("__i")
    return function.endswith("_")


def op_named(function: str) -> Op | None:
    name = op_names.OP_OF_FUNCTION.get(function) or op_names.OP_OF_FUNCTION.get(function.removesuffix("_"))
    if name is None:
        return None
    return Op(name, Kind.IN_PLACE if _is_in_place(function) else Kind.NORM if name in NORMS else Kind.PLAIN)


def _build() -> dict[Any, Op]:
    table = {}
    for stem in op_names.OP_OF_FUNCTION:
        for name in (stem, f"{stem}_"):
            for namespace in _NAMESPACES:
                function = getattr(namespace, name, None)
                if callable(function) and (op := op_named(name)):
                    table[function] = op
            # Tensor wraps some operators in Python, and a mode may be shown either form.
            if (base := getattr(TensorBase, name, None)) and (op := op_named(name)):
                table[base] = op
    del table[torch.Tensor.unfold]  # a view, unlike F.unfold
    table[torch.Tensor.__setitem__] = Op("index_put", Kind.IN_PLACE)
    table |= {getattr(torch.Tensor, name): Op("cast", Kind.CAST) for name in _CASTS}
    table[as_one_batch_norm] = Op("batch_norm", Kind.NORM)
    table[fp32_convolution.conv2d] = table[F.conv2d]
    for name, ours in LOSSES.items():
        table[ours] = table[getattr(F, name)] = Op(name, Kind.LOSS)
    return table


# Views, factories and questions about a tensor are absent, so they pass through.
TABLE = _build()


@torch.compiler.assume_constant_result
def library_op(qualified_name: str) -> str:
    """The name to look up for a call through `torch.ops`, such as torchvision's ops or the user's own.

    The name is empty for a call that the policy leaves alone.
    """
    namespace, name = qualified_name.split(".")[:2]
    if namespace == "aten":
        return "" if name == "unfold" else name
    if namespace in ("ampclas", "profiler", "prim", "prims", "inductor") or "c10d" in namespace:
        return ""
    packet = getattr(getattr(torch.ops, namespace), name)
    schemas = [schema_of(getattr(packet, overload)) for overload in packet.overloads()]
    if any(argument.alias_info for schema in schemas for argument in schema.arguments):
        return ""
    return name if name == "deform_conv2d" else "custom_op"
