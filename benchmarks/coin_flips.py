"""Checks that a cross-validation finds nothing where there is nothing: each patient's label is a coin flip.

    python -m benchmarks.coin_flips XRAYS [OVERRIDE ...]

XRAYS is a clone of the GitHub repository ml-workgroup/covid-19-image-repository.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np

import ampclas
from trainer.reporting.spreadsheets import write_csv

_DRAWS = 10
_RECIPE = """
    experiment=finetune data=list data.columns={path:path,label:label,group:patient} data.image_size=64
    data.cache=true train.epochs=4 data.folds=5 data.fold=all eval.monitor=auc eval.thumbnails=false
    model.name=mobilenetv3_small_100.lamb_in1k model.trial=false amp.level=O0
""".split()


def main(folder: str, *overrides: str) -> None:
    lines = Path(folder, "data.csv").read_text(encoding="utf-8").splitlines()[1:]
    rows, held = [line.split(",")[:2] for line in lines], 0
    patients = sorted({patient for patient, _ in rows})
    for draw in range(_DRAWS):
        flips = dict(
            zip(patients, np.random.default_rng(draw).choice(["heads", "tails"], len(patients)), strict=True)
        )
        with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
            table = Path(scratch, "table.csv")
            cells = ([f"{image}.png", str(flips[patient]), patient] for patient, image in rows)
            write_csv(table, ["path", "label", "patient"], cells)
            places = {
                "data.root": Path(folder, "png"),
                "data.train_list": table,
                "output_dir": Path(scratch, "run"),
            }
            found = ampclas.train(*_RECIPE, *overrides, places)["assessment"]
        low, high = found["interval"]
        held += low <= 0.5 <= high
        print(f"Draw {draw}: AUC {found['score']:.2f}, from {low:.2f} to {high:.2f}", flush=True)
    print(f"{held} of {_DRAWS} intervals hold 0.5, for a target of 8.")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else print(__doc__)
