"""The private names of torch's compiler, kept apart because the compiler is slow to import."""

import functools
from typing import Any

from torch._dynamo import config
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.variables.torch import get_overridable_functions

__all__ = ["BackendCompilerFailed", "config", "get_overridable_functions", "skip_code"]

COMPILED_CODE = ("torch._inductor.", "torch._functorch._aot_autograd.")  # the modules that run a graph


@functools.cache
def keep_casts_on_a_cpu() -> None:
    """Makes `emulate_precision_casts` hold in the compiler's C++ code, as it does by itself in torch 2.14.

    Earlier versions note that a cast to 16 bits and back gives the first value, which loses any overflow.
    """
    from torch._inductor import config as inductor
    from torch._inductor.codegen.cpp import CppKernel

    take_note = CppKernel.cache_dtype_convert

    def unless_casts_are_kept(*arguments: Any) -> None:
        if not inductor.emulate_precision_casts:
            take_note(*arguments)

    CppKernel.cache_dtype_convert = unless_casts_are_kept  # type: ignore[method-assign,assignment]
