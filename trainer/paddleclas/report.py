"""Describes what became of the keys, for a terminal and for the comments of an output file."""

import collections
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from trainer.paddleclas.conversion import Conversion
from trainer.paddleclas.ledger import Entry, Fate
from trainer.reporting.tables import text_table

_HEADINGS: dict[Fate, str] = {
    "approximated": "Approximated",
    "notice": "To know",
    "no_effect": "No effect here",
}
_REASONS_SHOWN = 15


def describe(conversion: Conversion, every_key: bool = False) -> str:
    """A report on the keys that did not simply convert. Keys with the same note share a line."""
    lines = []
    for fate, heading in _HEADINGS.items():
        if entries := conversion.with_fate(fate):
            lines += [f"{heading}:", *_grouped(entries)]
    converted = [entry.key for entry in conversion.with_fate("converted")]
    if every_key:
        return "\n".join([*lines, "Converted:", *(f"  {key}" for key in converted)])
    return "\n".join([*lines, f"The other {len(converted)} keys converted; --all lists them."])


def refusal(conversion: Conversion) -> str:
    return "\n".join(_grouped(conversion.with_fate("refused")))


def comments(conversion: Conversion, width: int) -> list[str]:
    """The notes that matter to whoever trains with the output."""
    lines = []
    for entry in conversion.with_fate("approximated", "notice"):
        if not entry.minor:
            key = re.sub(r"^DataLoader\.(\w+)\.(dataset\.\w*transform_ops\.\d+\.)?", r"\1.", entry.key)
            text = f"- {key}: {_sentence(entry.note)}"
            lines += textwrap.wrap(
                text, width - 2, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
            )
    return lines


def folder_table(outcomes: Mapping[str, tuple[str, Sequence[str]]]) -> str:
    """`outcomes` holds for each file the model that it got, or else the causes for its refusal."""
    rows = [
        [name, "refused", "; ".join(causes)] if causes else [name, "converted", detail]
        for name, (detail, causes) in outcomes.items()
    ]
    reasons = collections.Counter(cause for _, causes in outcomes.values() for cause in causes)
    converted = sum(not causes for _, causes in outcomes.values())
    parts = [text_table([["config", "result", "model or reasons"], *rows])]
    if reasons:
        commonest = [[str(count), cause] for cause, count in reasons.most_common(_REASONS_SHOWN)]
        parts.append(text_table([["configs", "commonest reasons"], *commonest]))
    return "\n\n".join([*parts, f"{converted} of {len(outcomes)} configs converted."])


def _grouped(entries: Iterable[Entry]) -> list[str]:
    keys = collections.defaultdict(list)
    for entry in entries:
        keys[entry.note].append(entry.key)
    return [f"  {', '.join(named)}: {_sentence(note)}" for note, named in keys.items()]


def _sentence(note: str) -> str:
    return note if note.endswith((".", "?")) else f"{note}."
