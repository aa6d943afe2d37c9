"""Lets a run resume under a transformers that has renamed its model's tensors."""

from typing import Any

from torch import Tensor, nn

from trainer.models import hugging_face
from trainer.runtime.errors import UserError

Sections = dict[str, dict[str, Tensor]]


def under_current_names(model: nn.Module, state: Any, tensors: Sections) -> tuple[Any, Sections]:
    """An optimizer's `state` and a checkpoint's `tensors`, with the names that `model` has now."""
    names = hugging_face.new_names(model, tensors.get("model", {}))
    if not names:
        return state, tensors
    if rearranged := [old for old, new in names.items() if new is None]:
        raise UserError(
            f"resume: this version of transformers has no tensor like {rearranged[0]}, so the optimizer's "
            "state no longer fits. Install the version that the run began with, or start a new run from its "
            "weights, with model.pretrained."
        )

    def renamed(value: Any) -> Any:
        if isinstance(value, str):  # a name, or a path such as NAME/exp_avg
            return "/".join(names.get(part) or part for part in value.split("/"))
        if isinstance(value, dict):
            return {renamed(key): renamed(item) for key, item in value.items()}
        return list(map(renamed, value)) if isinstance(value, list) else value

    return renamed(state), renamed(tensors)
