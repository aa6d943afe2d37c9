"""One set of loader workers serves all the evaluations of a run."""

import multiprocessing

import torch

from tests.support import ampclas, assert_identical, posix_only
from trainer.data.loading import workers
from trainer.data.loading.batches import KeptWorkers
from trainer.data.loading.order import in_order
from trainer.data.sources import ArrayImages
from trainer.data.transforms.pipeline import Pipeline, Preprocessing


@posix_only("so few images are not worth a spawned worker")
def test_they_start_once_and_change_no_score(tmp_path, monkeypatch, on_colours):
    keys = [*on_colours, "train.epochs=3", "train.ema_decay=0.9", "eval.batch_size=4", "model.trial=false"]
    counts, fetch = [], workers.fetch
    monkeypatch.setattr(workers, "fetch", lambda *args: counts.append(args[2]) or fetch(*args))
    run = ampclas("train", tmp_path / "workers", *keys, "data.workers=2")
    assert sum(counts) == 4  # two for training, and two for the six evaluations
    assert multiprocessing.active_children() == []
    assert run.metrics("val") == ampclas("train", tmp_path / "none", *keys, "data.workers=0").metrics("val")


def test_a_pass_is_whole_after_one_that_was_cut_short_or_had_other_batches():
    images, kept = ArrayImages(torch.zeros(7, 1, 1, 1, dtype=torch.uint8), torch.arange(7)), KeptWorkers()
    pipeline = Pipeline((), Preprocessing(1, (1, 1), (0.0,), (1.0,)))

    def load(size):
        return kept.load(images, pipeline, in_order(7, size), 0, torch.device("cpu"))

    short = load(2)
    next(short)
    short.close()
    for size in (2, 2, 3):
        assert_identical([batch.labels for batch in load(size)], list(torch.arange(7).split(size)))
