"""Reads and mends the `state_dict` of an optimizer that is not ours."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.optim.packing import pack, unpack

_PLAIN = (bool, int, float, str)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a group's numbers, text and tensors, in which some optimizers keep running state."""
    return {
        name: value.clone() if isinstance(value, Tensor) else value
        for name, value in group.items()
        if name != "lr" and isinstance(value, (*_PLAIN, Tensor))
    }


def by_name(
    saved: dict[str, Any], own: list[Tensor], params: Mapping[str, Tensor], as_built: list[dict[str, Any]]
) -> tuple[dict[str, Tensor], Any]:
    """The state's tensors as NAME/KEY, and the rest as JSON, with only the group settings that changed."""
    names = {id(param): name for name, param in params.items()}
    tensors: dict[str, Tensor] = {}
    state, shared = {}, {}
    for key, value in saved["state"].items():
        if isinstance(key, int):
            state[names[id(own[key])]] = pack(value, f"{names[id(own[key])]}/", tensors, own[key])
        else:
            shared[key] = value
    # A group is known by its first parameter, since another run may freeze or regroup some.
    groups = {
        names[id(own[group["params"][0]])]: {
            name: value
            for name, value in settings_of(group).items()
            if isinstance(value, Tensor) or value != built.get(name)
        }
        for group, built in zip(saved["param_groups"], as_built, strict=False)
        if group["params"]
    }
    further = {name: value for name, value in saved.items() if name not in ("state", "param_groups")}
    whole = pack({"state": shared, "groups": groups, "further": further}, "/", tensors)
    return tensors, {"parameters": state, "whole": whole}


def by_place(
    fresh: dict[str, Any],
    own: list[Tensor],
    params: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
    rest: Any,
) -> dict[str, Any]:
    """The reverse of `by_name`: a new optimizer's `state_dict`, `fresh`, with the saved state put in."""
    names = {id(param): name for name, param in params.items()}
    whole = unpack(rest["whole"], tensors)
    state = fresh["state"] | whole["state"]
    for place, param in enumerate(own):
        if (packed := rest["parameters"].get(names[id(param)])) is not None:
            state[place] = unpack(packed, tensors, param)
    groups = [
        group | whole["groups"].get(names[id(own[group["params"][0]])], {}) if group["params"] else group
        for group in fresh["param_groups"]
    ]
    return fresh | whole["further"] | {"state": state, "param_groups": groups}


def widen(state: dict[str, Any], low: torch.dtype) -> None:
    """Convert to fp32 the state that an optimizer created in its parameter's 16-bit dtype."""
    state.update(
        {name: value.float() for name, value in state.items() if getattr(value, "dtype", None) is low}
    )


def restore_dtypes(loaded: Any, saved: Any) -> Any:
    """Undo torch's cast of all state to its parameter's dtype. Dicts and lists are mended in place."""
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor) and loaded.dtype != saved.dtype:
        return saved.to(loaded.device, copy=True)
    if isinstance(saved, str):  # torch takes text for a sequence, and garbles it.
        return saved
    if isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update({key: restore_dtypes(loaded[key], saved[key]) for key in loaded.keys() & saved.keys()})
    elif isinstance(loaded, list) and isinstance(saved, list):
        loaded[:] = map(restore_dtypes, loaded, saved)
    elif isinstance(loaded, tuple) and isinstance(saved, tuple):
        return tuple(map(restore_dtypes, loaded, saved))
    return loaded


def is_rounded_from(state: dict[Any, Any], exact: dict[Any, Any], own: list[Tensor]) -> bool:
    """Whether `state` equals `exact` rounded to each parameter's dtype, so that no step has changed it."""
    return all(
        torch.equal(value.to(own[place]), exact[place][name].to(own[place]))
        for place in range(len(own))
        for name, value in state.get(place, {}).items()
        if isinstance(value, Tensor) and name in exact.get(place, {})
    )
