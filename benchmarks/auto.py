"""Compares `experiment=auto` with `experiment=finetune`, fastai and frozen DINOv2 features on real sets.

    python -m benchmarks.auto SETS WORK --finetune-in CHECKOUT

real_sets.py says what the folder SETS holds. WORK keeps the images and each result, so a stopped comparison
goes on where it was. The time that `finetune` takes on a set is the time that the others are given.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from sklearn.metrics import accuracy_score, f1_score

from benchmarks.real_sets import SETS, Rows, of_each_class
from trainer.reporting.tables import text_table

HERE = Path(__file__).resolve().parent
METHODS = ("finetune", "auto_quarter", "fastai", "frozen", "auto")
_PREDICT = """
import ampclas, json, pathlib, sys
paths = sorted(pathlib.Path(sys.argv[2]).glob("test/*/*"))
print(json.dumps([answer["labels"][0] for answer in ampclas.load(sys.argv[1]).predict(paths)]))
"""


def at_most(rows: Rows, count: int | None) -> Rows:
    """The same share of each class."""
    share = min(1, (count or len(rows)) / len(rows))
    sizes, taken, kept = Counter(label for _, label in rows), Counter[str](), []
    for path, label in of_each_class(rows, 0, len(rows)):
        taken[label] += 1
        if taken[label] <= max(2, round(share * sizes[label])):
            kept.append((path, label))
    return kept


def write_folders(folder: Path, splits: dict[str, Rows]) -> None:
    for split, rows in splits.items():
        for number, (path, label) in enumerate(rows):
            (folder / split / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / split / label / f"{split}-{number}{path.suffix}")


def output_of(checkout: Path, *arguments: object) -> str:
    """What Python prints when it is run with the ampclas of that checkout."""
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": path}
    return subprocess.check_output(command, cwd=checkout, env=environment, text=True)


def ours(checkout: Path, images: Path, run: Path, keys: list[str]) -> tuple[float, list[str]]:
    """The seconds of the whole command, from an empty cache of features, and the answers."""
    shutil.rmtree(run, ignore_errors=True)
    started = time.perf_counter()
    output_of(checkout, "tools/train.py", *keys, f"data.root={images}", f"output_dir={run}")
    seconds = time.perf_counter() - started
    return seconds, json.loads(output_of(checkout, "-c", _PREDICT, run, images).splitlines()[-1])


def measured(method: str, work: Path, options: argparse.Namespace) -> dict[str, float]:
    if (file := work / f"{method}.json").exists():
        return json.loads(file.read_bytes())
    images, is_f1 = work / "images", work.name == "tiles"
    if method == "finetune":
        seconds, answers = ours(options.finetune_in.resolve(), images, work / method, ["experiment=finetune"])
    else:
        given = measured("finetune", work, options)["seconds"] / (4 if method == "auto_quarter" else 1)
        if method.startswith("auto"):
            keys = ["experiment=auto", f"train.minutes={given / 60}"]
            seconds, answers = ours(HERE.parent, images, work / method, keys)
        else:
            printed = output_of(HERE.parent, "-m", "benchmarks.auto_peers", method, images, given)
            seconds, answers = json.loads(printed.splitlines()[-1])
    truth = [path.parent.name for path in sorted(images.glob("test/*/*"))]
    score = f1_score(truth, answers, average="macro") if is_f1 else accuracy_score(truth, answers)
    file.write_text(json.dumps({"score": 100 * score, "seconds": seconds}))
    return json.loads(file.read_bytes())


def print_targets(scores: list[dict[str, float]]) -> None:
    quarter = statistics.mean(each["auto_quarter"] - each["finetune"] for each in scores)
    leads = [each["auto"] - max(each["fastai"], each["frozen"]) for each in scores]
    for what, lead, target in (
        ("In a quarter of the time, over finetune, on average", quarter, 5),
        ("In all of it, over the better peer, on average", statistics.mean(leads), 2),
        ("The same, on the worst set", min(leads), -1),
    ):
        print(
            f"{what}: {lead:+.1f} points, for a target of {target:+}: {'met' if lead >= target else 'MISSED'}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--finetune-in", type=Path, default=HERE.parent, help="another release's checkout")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--train", type=int, help="about how many images to train on; by default, all")
    parser.add_argument("--test", type=int, help="about how many to test on")
    options = parser.parse_args()
    rows, scores = [], []
    for name in options.sets:
        work = options.work.resolve() / name
        if not (work / "images").exists():
            splits = SETS[name](options.folder / name)
            train, test = at_most(splits.small, options.train), at_most(splits.test, options.test)
            write_folders(work / "images", {"train": train, "test": test})
        results = {method: measured(method, work, options) for method in options.methods}
        counts = ", ".join(str(len(list(work.glob(f"images/{split}/*/*")))) for split in ("train", "test"))
        rows.append([name, counts, *("{score:.1f} in {seconds:.0f} s".format(**r) for r in results.values())])
        scores.append({method: result["score"] for method, result in results.items()})
    print(text_table([["set", "images", *options.methods], *rows]))
    if set(options.methods) == set(METHODS):
        print_targets(scores)


if __name__ == "__main__":
    main()
