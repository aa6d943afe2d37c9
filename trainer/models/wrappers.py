"""Finds a model's tensors among those of a file, under whatever names its wrappers gave them."""

import collections
import logging
import re

from torch import Tensor

log = logging.getLogger(__name__)

# DataParallel and torch.compile put these into names, at any depth.
_INSERTED = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# Of two parts that fit equally, the trained model is preferred to an averaged copy or a teacher.
_COPY = re.compile(r"(?<![a-z])(ema|swa|teacher|average)", re.IGNORECASE)


def unwrapped(given: dict[str, Tensor], own: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
    """The part of `given` that has most of the names and shapes of `own`, under the names of `own`."""
    if all(name in own for name in given):
        return given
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
        return given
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
    return {known.get(name, name): value for name, value in part.items()}


def _splits(name: str) -> list[tuple[str, str]]:
    """Each way to cut a dotted name into a prefix, which may be empty, and the rest."""
    return [(name[:cut], name[cut:]) for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name)))]


def _branch(name: str, prefix: str) -> str:
    """The name, up to where it differs from the prefix."""
    return next((f"{start}*" for start, _ in _splits(name) if not prefix.startswith(start)), name)
