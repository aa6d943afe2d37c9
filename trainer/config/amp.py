"""The `amp` block as typed values. Needs no torch, so that a mistake in it is reported at once."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from trainer.config import op_names
from trainer.config.schema import Between, Bound, Count, check_fields
from trainer.runtime.errors import UserError

# Below this, float16 gradients are flushed to zero and a step learns nothing.
MIN_LOSS_SCALE = 2.0**-14


@dataclass(frozen=True)
class LossScale:
    enabled: bool | None = None
    init: Annotated[float, Bound("from 1e-4 to 1e38", lambda value: 1e-4 <= value <= 1e38)] = 65536.0
    dynamic: bool = True
    growth_factor: Annotated[float, Bound("above 1", lambda value: value > 1)] = 2.0
    growth_interval: Count = 2000
    backoff_factor: Between = 0.5
    backoff_after: Count = 1
    patience: Count = 20

    def __post_init__(self) -> None:
        check_fields(self, "amp.loss_scale")


@dataclass(frozen=True)
class AmpConfig:
    level: Literal["O0", "OD", "O1", "O2"] = "O2"
    dtype: Literal["auto", "float16", "bfloat16"] = "auto"
    use_promote: bool = True
    master_grad: bool = False
    custom_white_list: tuple[str, ...] = ()
    custom_black_list: tuple[str, ...] = ()
    fp32_modules: tuple[str, ...] = ()
    loss_scale: LossScale = field(default_factory=LossScale)
    teacher_fp32_modules: tuple[str, ...] = ()
    on_overflow: Literal["heal", "stop"] = "heal"
    max_heals: Count = 5

    def __post_init__(self) -> None:
        check_fields(self, "amp")
        if both := self.custom_ops("custom_white_list") & self.custom_ops("custom_black_list"):
            names = ", ".join(map(repr, sorted(both)))
            raise UserError(f"amp.custom_white_list and amp.custom_black_list both hold {names}. Keep one.")

    def custom_ops(self, which: str) -> frozenset[str]:
        return frozenset(op for name in getattr(self, which) for op in op_names.resolve(name, f"amp.{which}"))

    @property
    def scales_loss(self) -> bool:
        """On by default for float16. Asking for a static scale turns it on for bfloat16 too."""
        if self.loss_scale.enabled is not None:
            return self.loss_scale.enabled
        return self.level != "O0" and (self.dtype == "float16" or not self.loss_scale.dynamic)
