"""The rule that chooses the dtype of each call."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from trainer.config import op_names
from trainer.config.amp import AmpConfig
from trainer.runtime import device as hardware

_DEFAULT_BLACK = {"O1": op_names.BLACK_AT_O1, "O2": op_names.BLACK_AT_O2}


@dataclass(frozen=True)
class Policy(AmpConfig):
    """Decides the precision of each operator. It takes the keys of the `amp` block."""

    if TYPE_CHECKING:
        low: torch.dtype = torch.bfloat16
        white_list: frozenset[str] = frozenset()
        black_list: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        dtype: Any = self.dtype
        name = hardware.default_low_dtype() if dtype == "auto" else str(dtype).removeprefix("torch.")
        object.__setattr__(self, "dtype", name)
        super().__post_init__()
        white, black = self.custom_ops("custom_white_list"), self.custom_ops("custom_black_list")
        white, black = (
            (op_names.WHITE - black) | white,
            (_DEFAULT_BLACK.get(self.level, frozenset()) - white) | black,
        )
        object.__setattr__(self, "low", getattr(torch, self.dtype))
        object.__setattr__(self, "white_list", white if self.level != "O0" else frozenset())
        object.__setattr__(self, "black_list", black if self.level != "O0" else frozenset())

    @functools.cached_property
    def ran_low(self) -> set[tuple[Any, ...]]:
        """The op name and operand dtypes of each call that has run in 16 bits so far."""
        return set()

    def target(self, op: str, any_fp32: bool) -> torch.dtype | None:
        """The dtype that a call's float operands are cast to, or None to leave them alone."""
        if self.level == "O0":
            return None
        if op in self.white_list:
            return self.low
        if op in self.black_list or self.level == "OD":
            return torch.float32
        if any_fp32 and (self.level == "O1" or self.use_promote):
            return torch.float32
        return self.low

    def promote_decides(self, op: str, any_fp32: bool) -> bool:
        """Whether the other value of `use_promote` would give this call another dtype."""
        return self.level == "O2" and any_fp32 and op not in self.white_list and op not in self.black_list
