"""Progress bars, for a terminal or a notebook. Output that goes to a file or a pipe has none."""

import io
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm

_NOTEBOOK_COLUMNS = 110
_SECONDS_BETWEEN_DISPLAYS = 0.5  # Each is a message to the browser.


def in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _NotebookBar(tqdm):
    """One output of the cell, which is updated in place. tqdm's own would need ipywidgets."""

    @staticmethod
    def status_printer(file: object) -> Callable[[str], None]:
        from IPython.display import DisplayHandle

        handle, is_shown = DisplayHandle(), False

        def show(text: str) -> None:
            nonlocal is_shown
            (handle.update if is_shown else handle.display)({"text/plain": text}, raw=True)
            is_shown = True

        return show


def progress_bar(
    items: Iterable[Any] | None = None,
    description: str | None = None,
    total: int | None = None,
    *,
    shown: bool = True,
    stays_in_a_notebook: bool = False,
    **options: Any,
) -> tqdm:
    """A bar that goes away when it is closed. The `options` are tqdm's."""
    if not (shown and in_a_notebook()):
        disable = None if shown else True
        return tqdm(items, description, total, leave=False, dynamic_ncols=True, disable=disable, **options)
    if not stays_in_a_notebook:  # A closed bar leaves an empty output, so short work gets no bar.
        options.setdefault("delay", 1)
    options |= {"ncols": _NOTEBOOK_COLUMNS, "ascii": False, "mininterval": _SECONDS_BETWEEN_DISPLAYS}
    return _NotebookBar(items, description, total, stays_in_a_notebook, io.StringIO(), position=0, **options)
