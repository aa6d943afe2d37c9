"""Draws sequences of commands and edits, and checks after each that scores are honest and files are safe.

The test watches the batches, to keep its own account of the photos that each set of weights has trained on.
For a long search, set AMPCLAS_SEQUENCES to the number of sequences.
"""

import collections
import csv
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import yaml
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from PIL import Image

import ampclas as package
from tests.support import ampclas
from trainer.engine.training import Training
from trainer.runtime import files

CLASSES = ["cat", "dog"]
TINY = ["data=folder", "data.image_size=8", "model.width=2", "data.workers=0", "train.batch_size=8"]
TINY += ["amp.level=O0", "data.val_fraction=0.3", "eval.thumbnails=false", "train.checkpoint_every=1"]
EDITS = ["new", "copy", "variant", "delete", "rename", "relabel", "retouch", "share"]
# The only reasons for which these commands may be refused.
REFUSALS = re.compile(
    "this run is finished|none to score|held out is left|too few images|is of another model|written by"
    "|holds no checkpoint|has no images|no class folders|these settings end it"
)

picks = st.integers(0, 99)
kills = st.one_of(st.none(), st.integers(3, 70))
some_edits = st.lists(st.tuples(st.sampled_from(EDITS), picks), min_size=1, max_size=4)
rates = st.sampled_from([0.003, 0.03])
counts = collections.Counter()  # of what the sequences did, to show that they do not only get refused


class Killed(BaseException):
    pass


def weights_in(path):
    tensors = safetensors.torch.load(path.read_bytes())
    model = {name: value for name, value in tensors.items() if name.startswith("model/")}
    return hashlib.sha256(safetensors.torch.save(model)).hexdigest()


def best_of(run):
    return run / "checkpoints/best.safetensors"


def scored_paths(folder):
    with (folder / "predictions.csv").open(encoding="utf-8-sig") as file:
        return [Path(row["path"]) for row in csv.DictReader(file)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


class Commands(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.place = Path(tempfile.mkdtemp()).resolve()
        self.root, self.numbers = self.place / "data", itertools.count()
        self.photo_of = {}  # by a file's bytes
        self.runs = {}  # the keys that started each
        self.held_out = {}  # the photos that a run, or one that it came from, has held out
        self.seen, self.rate_of = {}, {}  # by weights: the photos that they trained on, and the latest rate
        self.users_texts = []
        self.exported = {}  # the weights of each file of the export folder

    def teardown(self):
        shutil.rmtree(self.place)

    @initialize(has_val=st.booleans(), kill=kills)
    def start(self, has_val, kill):
        self.has_val = has_val
        for name, (split, count) in itertools.product(CLASSES, [("train", 7), ("val", 3 * has_val)]):
            for _ in range(count):
                self.add_photo(self.root / split / name)
        for pick in range(0, 12, 3):
            self.edit(["copy", "variant"][pick % 2], pick)
        self.edit("share", 0)
        self.train(0.003, 0.5, kill)

    def add_photo(self, folder):
        photo = next(self.numbers)
        # Every second photo is named as Roboflow would name it, and may get variants.
        self.write(folder / (f"secret{photo}_png.rf.a0.png" if photo % 2 else f"secret{photo}.png"), photo)

    def write(self, path, photo):
        """Each call gives other pixels."""
        pixels = np.random.default_rng(next(self.numbers)).integers(256, size=(8, 8, 3), dtype=np.uint8)
        next(self.numbers)
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.getvalue())
        self.photo_of[file.getvalue()] = photo

    def photo(self, path):
        return self.photo_of[Path(path).read_bytes()]

    @rule(edits=some_edits)
    def edit_the_data(self, edits):
        for kind, pick in edits:
            self.edit(kind, pick)

    def edit(self, kind, pick):
        paths = sorted(self.root.rglob("*.png"))
        path, number = paths[pick % len(paths)], next(self.numbers)
        photo, is_coded = self.photo(path), ".rf." in path.name
        renamed = path.with_name(
            f"{path.name.split('.')[0]}.rf.{number}.png" if is_coded else f"{number}.png"
        )
        if kind == "new":
            self.add_photo(path.parent)
        elif kind == "copy":
            shutil.copy(path, renamed)
        elif kind == "variant" and is_coded:
            self.write(renamed, photo)
        elif kind == "retouch" and is_coded:
            self.write(path, photo)
        elif kind == "rename":
            path.rename(renamed)
        elif kind == "share" and self.has_val:
            other_split = {"train": "val", "val": "train"}[path.parts[-3]]
            shutil.copy(path, self.root / other_split / path.parent.name / renamed.name)
        elif kind == "delete" and len(list(path.parent.iterdir())) > 2:
            path.unlink()
        elif kind == "relabel" and not is_coded and len(list(path.parent.iterdir())) > 2:
            path.rename(path.parent.with_name({"cat": "dog", "dog": "cat"}[path.parent.name]) / renamed.name)

    @rule()
    def move_the_data(self):
        self.root = self.root.rename(self.place / f"data{next(self.numbers)}")

    def a_run(self, pick):
        return list(self.runs)[pick % len(self.runs)]

    @rule(pick=picks, name=st.sampled_from(["config.yaml", "report.html", "per_class.csv", "model.json"]))
    def write_a_file_of_ones_own(self, pick, name):
        self.write_a_note([self.a_run(pick), self.place / "eval", self.place / "export"][pick % 3], name)

    def write_a_note(self, folder, name):
        folder.mkdir(exist_ok=True)
        self.users_texts.append((folder, f"# note {next(self.numbers)}\n".encode()))
        with (folder / name).open("ab") as file:
            file.write(self.users_texts[-1][1])

    def command(self, name, folder, *keys):
        """Whether it completed. A refusal must have a known reason, and change nothing."""
        before = contents(folder)
        try:
            ampclas(name, folder, *keys)
        except SystemExit as refusal:
            assert REFUSALS.search(str(refusal.code)), refusal.code
            assert contents(folder) == before
            counts[f"{name} refused"] += 1
            return False
        counts[name] += 1
        return True

    def run_training(self, run, keys, rate, source, kill):
        """It starts from the weights in `source`. After `kill` changes of files, no other is made."""
        seen = set(self.seen[weights_in(source)]) if source else set()
        changes, batches, once_free = itertools.count(), Training.remaining_batches, files._once_free

        def watched_batches(training):
            for batch in batches(training):
                photos = {self.photo(training.data.train.path(index)) for index in batch.request.indices}
                assert not photos & self.held_out[run], "A photo has changed sides."
                seen.update(photos)
                yield batch

        def mortal_change(path, change):
            if kill is not None and next(changes) >= kill:
                raise Killed
            once_free(path, change)
            if path.parent.name == "checkpoints" and path.exists():
                self.seen.setdefault(weights_in(path), frozenset(seen))
                self.rate_of.setdefault((run, weights_in(path)), rate)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Training, "remaining_batches", watched_batches)
            patch.setattr(files, "_once_free", mortal_change)
            try:
                completed = self.command(
                    "train", run, *keys, f"optimizer.lr={rate}", f"data.root={self.root}"
                )
            except Killed:
                counts["killed"] += 1
                return False
        if completed:
            self.check_the_score(run, run)
            config = yaml.safe_load((run / "config.yaml").read_bytes())
            assert config["optimizer"]["lr"] == self.rate_of[run, weights_in(best_of(run))]
            if not self.has_val:
                self.held_out[run] |= set(map(self.photo, scored_paths(run)))
        return completed

    def new_run(self, keys, rate, parent, kill):
        run = self.place / f"run{next(self.numbers)}"
        self.runs[run], self.held_out[run] = keys, set()
        if parent:  # The parent may have held out more photos since it saved its best.
            self.held_out[run] = self.held_out[parent] & self.held_out.get(weights_in(best_of(parent)), set())
        return run, self.run_training(run, keys, rate, parent and best_of(parent), kill)

    @rule(rate=rates, mean=st.sampled_from([0.5, 0.1]), kill=kills)
    def train(self, rate, mean, kill):
        self.new_run([*TINY, "train.epochs=2", f"data.mean=[{mean}]"], rate, None, kill)

    @rule(pick=picks, rate=rates, epochs=st.integers(2, 4), kill=kills)
    def resume(self, pick, rate, epochs, kill):
        run = self.a_run(pick)
        last = run / "checkpoints/last.safetensors"
        if not last.exists() and any("pretrained" in key for key in self.runs[run]):
            return
        if not last.exists():
            self.held_out[run] = set()
        keys = [*self.runs[run], f"train.epochs={epochs}", "resume=auto"]
        self.run_training(run, keys, rate, last if last.exists() else None, kill)

    @rule(
        pick=picks,
        name=st.sampled_from(["config.yaml", "report.html"]),
        edits=some_edits,
        rate=rates,
        kill=kills,
    )
    def come_back_to_a_run(self, pick, name, edits, rate, kill):
        """Faults hide where several changes meet, which the other rules would seldom draw together."""
        self.write_a_note(self.a_run(pick), name)
        self.edit_the_data(edits)
        if self.has_val:
            self.add_photo(self.root / "val/dog")
        self.resume(pick, rate, 4 + len(self.users_texts), kill)  # longer than the run has been so far

    @rule(pick=picks, epochs=st.sampled_from([0, 2]), seed=st.integers(0, 2), kill=kills)
    def train_on_from_a_run(self, pick, epochs, seed, kill):
        if not best_of(parent := self.a_run(pick)).exists():
            return
        keys = [*TINY, f"model.pretrained={parent}", f"train.epochs={epochs}", f"data.split_seed={seed}"]
        run, completed = self.new_run(keys, 0.003, parent, kill)
        if completed and not epochs:
            paths = sorted(self.root.rglob("*.png"))
            np.testing.assert_allclose(self.scores(run, paths), self.scores(parent, paths), atol=1e-5)

    @rule(pick=picks, pooled=st.booleans())
    def evaluate(self, pick, pooled):
        """`pooled` gives it all the images in class folders, without their splits."""
        if not best_of(run := self.a_run(pick)).exists():
            return
        root = self.place / f"pooled{next(self.numbers)}" if pooled else self.root
        for split in self.root.iterdir() if pooled else ():
            shutil.copytree(split, root, dirs_exist_ok=True)
        if self.command("eval", self.place / "eval", f"checkpoint={run}", f"data.root={root}"):
            self.check_the_score(self.place / "eval", run)

    def scores(self, run, paths):
        answers = package.load(run).predict(paths, top_k=2)
        return np.array(
            [[each["scores"][each["labels"].index(name)] for name in CLASSES] for each in answers]
        )

    def check_the_score(self, folder, run):
        """It is what the run's best weights get on today's labels, for images that they have never seen."""
        paths, summary = scored_paths(folder), json.loads((folder / "summary.json").read_bytes())
        photos, weights = set(map(self.photo, paths)), weights_in(best_of(run))
        assert not photos & self.seen[weights], "The score includes a photo that was trained on."
        own = self.scores(run, paths)[range(len(paths)), [CLASSES.index(path.parent.name) for path in paths]]
        assert summary["val"]["samples"] == len(paths)
        assert summary["val"]["loss"] == pytest.approx(-np.log(own).mean(), rel=1e-4)
        if self.has_val and paths[0].is_relative_to(self.root):
            assert len(paths) + summary["leaked"] == len(list(self.root.glob("val/*/*")))
        if folder == run and not self.has_val:
            self.held_out.setdefault(weights, photos)

    @rule(pick=picks, into=st.sampled_from(["run", "eval", "infer"]))
    def infer(self, pick, into):
        if not best_of(run := self.a_run(pick)).exists():
            return
        folder, paths = run if into == "run" else self.place / into, sorted(self.root.glob("train/cat/*"))
        before = {path: text for path, text in contents(folder).items() if path.suffix != ".jsonl"}
        if self.command("infer", folder, f"checkpoint={run}", f"input={paths[0].parent}", "top_k=2"):
            answers = map(json.loads, (folder / "predictions.jsonl").read_text("utf-8").splitlines())
            given = {Path(each["path"]): max(each["scores"]) for each in answers}
            np.testing.assert_allclose(
                [given[path] for path in paths], self.scores(run, paths).max(1), atol=1e-5
            )
            assert before.items() <= contents(folder).items()

    @rule(pick=picks, kind=st.sampled_from(["pt2", "onnx"]))
    def export(self, pick, kind):
        if not best_of(run := self.a_run(pick)).exists():
            return
        folder = self.place / "export"
        if self.command("export", folder, f"checkpoint={run}", f"format={kind}"):
            self.exported[f"model.{kind}"] = weights_in(best_of(run))
            assert len({each for name, each in self.exported.items() if (folder / name).exists()}) == 1
            for path in [folder / f"model.{kind}", folder / "model.json", best_of(run)]:
                assert not re.search(f"secret|{re.escape(self.place.name)}".encode(), path.read_bytes())

    @invariant()
    def the_users_texts_are_still_there(self):
        for folder, text in self.users_texts:
            assert any(text in each for each in contents(folder).values()), f"{text} is lost."


def test_scores_are_honest_and_files_are_safe_after_any_sequence_of_commands():
    search = settings(
        max_examples=int(os.environ.get("AMPCLAS_SEQUENCES", "8")),
        stateful_step_count=16,
        phases=[Phase.generate],  # Shrinking would repeat a sequence hundreds of times.
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Commands, settings=search)
    print(dict(counts))
    assert all(counts[name] for name in ("train", "killed", "eval", "infer", "export"))
    assert counts["train"] > counts["train refused"]
