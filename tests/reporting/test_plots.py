"""The plots of awkward results. Most other tests draw none."""

import math

import numpy as np
import pytest
from PIL import Image

from trainer.reporting import plots

# pyparsing's deprecations of what an old matplotlib calls are UserWarnings too, and are no fault of a plot.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")


def training(losses, scales=None):
    return [
        {"split": "train", "step": step, "loss": loss, "lr": step / 100, "loss_scale": scale}
        for step, (loss, scale) in enumerate(zip(losses, scales or [1] * len(losses), strict=True), 1)
    ]


def validation(step, weights, **metrics):
    return {"split": "val", "step": step, "weights": weights, **metrics}


def lines_of(axes):
    """Each line's values by its label, with None for a gap."""
    return {
        line.get_label(): [None if math.isnan(value) else value for value in line.get_ydata()]
        for line in axes.lines
    }


def test_curves_show_gaps_the_average_and_a_moving_scale_but_not_a_spike(tmp_path, figures):
    losses = [2.0, None, 1.5, 900.0, *[1.0] * 30]
    records = training(losses, [1024, *[512] * 33])
    records += [validation(34, "raw", loss=1.25, map=0.5), validation(34, "ema", loss=None, map=0.75)]
    plots.curves(records, tmp_path / "curves.png", monitor="loss")
    loss, score, _, scale = figures["curves.png"].axes
    assert lines_of(loss) == {"train": losses, "val": [1.25], "val (EMA)": [None]}
    assert loss.get_ylim()[0] < 1 < 2 < loss.get_ylim()[1] < 10
    assert (score.get_title(), lines_of(score)) == ("mAP", {"val": [0.5], "val (EMA)": [0.75]})
    assert (scale.get_yscale(), list(scale.lines[0].get_ydata()[:3])) == ("log", [1024, 512, 512])
    assert Image.open(tmp_path / "curves.png").format == "PNG"


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (training([None, None]), {"train": [None, None]}),
        ([validation(0, "raw", loss=2.0, top1=0.1)], {"train": [], "val": [2.0]}),
    ],
    ids=["every step skipped", "no step taken"],
)
def test_a_run_without_a_training_loss_has_curves(tmp_path, figures, records, expected):
    plots.curves(records, tmp_path / "curves.png")
    assert lines_of(figures["curves.png"].axes[0]) == expected


def test_a_confusion_matrix_takes_any_names_and_a_class_without_images(tmp_path, figures):
    counts = np.array([[3, 1, 0], [0, 0, 0], [0, 0, 2]])
    plots.confusion_matrix(counts, [r"$\frac$", "猫", "x" * 50], tmp_path / "matrix.png")
    axes = figures["matrix.png"].axes[0]
    assert axes.images[0].get_array().tolist() == [[0.75, 0.25, 0], [0, 0, 0], [0, 0, 1]]
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0, 0): "3",
        (1, 0): "1",
        (2, 2): "2",
    }
    assert [label.get_text() for label in axes.get_yticklabels()] == [r"\$\frac\$", "猫", "x" * 19 + "…"]


def test_a_confusion_matrix_of_many_classes_has_no_text_in_its_cells(tmp_path, figures):
    plots.confusion_matrix(np.eye(300, dtype=int), list(map(str, range(300))), tmp_path / "matrix.png")
    assert list(figures["matrix.png"].axes[0].texts) == []
    assert max(Image.open(tmp_path / "matrix.png").size) < 1500


@pytest.mark.parametrize("scores", [[0.5, None], [None, None]], ids=["one failed", "all failed"])
def test_the_bar_of_a_job_that_failed_says_so(tmp_path, figures, scores):
    histories = [training([2.0, 1.0]) if score else [] for score in scores]
    plots.bars(["0: a=$x$", "1: a=猫"], {"top1": (scores, ".2f")}, tmp_path / "sweep.png", histories)
    bars, *curves = figures["sweep.png"].axes
    assert [text.get_text() for text in bars.texts] == ["0.50" if each else "no result" for each in scores]
    assert len(curves) == (2 if any(scores) else 0)
