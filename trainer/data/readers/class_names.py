"""Reads a file that names the classes."""

import ast
import collections
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from trainer.data.readers.list_lines import LABEL_HEADING, SEPARATORS, cells, numbered_lines, unquoted
from trainer.runtime.errors import UserError, first_line

log = logging.getLogger(__name__)

_INDEX_FIRST = re.compile(rf'"?(?P<index>\d{{1,9}})(\.0*)?"?:?[\s{SEPARATORS}]+(?P<name>.+)')
_INDEX_LAST = re.compile(rf'(?P<name>.*[^\s{SEPARATORS}])[\s{SEPARATORS}]+"?(?P<index>\d{{1,9}})"?')
_HEADING = re.compile(rf"(?i:names?|sep=.?)|#\s.*|.+:|{LABEL_HEADING.pattern.removeprefix('(?i)')}", re.I)

_INDEX_HEADING = re.compile(r"(?i)((class|label)[ _-]?)?(id|idx|index|number)")

_AS_JSON = 'If the numbers belong to the names, write the file as a JSON list: ["0 stars", "1 star"].'

Lines = dict[int, str]


def read_class_names(
    path: Path,
    expected: int | None = None,
    encoding: str | None = None,
    first: int = 0,
    used: Sequence[str] = (),
) -> list[str]:
    """Lines are `0 tench, Tinca tinca` in any order, or one bare name a line. Or the file is JSON.

    `expected` is the number of classes that the labels use, which tells a heading from a bare name. `first`
    is the number of the first class. `used` are names that are known to be in the file.
    """
    lines = dict(numbered_lines(path, "class_names", None if path.suffix.lower() == ".json" else encoding))
    names = _structured(path, "\n".join(lines.values()), first)
    if names is None:
        whole = list(map(unquoted, lines.values()))
        names = whole if used and set(used) == set(whole) else _from_lines(path, lines, expected, first)
    if shared := [name for name, count in collections.Counter(names).items() if count > 1]:
        places = [str(place) for place, name in enumerate(names) if name == shared[0]]
        log.warning(f"{path}: classes {' and '.join(places[:5])} share the name {shared[0]!r}.")
    return names


def _structured(path: Path, text: str, first: int) -> list[str] | None:
    """A list, or a mapping between numbers and names, as JSON or Python writes it."""
    if text[:1] + text[-1:] not in ("[]", "{}") and path.suffix.lower() != ".json":
        return None
    try:
        content = (
            json.loads(text)
            if path.suffix.lower() == ".json" or "'" not in text[:20]
            else ast.literal_eval(text)
        )
    except (ValueError, SyntaxError, RecursionError) as error:
        if path.suffix.lower() != ".json" and text[:2].strip() not in ("{", "[", '{"', '["'):
            return None
        raise UserError(f"{path}: this is not valid JSON ({first_line(error)}).") from None
    content = content.get("id2label", content) if isinstance(content, dict) else content
    if isinstance(content, dict):
        by_name = all(type(value) is int for value in content.values())
        indexed = {
            str(value if by_name else key): key if by_name else value for key, value in content.items()
        }
        content = [indexed.get(str(first + place)) for place in range(len(content))]
    # ImageNet's index has a synset before each name.
    names = (
        [each[-1] if isinstance(each, list) and each else each for each in content]
        if isinstance(content, list)
        else []
    )
    if not names or not all(type(name) in (str, int) for name in names):
        raise UserError(f"{path}: expected a list of names, or a name for each number from {first}.")
    return list(map(str, names))


def _from_lines(path: Path, lines: Lines, expected: int | None, first: int) -> list[str]:
    # A spreadsheet pads its rows with delimiters, but a lone one may be a class.
    trimmed = {number: text for number, line in lines.items() if (text := line.rstrip(SEPARATORS))}
    if sum(line != lines[number] for number, line in trimmed.items()) > len(trimmed) / 2:
        lines = trimmed
    if not lines:
        raise UserError(f"data.class_names: {path} is empty.")
    names = _indexed(path, _two_columns(trimmed), first)
    spaced = not any(mark in line for line in trimmed.values() for mark in ",;|\t:")
    if names and spaced and len(set(names)) < 0.9 * len(names):
        raise UserError(
            f"{path}: the number that starts each line may be an index or part of the name, and as an index "
            f"it leaves classes with one name, such as {max(names, key=names.count)!r}. {_AS_JSON}"
        )
    return names or _bare(path, lines, expected)


def _two_columns(lines: Lines) -> Lines:
    """Of a table whose header has more, the index and the name."""
    for number, header in list(lines.items())[:5]:
        between = max(",;\t|", key=header.count)
        titles = cells(header, between)
        index = next((column for column, title in enumerate(titles) if _INDEX_HEADING.fullmatch(title)), None)
        names = [column for column, title in enumerate(titles) if _is_heading(title) and column != index]
        if len(titles) > 2 and index is not None and names:
            rows = {
                later: cells(line, between) + [""] * len(titles)
                for later, line in lines.items()
                if later > number
            }
            return {later: f"{row[index]} {row[names[0]]}" for later, row in rows.items()}
    return lines


def _indexed(path: Path, lines: Lines, first: int) -> list[str] | None:
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        found = {number: pattern.fullmatch(line) for number, line in lines.items()}
        entries = {
            number: (int(each["index"]) - first, unquoted(each["name"]))
            for number, each in found.items()
            if each
        }
        body = [number for number in lines if number >= min(entries, default=0)]
        names = dict(entries.values())
        complete = len(entries) == len(body) > 1 and sorted(names) == list(range(len(body)))
        # `class 0` and `class 1` are bare names, as are `cat`, `room 0` and `hall 1`.
        if pattern is _INDEX_LAST and complete:
            spaced = not any(mark in lines[body[0]] for mark in ",;|\t")
            headed = all(_is_heading(lines[number].split()[0]) for number in lines if number not in entries)
            complete = not spaced or (len(set(names.values())) == len(names) and headed)
        if complete and len(body) >= len(lines) / 3:
            return [names[index] for index in range(len(names))]
        counts_from_0 = {0, 1} <= set(names) and len(entries) > len(body) / 2
        if pattern is _INDEX_FIRST and (counts_from_0 or len(entries) > len(lines) / 2):
            seen: set[int] = set()
            for number in body:
                if (
                    number not in entries
                    or not 0 <= entries[number][0] < len(body)
                    or entries[number][0] in seen
                ):
                    from_1 = sorted(names) == list(range(1, len(body) + 1))
                    raise UserError(
                        f"{path}, line {number}: expected a new index from {first} to "
                        f"{first + len(body) - 1} and a name."
                        + f" {_AS_JSON} If names and labels count from 1, add: data.first_label=1"
                        * from_1
                    )
                seen.add(entries[number][0])
            return [names[index] for index in range(len(names))]
    return None


def _is_heading(line: str) -> bool:
    return _HEADING.fullmatch(unquoted(line)) is not None


def _bare(path: Path, lines: Lines, expected: int | None) -> list[str]:
    numbers, names = list(lines), [unquoted(line) or line for line in lines.values()]
    spare = len(names) - (expected or len(names))
    # The lines up to the last that reads like a heading, or that a blank line sets apart.
    headings = max(
        (
            index + 1
            for index in range(min(spare, 5))
            if _is_heading(names[index]) or numbers[index + 1] - numbers[index] > numbers[-1] - numbers[-2]
        ),
        default=0,
    )
    if headings and headings == spare:
        log.info(f"{path}, line {numbers[0]} is taken as a heading: {names[0]!r}")
        return names[headings:]
    if spare > 0 and _is_heading(names[0]):
        raise UserError(
            f"{path}, line {numbers[0]}: {names[0]!r} may be a heading or class 0. "
            "Remove it, or number the lines."
        )
    if spare > 0:
        log.warning(
            f"{path}, line {numbers[0]}: {names[0]!r} is taken as class 0. If it is a title, remove it: the "
            f"file has {len(names)} names, and the labels use {expected}."
        )
    return names
