"""Reads a file that names the classes."""

import logging
import re
from pathlib import Path

from trainer.data.readers.list_lines import LABEL_HEADING, SEPARATORS, cells, numbered_lines, unquoted
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

_INDEX_FIRST = re.compile(rf'"?(?P<index>\d{{1,9}})(\.0*)?"?:?[\s{SEPARATORS}]+(?P<name>.+)')
_INDEX_LAST = re.compile(rf'(?P<name>.*[^\s{SEPARATORS}])[\s{SEPARATORS}]+"?(?P<index>\d{{1,9}})"?')
_HEADING = re.compile(rf"(?i:names?|sep=.?)|#\s.*|.+:|{LABEL_HEADING.pattern.removeprefix('(?i)')}", re.I)

_INDEX_HEADING = re.compile(r"(?i)((class|label)[ _-]?)?(id|idx|index|number)")

Lines = dict[int, str]


def read_class_names(path: Path, expected: int | None = None) -> list[str]:
    """Lines are `0 tench, Tinca tinca` in any order, or one bare name a line.

    `expected` is the number of classes that the labels use. It tells a heading from a bare name.
    """
    lines = dict(numbered_lines(path, "class_names"))
    # A spreadsheet pads its rows with delimiters, but a lone one may be a class.
    trimmed = {number: text for number, line in lines.items() if (text := line.rstrip(SEPARATORS))}
    if sum(line != lines[number] for number, line in trimmed.items()) > len(trimmed) / 2:
        lines = trimmed
    if not lines:
        raise UserError(f"data.class_names: {path} is empty.")
    return _indexed(path, _two_columns(trimmed)) or _bare(path, lines, expected)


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


def _indexed(path: Path, lines: Lines) -> list[str] | None:
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        found = {number: pattern.fullmatch(line) for number, line in lines.items()}
        entries = {
            number: (int(each["index"]), unquoted(each["name"])) for number, each in found.items() if each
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
                if number not in entries or entries[number][0] >= len(body) or entries[number][0] in seen:
                    raise UserError(
                        f"{path}, line {number}: expected a new index from 0 to {len(body) - 1} and a name."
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
