"""Finds a model's tensors among those of a file, under whatever names its wrappers gave them."""

import collections
import logging
import re
from typing import NamedTuple

from torch import Tensor

log = logging.getLogger(__name__)

# DataParallel and torch.compile put these into names, at any depth.
_INSERTED = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# Of two parts that fit equally, the trained model is preferred to an averaged copy or a teacher.
_COPY = re.compile(r"(?<![a-z])(ema|swa|teacher|average)", re.IGNORECASE)
_AUXILIARY = re.compile(r"(?<![a-z])aux", re.IGNORECASE)


class Unwrapped(NamedTuple):
    part: dict[str, Tensor]  # under the model's names
    beside: dict[str, Tensor]  # what the wrapper holds besides, such as a head of its own


def unwrapped(given: dict[str, Tensor], own: dict[str, Tensor], origin: str) -> Unwrapped:
    """The part of `given` that has most of the names and shapes of `own`."""
    if all(name in own for name in given):
        return Unwrapped(given, {})
    known = {_INSERTED.sub("", name): name for name in own}
    plain = {_INSERTED.sub("", name): value for name, value in given.items()}
    # Each tensor votes for the pairs of prefixes, in the file and in the model, under which it fits.
    # The model has a prefix when it wraps a backbone, and the file holds only that backbone.
    ends = collections.defaultdict(list)
    for name in known:
        for outer, end in _splits(name):
            ends[end].append(outer)
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name, value in plain.items():
        for prefix, end in _splits(name):
            votes.update(
                (prefix, outer) for outer in ends[end] if own[known[outer + end]].shape == value.shape
            )

    def is_plausible(prefix: str, outer: str) -> bool:
        """Whether enough tensors fit. One block of a network may fit another network by chance."""
        most_of_the_file = 2 * sum(name.startswith(prefix) for name in plain) > len(plain)
        return 2 * votes[prefix, outer] > len(own) or (most_of_the_file and not outer)

    ranked = sorted(votes, key=lambda pair: (-votes[pair], len(pair[1]), bool(_COPY.search(pair[0]))))
    if not (ranked := [pair for pair in ranked[:20] if is_plausible(*pair)]):
        return Unwrapped(given, {})
    prefix, outer = ranked[0]
    if prefix or outer:
        others = [name for name in plain if not name.startswith(prefix)]
        parts = ", ".join(dict.fromkeys(_branch(name, prefix) for name in others))
        renamed = f", as {outer}*" if outer else ""
        left = f". Left: {parts}" if others else ""
        log.info(f"Took {prefix}* from {origin}{renamed}{left}")
    if twins := [pair[0] for pair in ranked[1:] if votes[pair] == votes[ranked[0]] and pair[1] == outer]:
        log.info(f"{twins[0]}* fits as well. To use that part, save it to a file by itself.")
    part = {
        outer + name.removeprefix(prefix): value for name, value in plain.items() if name.startswith(prefix)
    }
    # Other networks in the file, such as an average or a teacher, have heads that are not this part's.
    others = [name for name in plain if not name.startswith((prefix, *twins))]
    others = [name for name in others if set(_COPY.findall(name)) == set(_COPY.findall(prefix))]
    beside: dict[str, Tensor] = {}
    for wrapper, _ in reversed(_splits(prefix)):  # from the innermost wrapper outwards
        beside = {name: plain[name] for name in others if name.startswith(wrapper)}
        if any(value.dim() > 1 for value in beside.values()):
            break
    return Unwrapped({known.get(name, name): value for name, value in part.items()}, beside)


def head_among(spare: dict[str, Tensor], weight: Tensor, rows: int) -> str | None:
    """The name of the one layer among `spare` that can take the place of a head's `weight`, with `rows` rows.

    The last layer of a deeper head cannot, since it reads what the layers before it give.
    """
    layers = {name.removesuffix("weight"): value for name, value in spare.items() if name.endswith("weight")}
    layers = {name: value for name, value in layers.items() if value.dim() and not _AUXILIARY.search(name)}
    width = weight[0].numel()
    fitting = [name for name, value in layers.items() if (len(value), value[0].numel()) == (rows, width)]
    is_deeper = any(len(value) == width for name, value in layers.items() if name not in fitting)
    return fitting[0] if len(fitting) == 1 and not is_deeper else None


def _splits(name: str) -> list[tuple[str, str]]:
    """Each way to cut a dotted name into a prefix, which may be empty, and the rest."""
    return [(name[:cut], name[cut:]) for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name)))]


def _branch(name: str, prefix: str) -> str:
    """The name, up to where it differs from the prefix."""
    return next((f"{start}*" for start, _ in _splits(name) if not prefix.startswith(start)), name)
