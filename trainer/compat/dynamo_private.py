"""The private names of torch's compiler, kept apart because the compiler is slow to import."""

from torch._dynamo import config
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.variables.torch import get_overridable_functions

__all__ = ["BackendCompilerFailed", "config", "get_overridable_functions", "skip_code"]

COMPILED_CODE = ("torch._inductor.", "torch._functorch._aot_autograd.")  # the modules that run a graph
