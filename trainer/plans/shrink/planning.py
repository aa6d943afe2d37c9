"""Times the teacher, chooses a student, divides the time, and gives the config of the student's run."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer import amp
from trainer.config.model import LibraryModel
from trainer.config.registry import Target, within
from trainer.config.schema import to_plain
from trainer.config.shrink import ShrinkConfig
from trainer.config.train import TrainConfig
from trainer.data import identity, unlabelled
from trainer.data.sources import Dataset
from trainer.distributed.world import ALONE
from trainer.engine import build, checks, training, validation
from trainer.engine.objective import loss_for
from trainer.evaluation.scoring import evaluate
from trainer.features.frozen import FrozenNetwork, sampling_order
from trainer.inference import description, image_input
from trainer.models.classifier import Classifier
from trainer.plans.candidates import licence_of, pooled
from trainer.plans.shapes import typical_size
from trainer.plans.shrink import timing
from trainer.plans.shrink.choosing import Choice
from trainer.plans.trials import Cost, Tester
from trainer.reporting.logs import silenced
from trainer.runs import folders
from trainer.runs.opening import SavedRun
from trainer.runtime import clock
from trainer.runtime.errors import UserError

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_TEACHERS_SHARE = 0.4  # of the time that is left after the choice
_HEADS_SHARE = 0.1
_TIMED_BATCHES = 3  # that the teacher scores to show its speed
_SHARE_TO_TRAIN = 0.5  # of the whole time, as far as it can be known before the choice
_WORTH_INT8 = 1.15  # the least speed-up
_EXPORTING = 40  # the time of writing and checking the final file, over that of tracing a model to time it
_SECONDS_TO_CLOSE = 3
_INT8_PASSES = 3000  # about as many images go through the model while it is calibrated, searched and scored
_EVALUATIONS = 8  # in a run, if it has that many epochs
# Fewer validation images would pick a lucky early epoch over the annealed end, so only that is scored.
_FEWEST_TO_CHOOSE_BY = 300
_NEVER = 1_000_000


@dataclass
class Plan:
    """What was measured and chosen. Without a `student`, the teacher is kept as it is."""

    asked: dict[str, Any]  # the keys that the choice depends on
    record: dict[str, Any]  # for the summary
    student: str | None = None
    image_size: tuple[int, int] | None = None
    tries_int8: bool = False
    closing_seconds: float = 0.0  # that the export will take
    scored_images: bool | int = True  # by the teacher
    head_images: bool | int = True  # that the student's head is fitted to
    teacher_has_features: bool = True
    epochs_between_evaluations: int = 1

    def run(self, request: ShrinkConfig, teacher: SavedRun, config: TrainConfig) -> TrainConfig:
        """`config` with these choices."""
        if not (self.student and self.image_size):
            return _unchanged(teacher, config)
        features = config.distill.features if self.teacher_has_features else 0.0
        config = dataclasses.replace(
            config,
            model=pooled(config.model, self.student),
            data=dataclasses.replace(config.data, image_size=(self.image_size[0], self.image_size[1])),
            eval=dataclasses.replace(
                config.eval, every=request.eval.get("every", self.epochs_between_evaluations)
            ),
            distill=dataclasses.replace(config.distill, once=self.scored_images, features=features),
        )
        if config.train.fit_head is True:
            config = config.with_train(fit_head=self.head_images)
        return config.with_train(minutes=round(max(60 * request.minutes - self.closing_seconds, 1) / 60, 4))


def asked(request: ShrinkConfig, teacher: SavedRun) -> dict[str, Any]:
    keys = {key: to_plain(getattr(request, key)) for key in ("latency_ms", "students", "frame_size")}
    return keys | {"checkpoint": teacher.saved.identity}


def planned(request: ShrinkConfig, teacher: SavedRun, config: TrainConfig, device: torch.device) -> Plan:
    """`config` is the student's run, without its model and size."""
    _require_possible(request, teacher, config, device)
    paths = unlabelled.paths_in(config.distill.unlabelled, "unlabelled") if config.distill.unlabelled else []
    with silenced():  # The run says these things.
        data = training.data_for(config, None).data
    if not len(data.val):
        raise UserError(
            "checkpoint: shrink compares models on validation images, and this run has trained on all of its "
            "own. Use a run that held some out, such as one fold, or give others, as with data.val_list."
        )
    validation.require_a_score(config, data)
    stopwatch = timing.Stopwatch(request.frame_size or typical_size(data.train), data.channels)
    tester = Tester(config, data, device, ALONE, None)
    side = max(round(math.sqrt(math.prod(teacher.preprocessing.size))), tester.shapes.first_side)
    choice = Choice(tester, stopwatch, request.latency_ms, side)
    teacher_ms, runtime = _latency_of(teacher, stopwatch)
    teacher_fits = teacher_ms <= request.latency_ms
    log.info(f"The teacher takes {teacher_ms:.3g} ms. Timing {len(request.students)} student(s).")
    student = choice.best(request.students, _SHARE_TO_TRAIN * 60 * request.minutes)
    if not (student or teacher_fits):
        raise _out_of_reach(request, choice, teacher_ms)

    scores = _scores_of(teacher, config, data, device)
    if (
        student
        and teacher_fits
        and (scores["map" if config.multilabel else "top1"] or 0) >= student.trial.score
    ):
        student = None
    record = {
        "teacher": teacher.config.model.title,
        "teacher_score": scores[config.monitor],
        "teacher_latency_ms": teacher_ms,
        "teacher_runtime": runtime,
        "asked_latency_ms": request.latency_ms,
        "frame_size": list(stopwatch.frame_size),
        "tried": [each.in_a_summary() | {"chosen": each is student} for each in choice.tried],
    }
    plan = Plan(asked(request, teacher), record)
    if not student:
        log.info(
            "The teacher meets the latency itself, and no student promises more. So it is kept as it is."
        )
        return plan
    classifier, chosen = choice.untrained(student.candidate)
    plan.student, plan.image_size = student.trial.model, student.trial.image_size
    speed_up = stopwatch.int8_speed_up(classifier, chosen)
    plan.tries_int8 = speed_up >= _WORTH_INT8
    log.info(
        f"Chosen: {plan.student} at {plan.image_size[0]}x{plan.image_size[1]}. The licence of its weights is "
        f"{licence_of(chosen.model) or 'not known'}. In int8 it would have {speed_up:.2f}x the speed, "
        f"so that is {'tried' if plan.tries_int8 else 'not tried'}."
    )
    plan.closing_seconds = _SECONDS_TO_CLOSE + _EXPORTING * stopwatch.last_export_seconds
    if plan.tries_int8:  # If int8 fails its budget, the model is exported a second time.
        quantizing = _INT8_PASSES * student.latency_ms / 1e3 / torch.get_num_threads()
        plan.closing_seconds = 2 * plan.closing_seconds + quantizing

    classifier = teacher.classifier(device)
    try:
        classifier.features(classifier.blank_pixels())
    except UserError as error:
        log.info(f"distill.features has no effect, and only the teacher's scores are learnt. {error}")
        plan.teacher_has_features = False
    each = _seconds_for_an_image(classifier, config, data, device)
    left = 60 * request.minutes - plan.closing_seconds - clock.seconds()
    scored = min(len(data.train) + len(paths), max(1, int(_TEACHERS_SHARE * left / each)))
    plan.scored_images = scored == len(data.train) + len(paths) or scored
    images, affordable = (
        len(data.train) + min(scored, len(paths)),
        _HEADS_SHARE * left / student.trial.cost.image,
    )
    plan.head_images = images <= affordable or max(student.trial.images, int(affordable))
    epoch = images * student.training_seconds
    plan.epochs_between_evaluations = max(1, int((left - scored * each) / epoch / _EVALUATIONS))
    if len(data.val) < _FEWEST_TO_CHOOSE_BY:
        plan.epochs_between_evaluations = _NEVER
    return plan


def _require_possible(
    request: ShrinkConfig, teacher: SavedRun, config: TrainConfig, device: torch.device
) -> None:
    teacher.require_trusted(config.data)
    image_input.require_standard(
        description.of_model(config, teacher.preprocessing, teacher.classes)["preprocessing"]["steps"], None
    )
    for name in request.students:
        checks.check_model(LibraryModel(source="timm", name=name), "students", needs_weights=False)
    checks.check(config, device, config.distributed.nproc, resuming=True)


def _latency_of(teacher: SavedRun, stopwatch: timing.Stopwatch) -> tuple[float, str]:
    """The milliseconds, and the runtime that took them."""
    classifier = teacher.classifier(_CPU)
    try:
        return stopwatch.quickly(stopwatch.file_of(classifier, teacher.config)), "onnxruntime"
    except UserError as error:
        log.info(f"The teacher is timed in torch. {error}")
        return timing.in_torch(classifier), "torch"


def _out_of_reach(request: ShrinkConfig, choice: Choice, teacher_ms: float) -> UserError:
    (candidate, ms), (height, width) = choice.fastest, choice.stopwatch.frame_size
    size = candidate.config(choice.tester.config, choice.tester.shapes).data.image_size
    which = f"{candidate.model} at {'x'.join(map(str, np.broadcast_to(size or 0, 2)))}"
    ms, which = min((ms, which), (teacher_ms, "the teacher itself"))
    return UserError(
        f"latency_ms: nothing meets {request.latency_ms:g} ms on this machine. The best that can be had is "
        f"{ms:.3g} ms, with {which}. That includes resizing an image of {height}x{width}. Raise latency_ms, "
        "or set frame_size=[HEIGHT,WIDTH] if the file will be given smaller images."
    )


def _scores_of(teacher: SavedRun, config: TrainConfig, data: Dataset, device: torch.device) -> dict[str, Any]:
    """On the student's validation images. The teacher's run has them, unless something has changed."""
    summary, images = folders.summary_in(teacher.saved.folder), identity.fingerprint(data.val, data.classes)
    recorded = (teacher.saved.state.get("best") or {}).get("val") or {}
    is_current = images and summary.get("val_images") == images
    if (
        is_current
        and config.monitor in recorded
        and config.data.eval_transforms == teacher.config.data.eval_transforms
    ):
        return recorded
    if teacher.classes != data.classes:
        raise UserError("data: shrink needs images of the run's own classes, in the same order.")
    classifier = teacher.classifier(device)
    amp.decorate(classifier.model, build.make_policy(config.amp, device))
    own = dataclasses.replace(teacher.config, data=config.data, eval=config.eval)
    loss = None
    if config.monitor == "loss":
        teacher.require_trusted(own.loss)
        loss = loss_for(own.loss, len(data.classes), data.val, teacher.saved).to(device)
    return evaluate(classifier, data.val, loss, own).metrics


def _unchanged(teacher: SavedRun, config: TrainConfig) -> TrainConfig:
    """A run that only scores and saves the teacher's weights."""
    own = teacher.config
    model = dataclasses.replace(
        teacher.trust.model_config(own.model, teacher.path), pretrained=str(teacher.path)
    )
    size = teacher.preprocessing
    data = dataclasses.replace(config.data, image_size=size.size, mean=size.mean, std=size.std)
    loss = config.loss if any(within(own.loss, Target)) and not own.outputs_probabilities else own.loss
    teacher.require_trusted(loss)
    config = dataclasses.replace(config, model=model, data=data, loss=loss, distill=type(config.distill)())
    return config.with_train(epochs=0, max_steps=None, minutes=None, fill_minutes=None, fit_head=False)


def _seconds_for_an_image(
    teacher: Classifier, config: TrainConfig, data: Dataset, device: torch.device
) -> float:
    """That the teacher takes to score one."""
    policy, rows = build.make_policy(config.amp, device), sampling_order(data.train, config.seed)
    network = FrozenNetwork(teacher, config, policy, ALONE, None, "outputs")
    rows = np.resize(rows, network.batch_size)
    list(network.chunks(data.train, rows))  # The first batch warms up.
    chunks = list(network.chunks(data.train, np.tile(rows, _TIMED_BATCHES)))
    return Cost.of(0, chunks).image
