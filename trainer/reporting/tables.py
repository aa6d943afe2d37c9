"""Tables for a terminal."""

from collections.abc import Sequence


def text_table(cells: Sequence[Sequence[str]]) -> str:
    """Left-aligned columns, with two spaces between them."""
    from tabulate import tabulate  # Every command imports this module, so `--help` would wait for it too.

    return tabulate(cells, tablefmt="plain", disable_numparse=True)
