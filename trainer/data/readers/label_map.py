"""Applies `data.label_map`, and finds the labels that need it."""

import collections
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from trainer.config.mappings import as_override
from trainer.runtime.errors import UserError, first_few, suggest

log = logging.getLogger(__name__)

# How people and tools say that an image has no label. The first kind is known in the name of a folder too.
UNLABELLED = re.compile(r"_?(un|not?[ _-]?)label(l?ed)?|_?unsorted|_?unannotated", re.I)
MISSING_VALUE = re.compile(r"#?n/?a|n\.a\.|<na>|nan|null|\\N|\?+|tbd|todo|#[\w/]+[!?]|-?inf(inity)?", re.I)
# These are often one of two real classes, as in -1 and 1, so they are doubted only beside two others.
_PERHAPS_UNLABELLED = re.compile(
    r"-(1|9+|100)|[-.\u2013\u2014]+|None|(?i:unknown|undefined|unsure|unclear|ignored?)"
)
_LONGEST_RUN = 50  # of numbered classes, beside which a far code stands out
_FAR_CODES = {"99", "255", "999", "9999"}  # Surveys and masks use these for "no label", among small numbers.
_NUMBER = re.compile(r"[+-]?\d*\.?\d+")
# Such as (1), 1- and "about 1". A bound such as 3+ or <5, a range, and a grade such as 4a are names.
_NUMBER_AND_MORE = re.compile(r"([^\d+<>]+ )?[^\w+<>≤≥]*\d+(\.\d+)?[^\w+%]*")
_WRITTEN_AS_A_FLOAT = re.compile(r"-?\d+(\.\d*|(\.\d*)?[eE][+-]\d+)")
_LEAST_PAIRS_OF_AN_ALPHABET = 5  # With this many pairs such as A and a, the classes are letters.


def plain_value(text: str) -> str:
    """One form for the ways in which tools write the same value, such as 3 and 3.0, or True and TRUE."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if text.lower() in ("true", "false"):
        return text.lower()
    if _WRITTEN_AS_A_FLOAT.fullmatch(text) and float(text).is_integer() and abs(float(text)) < 2**53:
        return str(int(float(text)))
    return text


class LabelMap:
    def __init__(self, given: Mapping[str, str | None] | None) -> None:
        self.given = dict(given or {})
        self._keys = {plain_value(key): key for key in self.given} | {key: key for key in self.given}
        self._used: set[str] = set()
        self._others: set[str] = set()

    def __call__(self, label: str) -> str | None:
        """The label's new name, or None if its image is dropped."""
        if not self.given:
            return label
        key = self._keys.get(label, self._keys.get(plain_value(label)))
        if key is None:
            self._others.add(label)
            return label
        self._used.add(key)
        return self.given[key]

    def require_no_typo(self, class_names: Collection[str] = ()) -> None:
        """Call this once every label has been looked up. `class_names` are those of a file of names."""
        others = sorted(self._others - set(self.given.values()))
        for key in (key for key in self.given if key not in self._used):
            problem = f"data.label_map: no image has the label {key!r}."
            if key in class_names and not self._others & set(class_names):
                raise UserError(f"{problem} Give each label as the list has it, here by its number.")
            alike = [other for other in others if _spelling(other) == _spelling(key)]
            # Numbered labels are alike by nature.
            if (alike or not re.search(r"\d", key)) and (
                nearest := suggest([*alike, key][0], others, cutoff=0.8)
            ):
                raise UserError(problem + nearest)
            log.warning(f"{problem} The other labels are {first_few(others) or 'all in the map'}.")

    def doubts(
        self, counts: Mapping[str, int], source: str, known: Collection[str] = (), folders: bool = False
    ) -> str:
        """Why some labels may be no classes, ending in the key to add, or else an empty string.

        `counts` has the labels after the map. Those that the map gives, or that are `known`, are meant.
        """
        meant = {*self.given.values(), *known}
        markers = [each for each in _markers(counts, folders) if each not in meant]
        twins = [some for some in _twins(each for each in counts if each not in markers) if set(some) - meant]
        lines, mended = [], dict[str, str | None]()
        if markers:
            mended |= dict.fromkeys(markers)
            shown = first_few(list(map(repr, markers)))
            lines.append(f"{source}: {shown} may mean that there is no label, or be miswritten.")
        for some in twins:
            usual = max(some, key=lambda each: (each in meant, counts[each]))
            mended |= {each: usual for each in some if each != usual}
        if twins:
            shown = first_few([" and ".join(map(repr, some)) for some in twins], 5)
            lines.append(f"{source}: {shown} may be one class, spelt in several ways.")
        if not lines:
            return ""
        kept = self.override_with({each: each for some in (markers, *twins) for each in some})
        actions = [*(["drop those images"] if markers else []), *(["join the spellings"] if twins else [])]
        lines.append(f"If each is a class of its own, say so with {kept}")
        return "\n".join([*lines, f"To {' and '.join(actions)}, add: {self.override_with(mended)}"])

    def override_with(self, more: Mapping[str, str | None]) -> str:
        """The argument to paste, with today's entries too. `more` maps labels as today's map leaves them."""
        earlier = {key: new if new is None else more.get(new, new) for key, new in self.given.items()}
        only_given = set(self.given.values()) - self._others
        return as_override(
            "data.label_map", earlier | {key: more[key] for key in more if key not in only_given}
        )


def _markers(labels: Collection[str], folders: bool) -> list[str]:
    markers = [each for each in labels if UNLABELLED.fullmatch(each)]
    if folders:  # Someone made a folder such as `unknown` on purpose.
        return markers
    markers += filter(MISSING_VALUE.fullmatch, labels)
    unsure = [each for each in labels if _PERHAPS_UNLABELLED.fullmatch(plain_value(each))]
    is_a_scale = any(re.fullmatch(r"-[\d.]+", each) for each in labels if each not in unsure)
    unsure = [each for each in unsure if not (is_a_scale and each.startswith("-"))]
    if len(labels) - len(markers) - len(unsure) > 1:
        markers += unsure
    return markers + _strays_among_numbers([each for each in labels if each not in markers])


def _strays_among_numbers(labels: list[str]) -> list[str]:
    """The few labels that are almost numbers where the rest are, or a code far above a run of numbers."""
    numbers = {each: float(plain) for each in labels if _NUMBER.fullmatch(plain := plain_value(each))}
    strays = [each for each in labels if each not in numbers and _NUMBER_AND_MORE.fullmatch(each)]
    if any(each.endswith("+") for each in labels):  # Grades run 1+, 1, 1-.
        strays = [each for each in strays if not each.endswith("-")]
    codes = [each for each in numbers if plain_value(each) in _FAR_CODES]
    rest = [value for each, value in numbers.items() if each not in codes]
    is_a_short_run = len(rest) > 1 and max(rest) <= len(rest) < _LONGEST_RUN
    return (strays if len(strays) < len(numbers) else []) + (codes if is_a_short_run else [])


def _spelling(label: str) -> str:
    plain = re.sub(r"[\u00ad\u200b\u200e\u200f\u2060]", "", plain_value(label).casefold())  # invisible
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])", "", plain).rstrip(" .?") or label


def _twins(labels: Iterable[str]) -> list[list[str]]:
    """Each set of labels that differ only in case, in the marks between words, or as 3 does from 3.0."""
    alike = collections.defaultdict(list)
    for label in labels:
        alike[_spelling(label)].append(label)
    twins = {spelling: some for spelling, some in alike.items() if len(some) > 1}
    is_an_alphabet = sum(len(each) == 1 and each.isalpha() for each in twins) >= _LEAST_PAIRS_OF_AN_ALPHABET
    return [some for spelling, some in twins.items() if not (is_an_alphabet and len(spelling) == 1)]
