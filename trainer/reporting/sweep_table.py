"""Sets runs side by side, as a sweep and `compare` do: a printed table, a CSV file and a chart."""

import collections
import contextlib
import hashlib
import itertools
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.reporting import ranking
from trainer.reporting.metrics_file import COUNTS, thinned_records
from trainer.reporting.spreadsheets import as_text, write_csv
from trainer.reporting.tables import text_table
from trainer.runtime.files import hashed, remove
from trainer.runtime.literals import TEXT_KEYS

JOB_FILE = "job.json"
FOLDS_FILE = "folds.csv"
_FIGURES = ("skipped_steps", "train_images_per_s", "peak_memory_bytes")
_REPORTED = ("status", "error", "monitor", "assessment", "no_effect", *_FIGURES)


def job_of(
    summary: dict[str, Any], settings: dict[str, Any], folder: Path, number: int | str
) -> dict[str, Any]:
    """A run's row, from its summary and the `settings` that set it apart."""
    figures = {key: summary.get(key) for key in _REPORTED}
    split = "test" if summary.get("test") else "val"
    scored = {"val": summary.get(split) or {}, "images": summary.get(f"{split}_images")}
    return {"number": number, "folder": str(folder), "overrides": settings, **figures, **scored}


def jobs_in(folder: Path) -> list[dict[str, Any]]:
    """The record of each job below a sweep's folder. A user's own files of that name are passed over."""
    jobs = []
    for path in sorted(folder.rglob(JOB_FILE)):
        with contextlib.suppress(ValueError):
            job = json.loads(path.read_bytes())
            if isinstance(job, dict) and {"number", "overrides", "status", "val"} <= job.keys():
                jobs.append(job | {"folder": str(path.parent)})
    return jobs


def report(folder: Path, command_id: str | None = None) -> int:
    """Reports on the jobs of one command, and returns how many of those did not complete."""
    found = jobs_in(folder)
    jobs = [job for job in found if job.get("command_id") == command_id]
    jobs.sort(key=lambda job: job.get("order", job["number"]))
    if jobs:
        side_by_side(jobs, folder / "sweep", "job")
    if others := len(found) - len(jobs):
        print(f"The folder also holds {others} earlier job(s), which this command did not ask for.")
    return sum(job["status"] != "completed" for job in jobs)


def side_by_side(jobs: list[dict[str, Any]], stem: Path, noun: str) -> list[str]:
    """Returns the sentences that rank the jobs."""
    from trainer.reporting import plots

    keys = list(dict.fromkeys(key for job in jobs for key in job["overrides"]))
    swept = [key for key in keys if len({job["overrides"].get(key) for job in jobs}) > 1]
    metrics = list(dict.fromkeys(name for job in jobs for name in job["val"] if name not in COUNTS))
    rows = [{noun: job["number"], **job, **job["val"], **job["overrides"]} for job in jobs]
    # `loss` is both a config group and a metric.
    names = {name: f"val_{name}" if name in keys else name for name in metrics}
    for row, job in zip(rows, jobs, strict=True):
        row.update({column: job["val"].get(name) for name, column in names.items()})
        row["peak_MiB"] = row["peak_memory_bytes"] and row["peak_memory_bytes"] / 2**20
        row["img/s"] = row["train_images_per_s"]

    scores = [*names.values(), "leaked"] if any("leaked" in row for row in rows) else [*names.values()]
    header = [noun, *keys, "status", *scores, *_FIGURES, "folder", "error"]
    cells = (_paths_as_text(row) | {noun: as_text(str(row[noun]))} for row in rows)
    write_csv(stem.with_suffix(".csv"), header, ([row.get(column) for column in header] for row in cells))
    print(_table(rows, [noun, *swept, "status", *scores, "img/s", "peak_MiB"]))

    done = [job for job in jobs if job["status"] == "completed" and job["val"]]
    monitors = {job.get("monitor") for job in done} - {None}
    monitor = str(next(iter(monitors))) if len(monitors) == 1 else next(iter(metrics), "top1")
    labels = [f"{job['number']}: {ranking.describe_settings(job, swept)}" for job in jobs]
    if "data.fold" in swept:
        _report_folds(stem.parent, jobs, [key for key in swept if key != "data.fold"], metrics)
    else:
        remove(stem.with_name(FOLDS_FILE))  # It would be of other runs. A user's own has been set aside.
    verdicts = list(ranking.verdicts(done, swept, monitor, noun))
    for verdict in verdicts:
        print(verdict)
    for note in _differences_without_effect(done, swept, noun):
        print(note)
    panels = {
        monitor: ([job["val"].get(monitor) for job in jobs], ".4f"),
        "Training images per second": ([row["img/s"] for row in rows], ".0f"),
        "Peak memory (MiB)": ([row["peak_MiB"] for row in rows], ".0f"),
    }
    plots.bars(
        labels, panels, stem.with_suffix(".png"), [thinned_records(Path(job["folder"])) for job in jobs]
    )
    print(f"Results are in {stem.with_suffix('.csv')} and {stem.name}.png.")
    return verdicts


def _differences_without_effect(jobs: list[dict[str, Any]], swept: list[str], noun: str) -> Iterator[str]:
    """A sentence for each set of swept keys that the runs call idle, or that left their weights identical."""
    pairs = collections.defaultdict(list)
    for first, second in itertools.combinations(jobs, 2):
        keys = tuple(key for key in swept if first["overrides"].get(key) != second["overrides"].get(key))
        idle = {key for job in (first, second) for key in job.get("no_effect") or ()}
        if keys and ({*keys} <= idle or (len(keys) == 1 and _ended_alike(first, second))):
            pairs[keys].append(f"{first['number']} and {second['number']}")
    for keys, names in pairs.items():
        listed = "; ".join([*names[:6], "..."] if len(names) > 6 else names)
        yield f"{noun.capitalize()}s {listed} differ only in {', '.join(keys)}, which had no effect."


def _ended_alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    one, other = (Path(job["folder"], "weights.safetensors") for job in (first, second))
    comparable = first["val"] == second["val"] and one.is_file() and other.is_file()
    return comparable and _digest_of_tensors(one) == _digest_of_tensors(other)


def _digest_of_tensors(path: Path) -> str:
    """A safetensors file starts with the length of its header, which holds the run's settings."""
    with path.open("rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        return hashed(file, hashlib.sha256())


def _paths_as_text(row: dict[str, Any]) -> dict[str, Any]:
    typed = {
        key: value.strip('"')
        for key, value in row["overrides"].items()
        if key.rpartition(".")[2] in TEXT_KEYS and value is not None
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
    write_csv(folder / FOLDS_FILE, [*others, "metric", "mean", "std", "folds_completed", "folds"], rows)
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
        return "-" if value is None else ranking.shortened(value)

    cells = [columns, *([text(row.get(column)) for column in columns] for row in rows)]
    return text_table(cells)
