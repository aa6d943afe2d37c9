"""Runs a classifier over images and scores its answers."""

import contextlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.config.train import TrainConfig
from trainer.data.loading.batches import Batch, in_order, load_batches
from trainer.data.loading.prefetch import on_device
from trainer.data.sources import Images
from trainer.data.transforms.pipeline import Pipeline
from trainer.distributed.world import ALONE, World
from trainer.evaluation.classifier import Classifier
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError, listing
from trainer.runtime.interrupts import StopRequest
from trainer.runtime.user_code import TargetError

THRESHOLD = 0.5  # the score from which a multi-label class counts as predicted
_LARGEST_CONFUSION_MATRIX = 2000


@dataclass
class Scores:
    metrics: dict[str, Any]
    per_class: dict[str, list[float]]  # a column for each measure, with a row for each class
    confusion: Tensor | None = None  # [true class, predicted class]
    overflowed: Sequence[int] = ()  # the images whose output is not finite

    def state_dict(self) -> dict[str, Tensor]:
        """All but the metrics. The columns are numbered, since a file sorts its tensors."""
        state = {
            f"{place}/{name}": torch.from_numpy(np.array(column))
            for place, (name, column) in enumerate(self.per_class.items())
        }
        if self.confusion is not None:  # It is mostly zeros.
            state["confusion"] = torch.cat(
                [self.confusion.nonzero(), self.confusion[self.confusion > 0, None]], 1
            )
        return state

    @classmethod
    def load(cls, metrics: dict[str, Any], state: dict[str, Tensor]) -> "Scores":
        columns = {key.partition("/")[2]: state[key].tolist() for key in sorted(state) if "/" in key}
        confusion = None
        if "confusion" in state:
            confusion = torch.zeros((len(columns["samples"]),) * 2, dtype=torch.int64)
            true, predicted, counts = state["confusion"].T
            confusion[true, predicted] = counts
        return cls(metrics, columns, confusion)


@torch.no_grad()
def predict(
    classifier: Classifier,
    images: Images,
    config: TrainConfig,
    batch_size: int,
    workers: int | None,
    strict: bool = True,
    world: World = ALONE,
) -> Generator[tuple[Batch, Tensor], None, None]:
    """Each batch in order, with the model's output in fp32."""
    classifier.model.eval()
    pipeline = Pipeline(config.data.eval_transforms, classifier.preprocessing)
    loaded = load_batches(
        images,
        pipeline,
        in_order(len(images), batch_size, world.rank, world.size),
        workers,
        classifier.device,
        strict,
    )
    with contextlib.closing(loaded):
        for batch in on_device(loaded, classifier.device):
            yield batch, classifier(batch.pixels).float()


def probabilities(outputs: Tensor, config: TrainConfig) -> Tensor:
    # In float64, confident scores stay distinct.
    outputs = outputs.cpu().double()
    if config.outputs_probabilities:
        return outputs
    return outputs.sigmoid() if config.scores_are_independent else outputs.softmax(1)


def ranked(outputs: Tensor) -> Tensor:
    """Classes from best to worst. Ties, which 16 bits make common, go to the lower index."""
    return outputs.sort(dim=1, descending=True, stable=True).indices


def evaluate(
    classifier: Classifier,
    images: Images,
    loss: nn.Module | None,
    config: TrainConfig,
    world: World = ALONE,
    stop: StopRequest | None = None,
) -> Scores:
    """Every image is scored, or all that cannot be read are named. `stop` ends it in KeyboardInterrupt."""
    batch_size = config.eval.batch_size or config.train.batch_size
    own: dict[int, tuple[Tensor, Tensor]] = {}
    unreadable: dict[int, str] = {}
    batches = predict(classifier, images, config, batch_size, config.data.workers, False, world)
    failure = None
    with contextlib.closing(batches):
        try:
            for batch, output in batches:
                pinned = hardware.can_pin_memory(output.device)
                answer, labels = (each.to("cpu", non_blocking=pinned) for each in (output, batch.labels))
                own[batch.request.indices[0]] = answer, labels
                unreadable |= batch.unreadable
                if stop and stop.requested:
                    break
        except TargetError as error:  # Every rank raises it, so that they can save together.
            failure = error
    hardware.synchronize(classifier.device)
    by_start: dict[int, tuple[Tensor, Tensor]] = {}
    for theirs, their_unreadable, their_failure in world.gather((own, unreadable, failure)):
        if their_failure:
            raise their_failure
        by_start |= theirs
        unreadable |= their_unreadable
    if sum(len(labels) for _, labels in by_start.values()) < len(images):
        raise KeyboardInterrupt
    if unreadable:
        raise UserError(listing([unreadable[index] for index in sorted(unreadable)]))
    outputs, labels = map(torch.cat, zip(*(by_start[start] for start in sorted(by_start)), strict=True))
    names = dict.fromkeys([*config.metrics(outputs.shape[1]), config.monitor])
    if config.multilabel:
        scores = _multi_label(probabilities(outputs, config), labels >= THRESHOLD)
    else:
        scores = _single_label(outputs, labels, [name for name in names if name.startswith("top")])
    if loss is not None:
        device = classifier.device
        with torch.no_grad():
            scores.metrics["loss"] = float(loss.eval()(outputs.to(device), labels.to(device)))
    reported = (name for name in (*names, "loss") if name != "loss" or loss is not None)
    scores.metrics = {name: scores.metrics[name] for name in reported} | {"samples": len(images)}
    scores.overflowed = (~outputs.amax(1).isfinite()).nonzero()[:, 0].tolist()
    return scores


def _single_label(outputs: Tensor, labels: Tensor, top_k: list[str]) -> Scores:
    classes = outputs.shape[1]
    deepest = max(int(name.removeprefix("top")) for name in top_k)
    order = torch.cat([ranked(part)[:, :deepest].clone() for part in outputs.split(4096)])
    # An output that overflowed is a wrong answer, whatever order it sorts in.
    hits = (order == labels[:, None]) & ~outputs.isnan().any(1, keepdim=True)
    metrics = {name: int(hits[:, : int(name.removeprefix("top"))].sum()) / len(labels) for name in top_k}
    samples = labels.bincount(minlength=classes)
    accuracy = labels[hits[:, 0]].bincount(minlength=classes).double() / samples
    metrics["mean_per_class"] = float(accuracy.nanmean())
    confusion = None
    if classes <= _LARGEST_CONFUSION_MATRIX:
        confusion = (labels * classes + order[:, 0]).bincount(minlength=classes**2).reshape(classes, classes)
    return Scores(metrics, {"samples": samples.tolist(), "accuracy": accuracy.tolist()}, confusion)


def _multi_label(scores: Tensor, labels: Tensor) -> Scores:
    from torchmetrics.functional.classification import binary_average_precision, binary_f1_score

    columns = list(zip(scores.nan_to_num(0).T, labels.T.long(), strict=True))
    # As in scikit-learn, a class with no positive image scores 0.
    precision = [
        float(binary_average_precision(score, label)) if label.any() else 0.0 for score, label in columns
    ]
    f1 = [float(binary_f1_score((score >= THRESHOLD).long(), label)) for score, label in columns]
    metrics = {"map": sum(precision) / len(columns), "f1": sum(f1) / len(columns)}
    return Scores(metrics, {"samples": labels.sum(0).tolist(), "average_precision": precision, "f1": f1})
