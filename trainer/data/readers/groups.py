"""The column of groups. A group whose cells differ or are missing would fall on both sides of a split."""

import collections
import re
from collections.abc import Iterable, Sequence

from trainer.config.data import ListData
from trainer.data.content import NO_MARK, mark
from trainer.data.readers.label_map import MISSING_VALUE, plain_value
from trainer.runtime.errors import first_few

DITTO = ('"', "''", "〃", "ditto")  # ways to write "as above"


def is_blank(cell: str) -> bool:
    return not cell.strip("-") or cell in ("None", *DITTO) or MISSING_VALUE.fullmatch(cell) is not None


def mark_of(cell: str | None, config: ListData) -> int:
    is_checked = config.reader_version > 1
    if not cell or (is_checked and is_blank(cell)):
        return NO_MARK
    return mark(f"group {_spelling(cell) if is_checked and config.group_spellings != 'keep' else cell}")


def blanks(where: str, count: int, rows: int, config: ListData) -> str:
    """The problem of a list in which `count` of the `rows` have no group. `where` is the first such line."""
    if not count or config.blank_groups == "alone" or config.reader_version == 1:
        return ""
    problem = f"{where}: data.columns.group is blank here, and in {count:,} of the {rows:,} rows in all"
    if count == rows:
        return (
            f"{problem}. Fill the column, or name another. To go without groups, add: data.columns.group=null"
        )
    alone = "If those images belong to no group, add: data.blank_groups=alone"
    if config.blank_groups == "above":
        return f"{problem}. {alone}"
    return (
        f"{problem}, so a group could fall on both sides of a split.\n{alone}\n"
        "If a group is written only on its first row, add: data.blank_groups=above"
    )


def twins(cells: Iterable[str], config: ListData) -> str:
    """The problem of groups, in any of the lists, that are spelt in several ways."""
    if config.group_spellings != "refuse" or config.reader_version == 1:
        return ""
    alike = collections.defaultdict(list)
    for cell in dict.fromkeys(cells):
        if not is_blank(cell):
            alike[_spelling(cell)].append(cell)
    found: Sequence[str] = [" and ".join(map(repr, some)) for some in alike.values() if len(some) > 1]
    if not found:
        return ""
    return (
        f"data.columns.group: {first_few(found, 3)} may be one group, spelt in several ways. "
        "If each is a group of its own, say so with data.group_spellings=keep\n"
        "To join them, add: data.group_spellings=join"
    )


def _spelling(cell: str) -> str:
    """The same for P3, p3 and P-03, and for 3 and 3.0."""
    plain = plain_value(cell).casefold()
    return " ".join(each.lstrip("0") or "0" for each in re.findall(r"\d+|[^\d\s_.#-]+", plain))
