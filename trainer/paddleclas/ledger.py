"""Records what becomes of each key. A key that no converter reads is refused, so none can be dropped."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from trainer.config import schema
from trainer.paddleclas.source import literal
from trainer.runtime.errors import UserError, suggest

Place = tuple[Any, ...]
Fate = Literal["refused", "approximated", "notice", "no_effect", "converted"]
WRONG_VALUE = "a wrong value"


@dataclass(frozen=True)
class Entry:
    """What became of one key of the PaddleClas config."""

    key: str
    fate: Fate
    note: str = ""
    minor: bool = False  # The difference is too small for a comment in the output file.
    cause: str = ""  # The table for a folder of configs counts refusals by this.


def dotted(place: Place) -> str:
    """A place as a dotted key, the form that `-o` takes."""
    return ".".join(map(str, place))


class Ledger:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.read: set[Place] = set()
        self.reported: set[Place] = set()  # A report on a section covers all the keys below it.
        self.asked: dict[Place, set[str]] = collections.defaultdict(set)

    def close(self, values: dict[Any, Any]) -> list[Entry]:
        """The entries so far, and one for each key that has none yet."""
        entries = [*self.entries, *(entry for key in values for entry in self._rest((key,), values[key]))]
        return list(dict.fromkeys(entries))

    def _rest(self, place: Place, value: Any) -> Iterator[Entry]:
        if place in self.reported:
            return
        opened = place in self.asked
        if opened and value and isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._rest((*place, key), item)
        elif opened or place in self.read:
            yield Entry(dotted(place), "converted")
        elif value is None:
            yield Entry(dotted(place), "no_effect", "it is empty")
        else:
            way_out = suggest(str(place[-1]), self.asked.get(place[:-1], ()), cutoff=0.75)
            way_out = way_out or f" To do without it, add -o {dotted(place)}=None."
            cause = f"{place[-1]}: no counterpart"
            yield Entry(dotted(place), "refused", f"this key has no counterpart.{way_out}", cause=cause)


class Section:
    """A mapping in the source. Reading a key marks it as converted, unless it is also reported."""

    def __init__(self, ledger: Ledger, values: dict[Any, Any], place: Place = ()) -> None:
        self.ledger, self.values, self.place = ledger, values, place
        ledger.asked[place] |= set()

    def __contains__(self, key: str) -> bool:
        return literal(self.values.get(key)) is not None

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """The key's value as `kind`. An absent key gives the default, and so does a refused value."""
        self.ledger.asked[self.place].add(key)
        self.ledger.read.add((*self.place, key))
        if key not in self:
            return default
        try:
            return schema.convert(kind, self.values[key] if kind is str else literal(self.values[key]), "")
        except UserError as error:
            self.refuse_value(key, str(error).removeprefix(": ").removesuffix("."))
            return default

    def need(self, key: str, kind: Any, stand_in: Any) -> Any:
        """A required key's value. A missing key is refused, and `stand_in` lets the conversion go on."""
        if key not in self and not self._is_reported(self.place):
            self._record(key, "refused", "this key is required", cause=f"{key} is missing")
        return self.get(key, kind, stand_in)

    def child(self, key: Any, required: bool = False) -> "Section":
        self.ledger.asked[self.place].add(str(key))
        value = self.values.get(key)
        if key in self and not isinstance(value, dict):
            self.refuse_value(key, f"expected a section with keys, got {value!r:.60}")
        elif required and not value and not self._is_reported(self.place):
            self._record(key, "refused", "this section is required", cause=f"{key} is missing")
        return Section(self.ledger, value if isinstance(value, dict) else {}, (*self.place, key))

    def operators(self, key: str) -> list[tuple[str, "Section"]]:
        """The names and settings in a list such as `- RandFlipImage: {flip_code: 1}`."""
        self.ledger.asked[self.place].add(key)
        items = self.values[key] if key in self else []
        if not isinstance(items, list):
            self.refuse_value(key, f"expected a list, got {items!r:.60}")
            return []
        listed = Section(self.ledger, dict(enumerate(items)), (*self.place, key))
        found = []
        for index, item in enumerate(items):
            if item is not None:
                holder = listed.child(index)
                found += [(str(name), holder.child(name)) for name in holder.values]
        return found

    def unread(self) -> list[Any]:
        known = self.ledger.asked[self.place]
        return [key for key in self.values if key not in known and not self._is_reported((*self.place, key))]

    # In each report, a key of None means this whole section.

    def refuse(self, key: Any, note: str, cause: str = "") -> None:
        self._record(key, "refused", note, cause=cause)

    def refuse_value(self, key: Any, note: str) -> None:
        self.refuse(key, note, cause=WRONG_VALUE)

    def approximate(self, key: Any, note: str, minor: bool = False) -> None:
        """Report a difference from PaddleClas. After one on a whole section, its keys must still be read."""
        self._record(key, "approximated", note, minor=minor, covers=key is not None)

    def notice(self, key: Any, note: str) -> None:
        """Report a key that converts, but has a consequence that the user must know."""
        self._record(key, "notice", note, covers=key is not None)

    def no_effect(self, key: Any, note: str) -> None:
        """Report that a key changes nothing here, if the config has that key."""
        self.ledger.asked[self.place].add(str(key))
        if self.values if key is None else key in self.values:
            self._record(key, "no_effect", note)

    def leave_rest(self, note: str) -> None:
        """Report that none of the unread keys changes anything here."""
        for key in self.unread():
            self.no_effect(key, note)

    def _record(
        self, key: Any, fate: Fate, note: str, minor: bool = False, cause: str = "", covers: bool = True
    ) -> None:
        place = self.place if key is None else (*self.place, key)
        self.ledger.entries.append(Entry(dotted(place), fate, note, minor, cause or f"{place[-1]}: {note}"))
        if covers:
            self.ledger.reported.add(place)

    def _is_reported(self, place: Place) -> bool:
        return any(place[:length] in self.ledger.reported for length in range(1, len(place) + 1))
