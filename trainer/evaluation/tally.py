"""Scores a classifier's outputs block by block, so that memory does not grow with images times classes."""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer import losses
from trainer.config.train import PENALTIES, TrainConfig
from trainer.evaluation import influence, two_classes
from trainer.evaluation.answers import Answers, macro, macro_averages, rates, ratio
from trainer.evaluation.screening import Screening
from trainer.evaluation.thresholds import Thresholds
from trainer.reporting.metrics_file import COUNTS
from trainer.runtime import device as hardware

THRESHOLD = 0.5  # the score from which a multi-label class counts as predicted
_LARGEST_CONFUSION_MATRIX = 2000
# Up to this many scores are ranked for the report's curves even if no metric needs that. ImageNet has fewer.
_RANKED_UNASKED = 2**26
_RANKED_AT_ONCE = 2**23  # scores that are sorted together
_BINS = 10  # of the calibration chart


@dataclass
class Scores:
    metrics: dict[str, Any]
    per_class: dict[str, list[float]]  # a column for each measure, with a row for each class
    confusion: Tensor | None = None  # [true class, predicted class]
    overflowed: Sequence[int] = ()  # the images whose output is not finite
    answers: Answers | None = None
    at_thresholds: dict[str, Any] | None = None
    groups: np.ndarray | None = None  # Images that are no independent samples share a number.
    # With `eval.unit=group`, the fields above are of the groups, and these are the images' own answers.
    of_images: Answers | None = None
    outputs: Tensor | None = None  # [image, class], if the settings have a use for them
    pairing: dict[str, np.ndarray] = field(default_factory=dict)  # see pairing.py
    # Intervals are made from these, which no checkpoint holds. Each has a value for each image.
    influences: dict[str, np.ndarray] = field(default_factory=dict)  # on each metric
    sides: dict[str, np.ndarray] = field(default_factory=dict)  # whether such a metric rests on the image
    penalties: dict[str, np.ndarray] = field(default_factory=dict)  # whose mean is the metric

    @property
    def image_answers(self) -> Answers | None:
        return self.of_images or self.answers

    @property
    def numbered_groups(self) -> np.ndarray:
        """Each sample's group, counted from 0."""
        if self.groups is None:
            return np.arange(self.metrics["samples"])
        return np.unique(self.groups, return_inverse=True)[1]

    def state_dict(self) -> dict[str, Tensor]:
        """The per-class columns are numbered, since a file sorts its tensors."""
        columns = {f"{place}/{name}": each for place, (name, each) in enumerate(self.per_class.items())}
        further = {"groups": self.groups, "outputs": None if self.outputs is None else self.outputs.numpy()}
        parts: dict[str, dict[str, Any]] = {
            "": columns | (self.answers.state_dict() if self.answers else {}),
            "images:": self.of_images.state_dict() if self.of_images else {},
            "pairing:": self.pairing,
            "further:": {name: values for name, values in further.items() if values is not None},
        }
        return {
            prefix + name: torch.from_numpy(np.array(values))
            for prefix, arrays in parts.items()
            for name, values in arrays.items()
        }

    @classmethod
    def load(cls, metrics: dict[str, Any], state: dict[str, Tensor], multilabel: bool) -> "Scores | None":
        if "truths" not in state:
            return None
        columns = {key.partition("/")[2]: state[key].tolist() for key in sorted(state) if "/" in key}
        parts: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
        for key in (key for key in state if "/" not in key):
            part, _, name = key.rpartition(":")
            parts[part][name] = state[key].numpy()
        answers = Answers(**parts[""])
        return cls(
            metrics,
            columns,
            None if multilabel else _confusion(answers),
            answers=answers,
            groups=parts["further"].get("groups"),
            of_images=Answers(**parts["images"]) if parts["images"] else None,
            outputs=state.get("further:outputs"),
            pairing=parts["pairing"],
        )


def describe_metrics(metrics: dict[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in metrics.items() if name not in COUNTS)


def probabilities(outputs: Tensor, config: TrainConfig) -> Tensor:
    # In float64, confident scores stay distinct.
    outputs = outputs.double()
    if config.outputs_probabilities:
        return outputs
    return outputs.sigmoid() if config.scores_are_independent else outputs.softmax(1)


def log_losses(outputs: Tensor, true: Tensor, config: TrainConfig) -> Tensor:
    """Each image's plain log loss. `true` says which classes it has."""
    outputs = outputs.double()
    if not config.scores_are_independent:
        return -outputs.log_softmax(1)[true]
    if config.outputs_probabilities:
        return -torch.where(true, outputs, 1 - outputs).log().clamp(min=-100).mean(1)
    return -F.logsigmoid(torch.where(true, outputs, -outputs)).mean(1)


class Tally:
    """Call `add` with every image once, in order. `spool` keeps the outputs for metrics that rank them.

    The `device` does the work on whole blocks, if it has float64. The host gets a few numbers for each image.
    """

    def __init__(
        self,
        config: TrainConfig,
        loss: nn.Module | None,
        device: torch.device,
        images: int,
        spool: IO[bytes],
        thresholds: Thresholds | None,
        names: Sequence[str] = (),
    ) -> None:
        self._class_names = list(names)
        self.config, self.device, self.images, self.spool = config, device, images, spool
        self._place = device if hardware.has_float64(device) else torch.device("cpu")
        self.thresholds, self._terms = thresholds, [] if loss is None else [(1.0, loss.eval())]
        if isinstance(loss, losses.WeightedSum):
            self._terms = list(zip(loss.weights, loss.terms, strict=True))
        self._losses = np.zeros((len(self._terms), 2))  # each term's sum, and what it is divided by
        # As bytes: many small arrays would stay behind between the large ones, and fragment the heap.
        self._parts: dict[str, bytearray] = collections.defaultdict(bytearray)
        self._kinds: dict[str, np.dtype[Any]] = {}
        self._added = 0

    def add(self, outputs: Tensor, labels: Tensor) -> None:
        self.classes, first = outputs.shape[1], self._added
        self._added += len(outputs)
        outputs, labels = outputs.to(self._place), labels.to(self._place)
        self._add_losses(outputs, labels)
        if self._ranks:
            self.spool.write(outputs.cpu().contiguous().numpy().data)
        scores = self._scores_of(outputs)
        if self.config.multilabel:
            true = labels >= THRESHOLD
            called, parts = self._multi_label(scores, true)
        else:
            true = labels[:, None] == torch.arange(self.classes, device=self._place)
            called, parts = _single_label(outputs, scores, labels)
        truths = true.nonzero()
        parts |= {
            "hits": called[truths.unbind(1)],
            "true_scores": scores[truths.unbind(1)],
            "loss": log_losses(outputs, true, self.config),
            "overflowed": _overflowed(outputs),
        }
        for name, pairs in (("truths", truths), ("calls", called.nonzero())):
            parts[name] = (pairs.cpu() + torch.tensor([first, 0])).int()
        if (normal := self.config.normal_class) is not None:
            parts["normal_scores"] = scores[:, self._class_names.index(normal)]
        is_a_pair = self.classes == 2 and not self.config.multilabel
        if is_a_pair:
            parts["both_scores"] = scores
        if "brier" in self._names:  # As in scikit-learn, it is halved for two classes.
            squares = (scores - true.double()).square()
            parts["brier"] = squares.mean(1) if is_a_pair or self.config.multilabel else squares.sum(1)
        if self.thresholds:
            decided = torch.from_numpy(self.thresholds.decide(scores.cpu().numpy())).to(self._place)
            decided &= ~parts["overflowed"][:, None]
            parts["decided"] = torch.stack([decided & true, true, decided]).sum(1)[None]
        for name, values in parts.items():
            array = values.cpu().numpy()
            self._parts[name] += array.tobytes()
            self._kinds[name] = np.dtype((array.dtype, array.shape[1:]))

    def _scores_of(self, outputs: Tensor) -> Tensor:
        """An image whose output overflowed has no answer, so all its scores are 0."""
        return (
            probabilities(outputs, self.config).masked_fill_(_overflowed(outputs)[:, None], 0).clamp_(min=0)
        )

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys([*self.config.metrics(self.classes), self.config.monitor]))

    @property
    def _ranks(self) -> bool:
        return self.images * self.classes <= _RANKED_UNASKED or bool({"auc", "map"} & set(self._names))

    @torch.no_grad()
    def _add_losses(self, outputs: Tensor, labels: Tensor) -> None:
        for sums, (_, term) in zip(self._losses, self._terms, strict=True):
            share = float(len(labels))
            if isinstance(term, losses.CrossEntropy) and term.class_weights is not None:
                share = float(term.class_weights.cpu().double()[labels.cpu()].sum())
            if share:
                sums += float(term(outputs.to(self.device), labels.to(self.device))) * share, share

    def _multi_label(self, scores: Tensor, true: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        called = scores >= THRESHOLD
        certainty = torch.maximum(scores, 1 - scores)
        return called, {
            "score": certainty.amin(1),
            "error_score": torch.where(called != true, certainty, -1).amax(1),
            "calibration": _binned(scores.flatten(), true.flatten()),
        }

    def scores(self, groups: np.ndarray | None = None) -> Scores:
        parts = {name: np.frombuffer(held, self._kinds[name]) for name, held in self._parts.items()}
        depth, overflowed, decided, brier = (
            parts.pop(key, np.empty(0)) for key in ("depth", "overflowed", "decided", "brier")
        )
        parts["calibration"], multilabel = parts["calibration"].sum(0), self.config.multilabel
        answers = Answers(
            np.bincount(parts["truths"][:, 1], minlength=self.classes), **parts, rivals=np.empty((0, 3))
        )
        if self._ranks:
            answers.rivals = self._rivals(answers)
        counts = answers.counts()
        metrics, by_class = macro_averages(counts, multilabel), rates(counts)
        if multilabel:
            first = {"average_precision": answers.average_precision(), "f1": by_class["f1"]}
            metrics["map"] = macro(first["average_precision"])
        else:
            first = {"accuracy": ratio(counts[0], counts[1], np.nan)}
            for name in (name for name in self._names if name.startswith("top")):
                metrics[name] = int((depth < int(name.removeprefix("top"))).sum()) / self.images
        if "auc" in self._names:
            by_class["auc"] = answers.auc()
            metrics["auc"] = macro(by_class["auc"])
        penalties = {"brier": brier} if brier.size else {}
        sided = {
            name: two_classes.rate(name, answers, self.config, self._class_names)
            for name in two_classes.METRICS
            if name in self._names
        }
        metrics |= {name: float(each.mean()) for name, each in penalties.items()}
        metrics |= {name: each.value for name, each in sided.items()}
        if self._terms:
            means = ratio(self._losses[:, 0], self._losses[:, 1], np.nan)
            metrics["loss"] = float(np.dot([weight for weight, _ in self._terms], means))
        reported = {name: metrics[name] for name in (*self._names, "loss") if name in metrics}
        columns = {"samples": answers.samples, **first, **by_class}
        return Scores(
            reported | {"samples": self.images},
            {name: values.tolist() for name, values in columns.items()},
            None if multilabel else _confusion(answers),
            np.flatnonzero(overflowed).tolist(),
            answers,
            self._at_thresholds(decided.sum(0), answers, groups) if self.thresholds else None,
            groups,
            influences={
                name: sided[name].pulls if name in sided else self._influence(name, answers, depth)
                for name in reported
                if name not in PENALTIES
            },
            sides={name: each.side for name, each in sided.items()},
            penalties=penalties,
        )

    def _influence(self, metric: str, answers: Answers, depth: np.ndarray) -> np.ndarray:
        if metric in influence.RATES:
            return influence.on_rate(answers, metric)
        if metric.startswith("top"):
            return influence.on_mean(depth < int(metric.removeprefix("top")))
        on_ranking = influence.on_auc if metric == "auc" else influence.on_map
        return on_ranking(
            answers, ((first, each.cpu().numpy()) for first, each in self._rival_scores(answers))
        )

    def _at_thresholds(
        self, counts: np.ndarray, answers: Answers, groups: np.ndarray | None
    ) -> dict[str, Any]:
        assert self.thresholds
        multilabel, (hits, samples, calls) = self.config.multilabel, counts
        figures: dict[str, Any] = {} if multilabel else {"top1": int(hits.sum()) / self.images}
        false_alarms = ratio(calls - hits, self.images - samples, np.nan)
        by_class = rates(counts) | {"false_alarms": false_alarms}
        figures |= macro_averages(counts, multilabel) | {"false_alarms": macro(false_alarms)}
        figures["per_class"] = {name: values.tolist() for name, values in by_class.items()}
        if (normal := self.config.normal_class) is not None and normal == self.thresholds.positive:
            threshold = self.thresholds.values[self._class_names.index(normal)]
            figures["operating_point"] = Screening(answers, self._class_names, normal, groups).at(threshold)
        elif (label := self.thresholds.positive_index) is not None and self._class_names:
            names, threshold = self._class_names, self.thresholds.values[label]
            figures["at_threshold"] = two_classes.at_threshold(
                answers, names, names[label], threshold, groups
            )
        return figures

    def _rival_scores(self, answers: Answers) -> Iterator[tuple[int, Tensor]]:
        """Another pass over the outputs, which gives `influence.RivalScores` as tensors."""
        most = max(1, _RANKED_AT_ONCE // self.classes)
        self.spool.seek(0)
        for first in range(0, self.images, most):
            rows = min(most, self.images - first)
            outputs = torch.frombuffer(
                bytearray(self.spool.read(4 * rows * self.classes)), dtype=torch.float32
            )
            scores = self._scores_of(outputs.view(rows, -1).to(self._place)).T.contiguous()
            own = answers.truths[slice(*np.searchsorted(answers.truths[:, 0], [first, first + rows]))]
            image, label = torch.tensor(own, dtype=torch.int64, device=self._place).T
            scores[label, image - first] = -1
            yield first, scores

    def _rivals(self, answers: Answers) -> np.ndarray:
        """`Answers.rivals`, which can be counted now that each true score is known."""
        true = torch.tensor(answers.true_scores, device=self._place)
        label = torch.tensor(answers.truths[:, 1], dtype=torch.int64, device=self._place)
        rivals = true.new_zeros(len(true), 3)
        for _, scores in self._rival_scores(answers):
            if scores.is_cpu:
                scores.numpy().sort(1)  # numpy's sort is many times as fast as torch's.
            else:
                scores = scores.sort(1).values
            below, up_to = (_count_in_rows(scores, label, true, test) for test in (torch.lt, torch.le))
            rivals[:, 0] += scores.shape[1] - below
            rivals[:, 1] += scores.shape[1] - up_to
            rivals[:, 2] = torch.maximum(rivals[:, 2], torch.where(below > 0, scores[label, below - 1], 0))
        return rivals.cpu().numpy()


def _count_in_rows(table: Tensor, rows: Tensor, limits: Tensor, test: Callable[..., Tensor]) -> Tensor:
    """For each of the `limits`, how many values of its row of the sorted `table` pass `test(value, limit)`.

    It is a binary search. `searchsorted` would need as many limits for each row as the largest class has.
    """
    counts, width = torch.zeros_like(rows), table.shape[1]
    for bit in reversed(range(width.bit_length())):
        more = (counts + 2**bit).clamp_(max=width)
        counts = torch.where(test(table[rows, more - 1], limits), more, counts)
    return counts


def _overflowed(outputs: Tensor) -> Tensor:
    """Whether each row has NaN or +inf, or only -inf. A model may rule some classes out with -inf."""
    return ~outputs.amax(1).isfinite()


def _single_label(outputs: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    # An output that overflowed is a wrong answer. Ties, which 16 bits make common, go to the lower index.
    answered, classes = ~_overflowed(outputs), torch.arange(outputs.shape[1], device=outputs.device)
    best, own = outputs.argmax(1, keepdim=True), outputs.gather(1, labels[:, None])
    ahead = (outputs > own) | ((outputs == own) & (classes < labels[:, None]))
    score, right = scores.gather(1, best)[:, 0], (best[:, 0] == labels) & answered
    return (best == classes) & answered[:, None], {
        "depth": torch.where(answered, ahead.sum(1), 2**62),
        "score": score,
        "error_score": torch.where(right, -1, score),
        "calibration": _binned(score, right),
    }


def _binned(scores: Tensor, right: Tensor) -> Tensor:
    scores, right = scores.cpu(), right.cpu()  # A GPU would add them up in another order each time.
    bins = (scores * _BINS).long().clamp_(0, _BINS - 1)
    sums = [bins.bincount(weights, _BINS).double() for weights in (None, scores, right.double())]
    return torch.stack(sums)[None]


def _confusion(answers: Answers) -> Tensor | None:
    if (classes := len(answers.samples)) > _LARGEST_CONFUSION_MATRIX:
        return None
    image, predicted = answers.calls.T
    cells = np.bincount(answers.truths[image, 1] * classes + predicted, minlength=classes**2)
    return torch.from_numpy(cells.reshape(classes, classes))
