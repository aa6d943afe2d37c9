"""Gives the tensors of a PaddleClas model the names and the layout of ours."""

import collections
import logging
import re
from fnmatch import fnmatchcase

from torch import Tensor, nn

from trainer.models import fitting
from trainer.models.paddleclas.catalogue import Family, families, rows
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

# Paddle saves these, and the models here compute them.
_COMPUTED = (
    *("relative_position_index", "relative_position_bias", "attn_mask", "attention_bias_idxs"),
    "num_batches_tracked",
)
_LEAVES = {"_mean": "running_mean", "_variance": "running_var"}
_NUMBER = re.compile(r"\d+")


class _Misfit(Exception):
    pass


def converted(
    given: dict[str, Tensor], model: nn.Module, name: str, size: fitting.Size, origin: str, key: str
) -> dict[str, Tensor]:
    """All of the model's tensors from `given`, or an error. Only the head may be absent or differ."""
    # A distillation run saves both its models, and a recognition run its backbone among other parts.
    role = "Teacher." if key.startswith("distill") else "Student."
    tops = collections.Counter(each.partition(".")[0] + "." for each in given)
    prefixes = sorted(["", *(top for top in tops if tops[top] > 4)], key=lambda prefix: prefix != role)
    reasons = []
    for prefix in prefixes:
        part = {each.removeprefix(prefix): value for each, value in given.items() if each.startswith(prefix)}
        try:
            tensors = _renamed(part, model, families()[rows()[name].family], size)
        except _Misfit as misfit:
            reasons.append(misfit)
            continue
        if prefix:
            log.info(f"Took {prefix}* from {origin}.")
        return tensors
    raise UserError(
        f"{key}: {origin} does not hold a {name}: {reasons[0]}. Is it another architecture, or was it built "
        "with other options?"
    )


def _renamed(
    given: dict[str, Tensor], model: nn.Module, family: Family, size: fitting.Size
) -> dict[str, Tensor]:
    """The tensors under the model's names. Raises `_Misfit` if they are not those of this architecture.

    Both sides are sorted into streams of one kind, such as the norms' biases, and then paired in order.
    """
    own, head = model.state_dict(), fitting.head_of(model)
    outer, inner = _ranks(family.outer), _ranks(family.inner)
    theirs = _streams(given, list(family.apart))
    tensors = {}
    for stream, names in _streams(own, list(family.apart.values())).items():
        sources = sorted(theirs.pop(stream, []), key=lambda source: _place(source, outer, inner))
        for target, source in zip(names, sources, strict=False):
            value, wanted = _laid_out(source, given[source], own[target]), own[target]
            new_head = target in head and value.shape[1:] == wanted.shape[1:]
            if not new_head and fitting.fitted(model, target, value, wanted, size, None) is None:
                raise _Misfit(f"its {source}, of shape {list(given[source].shape)}, does not fit")
            tensors[target] = value
        if len(sources) > len(names):
            raise _Misfit(f"it has {len(sources) - len(names)} more tensors like {sources[-1]}")
        if missing := [target for target in names[len(sources) :] if target not in head]:
            raise _Misfit(f"it has nothing for {missing[0]}")
    if theirs:
        raise _Misfit(f"it has a tensor {next(iter(theirs.values()))[0]}")
    return tensors


def _streams(tensors: dict[str, Tensor], apart: list[str]) -> dict[tuple[int, str], list[str]]:
    streams = collections.defaultdict(list)
    for name in tensors:
        layer, _, leaf = name.rpartition(".")
        if leaf in _COMPUTED:
            continue
        weight = tensors.get(f"{layer}.weight")
        if weight is None or leaf not in ("weight", "bias", *_LEAVES, *_LEAVES.values()):
            kind = "bias" if leaf == "bias" else "other"
        else:
            kind = f"{'norm' if weight.dim() == 1 else 'product'} {_LEAVES.get(leaf, leaf)}"
        part = next((index for index, globs in enumerate(apart) if _matches(name, globs)), -1)
        streams[part, kind].append(name)
    return streams


def _matches(name: str, globs: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs.split())


def _place(name: str, outer: dict[str, int], inner: dict[str, int]) -> list[tuple[int, ...]]:
    """A sort key for a tensor's place in the network. Paddle loads by name, so a file's order is no guide."""
    place = []
    for depth, part in enumerate(_parts(name)):
        ranks = inner if depth else outer
        rank = ranks.get(part, ranks.get(_NUMBER.sub("N", part), -1 if part.isdigit() else None))
        if rank is None:
            raise _Misfit(f"it has a tensor {name}")
        place.append((rank, *map(int, _NUMBER.findall(part))))
    return place


def _parts(name: str) -> list[str]:
    *layer, leaf = name.replace("..", ".").split(".")
    return layer if leaf in ("weight", "bias", *_LEAVES) else [*layer, leaf]


def _ranks(order: str) -> dict[str, int]:
    return {word: rank for rank, tied in enumerate(order.split()) for word in tied.split("|")}


def _laid_out(name: str, value: Tensor, wanted: Tensor) -> Tensor:
    if name.endswith(".weight") and value.dim() == 2:  # Paddle's linear layers are [in, out].
        return value.T[..., None, None] if wanted.dim() == 4 else value.T
    if value.dim() == 4 and wanted.dim() == 2:
        return value.flatten(1)
    if value.dim() == 4 and value.shape[1] == 4 and wanted.shape[1] < 4 and value.shape[0] == 64:
        return value[:, :3]  # `input_image_channel: 4` pads images with a channel of zeros.
    if name == "pixel_pos" and value.numel() == wanted.numel():
        return value.transpose(1, 2).reshape(wanted.shape)
    return value
