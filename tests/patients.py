"""A small study: a table of patients, each with a few images, whose brightness hints at their label."""

import csv

import numpy as np
from PIL import Image

KEYS = [
    "data=list",
    "data.train_list=table.csv",
    "data.columns={path:file,label:finding,group:patient}",
    "data.image_size=8",
    "data.train_transforms=[]",
    "data.workers=0",
    "model.width=4",
    "train.epochs=2",
    "train.batch_size=16",
    "optimizer.lr=0.01",
    "amp.level=O0",
]


def write(root, patients=60):
    """Every fourth patient is in test.csv. `ill` is the rarer class, and the first by name."""
    generator, tables = np.random.default_rng(0), {"table": [], "test": []}
    for patient in range(patients):
        is_ill = patient % 5 < 2
        level = generator.normal(120 + 22 * is_ill, 14)
        for visit in range(1 + patient % 3):
            pixels = generator.normal(generator.normal(level, 8), 10, (8, 8)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / f"{patient}_{visit}.png")
            tables["test" if patient % 4 == 3 else "table"].append(
                {
                    "file": f"{patient}_{visit}.png",
                    "finding": "ill" if is_ill else "well",
                    "patient": f"p{patient}",
                    "sex": "x" if patient < 2 else "fm"[patient // 2 % 2],
                    "view": ("AP", "ap", "PA")[(patient // 3 + visit) % 3],
                    "tags": " ".join(["ill"] * is_ill + ["old"] * (patient % 2)),
                    "fold": "=1+1",
                }
            )
    for name, rows in tables.items():
        with (root / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    return [*KEYS, f"data.root={root}", "data.test_list=test.csv"]
