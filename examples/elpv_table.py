"""Writes cells.csv, the table of ELPV's solar cells on which docs/results.md balances classes."""

import csv
import importlib.resources
import random
from pathlib import Path

# ELPV labels a cell with the probability of a defect. The keys are that probability in thirds.
GRADES = {0: "sound", 1: "doubtful", 2: "likely defect", 3: "defect"}


def main() -> None:
    root = importlib.resources.files("elpv_dataset") / "data"
    cells = [line.split() for line in (root / "labels.csv").read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(cells)
    cells.sort(key=lambda cell: float(cell[1]))  # Each split then gets its share of each grade.
    with Path("cells.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["path", "grade", "verdict", "split"])
        for index, (path, probability, _kind) in enumerate(cells):
            thirds, split = (
                round(3 * float(probability)),
                ("train", "train", "train", "val", "test")[index % 5],
            )
            table.writerow([root / path, GRADES[thirds], "reject" if thirds >= 2 else "pass", split])


if __name__ == "__main__":
    main()
