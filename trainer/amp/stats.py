"""Counts of what ran in which dtype."""

from typing import NamedTuple

import torch
from tabulate import tabulate

COLUMNS = ("float16", "bfloat16", "float32", "other")
_COLUMN_OF = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}


class Call(NamedTuple):
    """The dtype that one call ran in, and the casts that it took."""

    op: str
    dtype: torch.dtype | None
    casts: tuple[torch.dtype, ...] = ()  # the dtypes of the operands that were cast for it
    castable: bool = False  # whether the white or black list could have changed its dtype
    promote_decided: bool = False  # whether `use_promote` decided its dtype


class OperatorStats:
    """`counts[op][dtype]` is the number of calls, by the dtype that the policy chose.

    A cast counts under the dtype that it reads, and an optimizer once per parameter that it updates.
    """

    def __init__(self) -> None:
        self.counts: dict[str, dict[str, int]] = {}
        # Calls whose dtype would change with the other value of `use_promote`.
        self.promote_decided = 0
        # Ops that a list entry can affect: those seen out of place, with a float operand.
        self.castable: set[str] = set()

    def add(self, op: str, dtype: torch.dtype | None) -> None:
        row = self.counts.setdefault(op, dict.fromkeys(COLUMNS, 0))
        row[_COLUMN_OF.get(dtype, "other") if dtype else "other"] += 1

    def add_call(self, call: Call) -> None:
        self.add(call.op, call.dtype)
        for source in call.casts:
            self.add("cast", source)
        if call.castable:
            self.castable.add(call.op)
        self.promote_decided += call.promote_decided

    def add_update(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self.add(type(optimizer).__name__.lower(), param.dtype)

    def table(self) -> str:
        rows = [[op, *(count or None for count in row.values())] for op, row in sorted(self.counts.items())]
        alignment = ["left", *["right"] * len(COLUMNS)]
        return tabulate(rows, ["op", *COLUMNS], "plain", missingval="-", colalign=alignment)
