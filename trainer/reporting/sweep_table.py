"""Gathers a sweep's jobs into a printed table, sweep.csv and sweep.png."""

import collections
import json
import statistics
from pathlib import Path
from typing import Any

from trainer.reporting.spreadsheets import as_text, write_csv
from trainer.reporting.tables import text_table
from trainer.runtime.literals import TEXT_KEYS

JOB_FILE = "job.json"


def report(folder: Path) -> int:
    """Returns how many jobs did not complete."""
    from trainer.reporting import plots

    jobs = [json.loads(path.read_text(encoding="utf-8")) for path in folder.rglob(JOB_FILE)]
    jobs.sort(key=lambda job: job["number"])
    if not jobs:
        return 0
    keys = list(dict.fromkeys(key for job in jobs for key in job["overrides"]))
    swept = [key for key in keys if len({job["overrides"].get(key) for job in jobs}) > 1]
    metrics = list(dict.fromkeys(name for job in jobs for name in job["val"] if name != "samples"))
    rows = [{"job": job["number"], **job, **job["val"], **job["overrides"]} for job in jobs]
    figures = ["skipped_steps", "train_images_per_s", "peak_memory_bytes"]
    # `loss` is both a config group and a metric.
    names = {name: f"val_{name}" if name in keys else name for name in metrics}
    for row, job in zip(rows, jobs, strict=True):
        row.update({column: job["val"].get(name) for name, column in names.items()})
        row["peak_MiB"] = row["peak_memory_bytes"] and row["peak_memory_bytes"] / 2**20
        row["img/s"] = row["train_images_per_s"]

    header = ["job", *keys, "status", *names.values(), *figures, "folder", "error"]
    write_csv(
        folder / "sweep.csv",
        header,
        ([row.get(column) for column in header] for row in map(_paths_as_text, rows)),
    )
    print(_table(rows, ["job", *swept, "status", *names.values(), "img/s", "peak_MiB"]))

    if "data.fold" in swept:
        _report_folds(folder, jobs, [key for key in swept if key != "data.fold"], metrics)

    labels = [f"{row['job']}: " + " ".join(f"{key}={row.get(key)}" for key in swept) for row in rows]
    headline = metrics[0] if metrics else "top1"
    panels = {
        headline: ([job["val"].get(headline) for job in jobs], ".4f"),
        "Training images per second": ([row["img/s"] for row in rows], ".0f"),
        "Peak memory (MiB)": ([row["peak_MiB"] for row in rows], ".0f"),
    }
    plots.bars(labels, panels, folder / "sweep.png")
    print(f"Results are in {folder / 'sweep.csv'} and sweep.png.")
    return sum(job["status"] != "completed" for job in jobs)


def _paths_as_text(row: dict[str, Any]) -> dict[str, Any]:
    typed = {
        key: value.strip('"')
        for key, value in row["overrides"].items()
        if key.rpartition(".")[2] in TEXT_KEYS
    }
    return row | {
        key: value if value in ("true", "false") else as_text(value) for key, value in typed.items()
    }


def _report_folds(folder: Path, jobs: list[dict[str, Any]], others: list[str], metrics: list[str]) -> None:
    """For each setting of the other keys, the mean and the sample's standard deviation over its folds."""
    settings = collections.defaultdict(list)
    for job in jobs:
        settings[tuple(job["overrides"].get(key) for key in others)].append(job)
    rows: list[list[Any]] = []
    for values, folds in settings.items():
        for name in metrics:
            scores = [job["val"].get(name) for job in folds if job["status"] == "completed"]
            if scores := [score for score in scores if score is not None]:
                spread = statistics.stdev(scores) if scores[1:] else None
                rows.append([*values, name, statistics.mean(scores), spread, len(scores), len(folds)])
    write_csv(folder / "folds.csv", [*others, "metric", "mean", "std", "folds_completed", "folds"], rows)
    print("Over the folds, as mean +/- standard deviation:")
    lines = [
        [
            *(f"{key}={value}" for key, value in zip(others, values, strict=True)),
            name,
            f"{mean:.4f} +/- {'?' if spread is None else format(spread, '.4f')}",
            f"({done} folds)" if done == count else f"(only {done} of {count} folds)",
        ]
        for *values, name, mean, spread, done, count in rows
    ]
    print(text_table(lines))


def _table(rows: list[dict[str, Any]], columns: list[str]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if value >= 100 else f"{value:.4f}" if value < 10 else f"{value:.1f}"
        return "-" if value is None else str(value)

    cells = [columns, *([text(row.get(column)) for column in columns] for row in rows)]
    return text_table(cells)
