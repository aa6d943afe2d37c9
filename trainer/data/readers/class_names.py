"""Reads a file that names the classes."""

import collections
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.config.data import ListData
from trainer.config.yaml_files import read_yaml
from trainer.data.readers import list_text
from trainer.data.readers.list_text import MARKS, SEPARATORS, cells, unquoted
from trainer.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

_INDEX_FIRST = re.compile(rf'"?(?P<index>\d{{1,9}})(\.0*)?"?:?[\s{SEPARATORS}]+(?P<name>.+)')
_INDEX_LAST = re.compile(rf'(?P<name>.*[^\s{SEPARATORS}])[\s{SEPARATORS}]+"?(?P<index>\d{{1,9}})"?')
_HEADING = re.compile(rf"names?|sep=.?|#\s.*|.+:|{list_text.LABEL_HEADING.pattern}", re.I)
_INDEX_HEADING = re.compile(r"((class|label)[ _-]?)?(id|idx|index|number)", re.I)
# How JSON or a Python literal starts. Bare names such as `[unknown]` and `[0-10]` do not match.
_STRUCTURED = re.compile(r"""[\[{](\n|[\s\[]*u?["'])|\{\s*\d|\[\d+,\n""")
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum)\W*(\d[\d\W]*( classes)?)?", re.I)
_NO_OBJECT = re.compile("background", re.I)  # Detectors keep class 0 for this, and no image has it.
_MOST_HEADINGS = 5
_AS_JSON = 'If the numbers belong to the names, write the file as a JSON list: ["0 stars", "1 star"].'

Lines = dict[int, str]  # by their numbers


def read_class_names(
    config: ListData, expected: int, used: Sequence[str] = (), lacks_0: bool = False
) -> list[str]:
    """The names in `data.class_names`: lines such as `0 tench` in any order, bare names, JSON or YAML.

    `expected` is the number of classes that the labels use, which tells a heading from a bare name. `used`
    are names that are known to be in the file. `lacks_0` says that the training labels' numbers start at 1.
    """
    path = Path(config.class_names or "")
    is_json, is_checked = path.suffix.lower() == ".json", config.reader_version > 1
    lines = dict(list_text.ListFile(path, "class_names", None if is_json else config.encoding).lines())
    lines = dict(list(lines.items())[config.class_names_skip or 0 :])
    text, whole_lines = "\n".join(lines.values()), list(map(unquoted, lines.values()))
    if is_json or (_STRUCTURED.match(text) and text.endswith(("]", "}"))):
        names = _from_json(path, text, config.first_label)
    elif is_checked and path.suffix.lower() in (".yaml", ".yml"):
        listed = read_yaml(path)
        # ultralytics' data.yaml has the names under this key, beside its paths.
        listed = listed.get("names", listed) if isinstance(listed, dict) else listed
        names = _from_structure(path, listed, config.first_label)
    elif used and set(used) == set(whole_lines):
        names = whole_lines
    else:
        names = _from_lines(config, lines, expected, used)
        if is_checked and len(names) > expected > 0 and _is_a_total(names[-1], used):
            log.info(f"{path}: the last line is taken as a total, and is no class: {names.pop()!r}")
        is_settled = config.first_label or config.num_classes or config.class_names_skip is not None
        is_numbered = names[0] not in whole_lines
        if is_checked and lacks_0 and not (is_settled or is_numbered or _NO_OBJECT.search(names[0])):
            raise UserError(
                f"{path}: no training label is 0, so the label 1 may be {names[0]!r} or the name after it. "
                f"If {names[0]!r} is class 0, say so with data.num_classes={len(names)}\n"
                "If the labels count from 1, add: data.first_label=1"
            )
    if shared := [name for name, count in collections.Counter(names).items() if count > 1]:
        places = [str(place) for place, name in enumerate(names) if name == shared[0]]
        log.warning(f"{path}: classes {' and '.join(places[:5])} share the name {shared[0]!r}.")
    return names


def _from_json(path: Path, text: str, first: int) -> list[str]:
    try:
        names = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: this is not valid JSON ({first_line(error)}).") from None
    return _from_structure(path, names, first)


def _from_structure(path: Path, names: Any, first: int) -> list[str]:
    """From a list of names, or a mapping from numbers to names or from names to numbers."""
    if isinstance(names, dict):
        names = {str(key): value for key, value in names.items()}
        if all(type(value) is int for value in names.values()):
            names = {str(number): name for name, number in names.items()}
        names = [names.get(str(first + place)) for place in range(len(names))]
    if not (names and isinstance(names, list) and all(type(name) in (str, int) for name in names)):
        raise UserError(f"{path}: expected a list of names, or one name for each number from {first}.")
    return list(map(str, names))


def _from_lines(config: ListData, lines: Lines, expected: int, used: Sequence[str]) -> list[str]:
    path, first, is_checked = Path(config.class_names or ""), config.first_label, config.reader_version > 1
    # A spreadsheet pads its rows with delimiters, but a lone delimiter may be a class.
    trimmed = {number: text for number, line in lines.items() if (text := line.rstrip(SEPARATORS))}
    if sum(line != lines[number] for number, line in trimmed.items()) > len(trimmed) / 2:
        lines = trimmed
    if not lines:
        raise UserError(f"data.class_names: {path} is empty.")
    pairs = _two_columns(trimmed, is_checked)
    names = _index_first(path, pairs, first) or _index_last(pairs, expected, first)
    only_spaces = not any(mark in line for line in trimmed.values() for mark in MARKS + ":")
    if names and only_spaces and len(set(names)) < 0.9 * len(names):
        raise UserError(
            f"{path}: the number that starts each line may be an index or part of the name, and as an index "
            f"it leaves classes with one name, such as {max(names, key=names.count)!r}. {_AS_JSON}"
        )
    if not names and is_checked:
        _refuse_a_table(path, lines)
    if names or config.class_names_skip is not None:
        return names or [unquoted(line) or line for line in lines.values()]
    return _bare(path, lines, expected, used, is_checked)


def _refuse_a_table(path: Path, lines: Lines) -> None:
    """Each whole row would be a class's name. A comma before a space may be part of a name."""
    texts = [re.sub(r", (?=[^\W\d])", " ", line) for line in lines.values()]
    between = list_text.guess_delimiter(texts, MARKS, len)
    widths = {len(cells(text, between)) for text in texts}
    if len(widths) == 1 and min(widths) > 2:
        raise UserError(
            f"data.class_names: {path} has {min(widths)} columns, and it is not clear which has the names. "
            "Give it a header with the columns id and name, or write the names as a JSON list."
        )


def _two_columns(lines: Lines, drops_types: bool) -> Lines:
    """The index and the name of each row, if a header shows further columns. Otherwise the same lines.

    With `drops_types`, a title such as `Class ID (int)` is understood too.
    """
    for number, header in list(lines.items())[:_MOST_HEADINGS]:
        between = list_text.guess_delimiter([header], MARKS, len)
        titles = [re.sub(r" *\(.*\)$", "", each) if drops_types else each for each in cells(header, between)]
        index = next((place for place, title in enumerate(titles) if _INDEX_HEADING.fullmatch(title)), None)
        name = next((at for at, title in enumerate(titles) if _is_heading(title) and at != index), None)
        if len(titles) > 2 and index is not None and name is not None:
            blanks = [""] * len(titles)
            rows = {later: cells(line, between) + blanks for later, line in lines.items() if later > number}
            return {later: f"{row[index]} {row[name]}" for later, row in rows.items()}
    return lines


def _entries(pattern: re.Pattern[str], lines: Lines, first: int) -> dict[int, tuple[int, str]]:
    """The index and the name on each line that matches."""
    matches = {number: found for number, line in lines.items() if (found := pattern.fullmatch(line))}
    return {at: (int(found["index"]) - first, unquoted(found["name"])) for at, found in matches.items()}


def _index_first(path: Path, lines: Lines, first: int) -> list[str] | None:
    """The names on lines such as `0 tench`, or None if the file is not numbered in that way."""
    entries = _entries(_INDEX_FIRST, lines, first)
    start = min(entries, default=0)
    body = [number for number in lines if number >= start]
    indices = {index for index, _ in entries.values()}
    counts_from_0 = {0, 1} <= indices and len(entries) > len(body) / 2
    if not counts_from_0 and len(entries) <= len(lines) / 2:
        return None
    names: dict[int, str] = {}
    for number in body:
        index, name = entries.get(number, (-1, ""))
        if not 0 <= index < len(body) or index in names:
            problem = f"expected a new index from {first} to {first + len(body) - 1} and a name."
            if indices == set(range(1, len(body) + 1)):
                problem += f" {_AS_JSON} If names and labels count from 1, add: data.first_label=1"
            raise UserError(f"{path}, line {number}: {problem}")
        names[index] = name
    return [names[index] for index in range(len(names))]


def _index_last(lines: Lines, expected: int, first: int) -> list[str] | None:
    """The names on lines such as `tench,0`, or None if the file is not numbered in that way."""
    entries = _entries(_INDEX_LAST, lines, first)
    # A title may end in a year, which is too large for an index.
    start = next((number for number, (index, _) in entries.items() if index < len(lines)), 0)
    titles = [number for number in lines if number < start]
    names = dict(entry for number, entry in entries.items() if number >= start)
    if sorted(names) != list(range(len(lines) - len(titles))) or len(names) < max(2, len(lines) / 3):
        return None

    def is_title(number: int) -> bool:
        is_set_apart = number + 1 not in lines and len(names) == expected
        return is_set_apart or _is_heading(lines[number]) or _is_heading(lines[number].split()[0])

    # `class 0` and `class 1` are bare names, as are `cat`, `room 0` and `hall 1`.
    only_spaces = not any(mark in lines[start] for mark in MARKS)
    if only_spaces and (len(set(names.values())) < len(names) or not all(map(is_title, titles))):
        return None
    return [names[index] for index in range(len(names))]


def _is_heading(line: str) -> bool:
    return _HEADING.fullmatch(unquoted(line)) is not None


def _is_a_total(name: str, used: Sequence[str]) -> bool:
    return name not in used and _TOTAL.fullmatch(name) is not None


def _bare(path: Path, lines: Lines, expected: int, used: Sequence[str], is_checked: bool) -> list[str]:
    """One name a line. Lines beyond the `expected` number may be headings."""
    numbers, names = list(lines), [unquoted(line) or line for line in lines.values()]
    spare = len(names) - expected
    if spare <= 0 or expected <= 0:
        return names
    has_a_total = is_checked and _is_a_total(names[-1], used)
    if has_a_total and re.search(r"\d", names[-1]):
        return _bare(path, dict(list(lines.items())[:-1]), expected, used, is_checked)
    where = f"{path}, line {numbers[0]}"
    is_set_apart = numbers[spare] - numbers[spare - 1] > numbers[-1] - numbers[-2]
    if spare <= _MOST_HEADINGS and (is_set_apart or _is_heading(names[spare - 1])):
        log.info(f"{where} is taken as a heading: {names[0]!r}")
        return names[spare:]
    stands_out = " " in names[0] and sum(" " in name for name in names[1:]) < len(names) / 10
    may_be_a_title = is_checked and (spare <= _MOST_HEADINGS or stands_out) and names[0] not in used
    if may_be_a_title or _is_heading(names[0]):
        # Where the labels are names, the lines above the first of those can be counted.
        titles = next((place for place, name in enumerate(names) if name in used), spare - has_a_total)
        titles = titles if titles <= _MOST_HEADINGS else 1
        raise UserError(
            f"{where}: {names[0]!r} may be a heading or class 0, since the file has {len(names)} names "
            f"and the labels use {expected}. If it is a class, say so with data.class_names_skip=0\n"
            f"That key counts the lines of titles. "
            f"To start with {names[titles]!r}, add: data.class_names_skip={titles}"
        )
    log.info(f"{path} has {len(names)} names, from {names[0]!r} on, and the labels use {expected}.")
    return names
