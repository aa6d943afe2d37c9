"""Compares `shrink` with its teacher, and with the same student fine-tuned alone for as long.

    python -m benchmarks.shrink SETS WORK

real_sets.py says what the folder SETS holds. WORK keeps the images and the runs, so a stopped comparison goes
on where it was. The teacher is that of `experiment=auto`.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import ampclas
from benchmarks.auto import write_folders
from benchmarks.real_sets import SETS
from trainer.reporting.tables import text_table
from trainer.runs.folders import summary_in


def lay_out(name: str, source: Path, work: Path) -> None:
    """The flowers' other photos are unlabelled. Every tile has a label."""
    splits = SETS[name](source)
    if name == "tiles":
        write_folders(work / "images", {"train": splits.small, "val": splits.val, "test": splits.test})
        return
    write_folders(work / "images", {"train": splits.train, "test": splits.test})
    labelled = {path for path, _ in splits.train + splits.test}
    others = [(path, "") for path in sorted(source.glob("flower_photos/*/*.jpg")) if path not in labelled]
    write_folders(work, {"unlabelled": others})


def finished(run: Path) -> dict[str, Any] | None:
    return summary if (summary := summary_in(run)).get("status") == "completed" else None


def scores_on_the_test(run: Path) -> dict[str, float]:
    keys = {"split": "test", "eval.metrics": ["f1"], "output_dir": run / "test"}
    return (finished(run / "test") or ampclas.evaluate(run, keys))["test"]


def compared(work: Path, latency_ms: float, minutes: float) -> list[list[str]]:
    teacher, student, alone = (work / name for name in ("teacher", "student", "alone"))
    data = {"data.root": work / "images", "resume": "auto"}
    if not finished(teacher):
        ampclas.train("experiment=auto", data, {"output_dir": teacher})
    if not (result := summary_in(student).get("shrink")):
        keys = {"latency_ms": latency_ms, "minutes": minutes, "output_dir": student, "resume": "auto"}
        further = {"unlabelled": work / "unlabelled"} if (work / "unlabelled").exists() else {}
        started = time.perf_counter()
        result = ampclas.shrink(teacher, keys, further)["shrink"]
        print(f"shrink took {time.perf_counter() - started:.0f} s.")
    if not finished(alone):
        model = {
            "model.name": result["model"],
            "model.pretrained": True,
            "data.image_size": result["image_size"],
        }
        ampclas.train(
            "experiment=finetune", "model=timm", data, model, {"train.minutes": minutes, "output_dir": alone}
        )

    scores = {run: scores_on_the_test(run) for run in (teacher, student, alone)}
    top1 = {run: 100 * each["top1"] for run, each in scores.items()}
    for what, measured, target in (
        ("times the teacher's speed", result["teacher_latency_ms"] / result["latency_ms"], 10),
        ("points against the teacher", top1[student] - top1[teacher], -3),
        ("points against the student alone", top1[student] - top1[alone], 3),
    ):
        verdict = "met" if measured >= target else "MISSED"
        print(f"{work.name}: {measured:.1f} {what}, for a target of {target}: {verdict}")
    name = f"{result['model']} at {result['image_size'][0]}"
    about = {
        teacher: (result["teacher"], result["teacher_latency_ms"]),
        student: (name, result["latency_ms"]),
        alone: (name, result["latency_ms"]),
    }
    return [
        [work.name, run.name, title, f"{ms:.1f}", f"{top1[run]:.1f}", f"{100 * scores[run]['f1']:.1f}"]
        for run, (title, ms) in about.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", choices=("flowers", "tiles"), default=["flowers", "tiles"])
    parser.add_argument("--latency-ms", type=float, default=12)
    parser.add_argument("--minutes", type=float, default=5)
    options, rows = parser.parse_args(), []
    for name in options.sets:
        work = options.work.resolve() / name
        if not (work / "images").exists():
            lay_out(name, options.folder / name, work)
        rows += compared(work, options.latency_ms, options.minutes)
    print(text_table([["set", "run", "model", "ms", "top-1", "F1"], *rows]))


if __name__ == "__main__":
    main()
