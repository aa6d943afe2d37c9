"""Selects modules and parameters by name or glob."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from trainer.runtime.errors import UserError, suggest


def select(names: Iterable[str], patterns: Sequence[str], key: str) -> set[str]:
    """The dotted names that a pattern matches, and all names below those. Each pattern must match."""
    lineages = {name: _lineage(name) for name in names}
    selected = set()
    for pattern in patterns:
        hits = {name for name, line in lineages.items() if any(fnmatchcase(part, pattern) for part in line)}
        if not hits:
            known = dict.fromkeys(part for line in lineages.values() for part in line if part)
            tops = ", ".join(name for name in known if "." not in name)
            way_out = suggest(pattern, known) or f" Names start with: {tops}."
            raise UserError(f"{key}: {pattern!r} matches nothing in this model.{way_out}")
        selected |= hits
    return selected


def _lineage(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[: length + 1]) for length in range(len(parts))]


def matching(names: Sequence[str], patterns: Sequence[str]) -> tuple[str, ...]:
    """The patterns that match at least one of the names."""
    return tuple(pattern for pattern in patterns if any(fnmatchcase(name, pattern) for name in names))
