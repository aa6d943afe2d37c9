"""Drawing takes longer than all the rest of a tiny run, so only the tests of plots draw."""

from pathlib import Path

from trainer.reporting import plots
from trainer.runtime.files import replacing

DRAWING_FUNCTIONS = {name: getattr(plots, name) for name in ("curves", "confusion_matrix", "bars")}
# By its name, since to import that module here would load Triton before conftest.py turns its interpreter on.
SECONDS_FOR_HEAT_MAPS = "trainer.evaluation.report_page._SECONDS_FOR_HEAT_MAPS"


def _leave_an_empty_file(*arguments, **named):
    (path,) = (each for each in (*arguments, *named.values()) if isinstance(each, Path))
    with replacing(path) as scratch:
        scratch.touch()


def turn_off(patch):
    """Until `patch` is undone, each plot is an empty file, and a report has only its first heat map."""
    patch.setattr(SECONDS_FOR_HEAT_MAPS, 0)
    for name in DRAWING_FUNCTIONS:
        patch.setattr(plots, name, _leave_an_empty_file)


def turn_on(patch):
    for name, function in DRAWING_FUNCTIONS.items():
        patch.setattr(plots, name, function)
