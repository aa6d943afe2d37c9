"""Replays the batches that overflowed on a copy of the model, and searches for a policy that cures them."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainer import amp, optim
from trainer.config.diagnose import Effort
from trainer.data.loading.batches import load_batches
from trainer.data.loading.order import Request
from trainer.data.transforms.pipeline import Pipeline
from trainer.diagnosis import findings
from trainer.diagnosis import search as cures
from trainer.diagnosis.subject import Sample, Subject
from trainer.diagnosis.trial import Bench, Trial
from trainer.engine.teacher import Teacher
from trainer.engine.training import Training
from trainer.optim.masters import copy_with
from trainer.runs.folders import checkpoint_in
from trainer.runtime.errors import first_line

_REPLAYED = 4  # steps, or batches of validation images
_FEWEST_IMAGES = 4  # in the part of a batch whose gradients are checked
_CALLS_IN_A_ROW = 10  # of a model that may overflow only on some of its calls


@dataclass(frozen=True)
class Case:
    """What a search looks at: training `steps`, or else validation `images` under the named `weights`."""

    steps: Sequence[int] = ()
    images: Sequence[int] = ()
    weights: str = "raw"
    certain: bool = True  # False where only the loss hints at a fault
    fatal: bool = False  # whether the run ends unless it is cured


@dataclass(frozen=True)
class Finding:
    """Without a `cure`, the explanation says why there is none."""

    explanation: str
    cure: amp.Policy | None = None
    module: str = ""
    op: str = ""
    overrides: Sequence[str] = ()
    low_share: float = 0.0


def search(training: Training, case: Case) -> Finding | None:
    """Every rank calls it and gets the same answer, which is None if the fault does not show again.

    Each rank replays its own batches. The first to meet the fault seeks the cure, and the others wait.
    """
    world, weights = training.world, training.weights(case.weights, shared=True)
    replay, finding, met = _Replay(training, case), None, False
    try:
        met = replay.meets_fault(weights)
    except Exception as error:  # A search that fails must leave the run as it would be without one.
        finding = _failure(error) if case.certain else None
    meetings = world.gather(met)
    if any(meetings) and meetings.index(True) == world.rank:
        try:
            finding = replay.cure(lambda: world.any(True))
        except Exception as error:
            finding = _failure(error)
        world.any(False)
    elif any(meetings):
        finding = None
        while world.any(False):  # A sign of life after each trial, so that no collective times out.
            pass
    return next(filter(None, world.gather(finding)), None)


def _failure(error: Exception) -> Finding:
    return Finding(f"The search for a cure failed ({type(error).__name__}: {first_line(error)}).")


class _PacedBench(Bench):
    def __init__(self, subject: Subject, after_trial: Callable[[], object]) -> None:
        super().__init__(subject)
        self.after_trial = after_trial

    def run(self, policy: amp.Policy, settled: bool = True, headroom: float = 1.0) -> Trial:
        trial = super().run(policy, settled, headroom)
        self.after_trial()
        return trial


class _Replay:
    """Whole batches run forward only. Gradients are checked on a part, whose fp32 activations fit."""

    def __init__(self, training: Training, case: Case) -> None:
        self.training, self.case, self.policy = training, case, training.policy
        # The weights have changed since the overflow, so a value close to the limit counts as one too.
        self.headroom = cures.HEADROOM if case.certain else 1
        self.teacher: Teacher | None = None  # set if the fault is in the teacher

    def meets_fault(self, weights: dict[str, Tensor]) -> bool:
        step, case = self.training.step, self.case
        model = step.replica.plain_copy(weights).train(not case.images)
        _keep_to_itself(model, step.replica.model, step.frozen_norms)
        loss = copy.deepcopy(self.training.validation_loss if case.images else step.objective.loss)
        saved = checkpoint_in(self.training.folder, "last")
        student = Subject(model, loss.train(not case.images), [], None, frugal=True)
        student.checkpoint = saved if self.training.has_learnt else None
        if self._meets_in(student, self.policy):
            return True
        if (teacher := step.objective.teacher) and not case.images:
            self.teacher, taught = teacher, teacher.classifier.model
            subject = Subject(
                copy_with(taught, optim.fp32_state_dict(taught)), _Total(), [], None, frugal=True
            )
            if self._meets_in(subject, teacher.own_policy(self.policy)):
                return True
            self.teacher = None
        if not case.certain:
            return False
        # Dropout enlarges what it keeps, which may be what overflows.
        if self._meets_in(dataclasses.replace(student, as_trained=True), self.policy):
            return True
        # A model may count its calls, and do something only now and then.
        repeated = [next(self._samples(others=False))] * _CALLS_IN_A_ROW
        self.subject = dataclasses.replace(student, samples=repeated)
        return _PacedBench(self.subject, self.training.world.arrive).run(self.policy).fault is not None

    def _meets_in(self, subject: Subject, policy: amp.Policy) -> bool:
        def fails(sample: Sample) -> bool:
            bench = _PacedBench(dataclasses.replace(subject, samples=[sample]), self.training.world.arrive)
            return bench.run(policy, headroom=self.headroom).fault is not None

        offending: list[Sample] = []
        for whole in self._samples(others=False):
            fails_forward, parts = fails(whole), self._parts(whole)
            if fails_forward:
                offending.append(whole)
            if fails_forward or self.case.certain:
                offending += itertools.islice(filter(fails, parts), 1)
            if len(offending) >= 3:
                break
        if offending:
            others = [
                each for whole in self._samples(others=True) for each in (whole, *self._parts(whole)[:1])
            ]
            self.subject = dataclasses.replace(subject, samples=[*offending, *others])
        return bool(offending)

    def _parts(self, whole: Sample) -> list[Sample]:
        if self.case.images or self.teacher:
            return []
        share = 16 if self.training.config.train.activation_checkpointing else 4
        count = max(1, min(share, len(whole.labels) // _FEWEST_IMAGES))
        pairs = zip(whole.images.tensor_split(count), whole.labels.tensor_split(count), strict=True)
        return [Sample(images, labels, whole.seed) for images, labels in pairs]

    def _samples(self, others: bool) -> Iterator[Sample]:
        """The batches of the case, latest first, or two `others` on which to verify a cure."""
        if self.case.images:
            yield from self._validation_samples(others)
            return
        steps = self.case.steps
        coming = range(self.training.progress.steps, self.training.progress.steps + 2)
        batches = self.training.batches_of(coming if others else steps[::-1][:_REPLAYED])
        for batch in itertools.islice(batches, 2 if others else None):
            images, labels = self.training.step.inputs(batch)
            images = self.teacher.view(images) if self.teacher else images
            yield Sample(images, labels, batch.request.seed, backward=False)

    def _validation_samples(self, others: bool) -> Iterator[Sample]:
        config, images, student = self.training.config, self.training.data.val, self.training.step.classifier
        size = config.eval_batch_size
        starts = list(dict.fromkeys(index // size * size for index in self.case.images))[:_REPLAYED]
        if others:
            starts = [start for start in range(0, len(images), size) if start not in starts][-2:]
        ranges = (list(range(start, min(start + size, len(images)))) for start in starts)
        requests = [Request(indices, [0] * len(indices)) for indices in ranges]
        pipeline = Pipeline(config.data.eval_transforms, student.preprocessing)
        for batch in load_batches(images, pipeline, requests, 0, torch.device("cpu")):
            yield Sample(student.normalize(batch.pixels), batch.labels.to(student.device), 0, backward=False)

    def cure(self, after_trial: Callable[[], object]) -> Finding:
        bench = _PacedBench(self.subject, after_trial)
        policy = self.teacher.own_policy(self.policy) if self.teacher else self.policy
        if cause := findings.beyond_precision(bench, policy):
            if cause["cause"] == "diverged" and not self.case.fatal:
                return Finding(
                    f"The loss is {cause['fp32_loss']:,.5g} in fp32 too, so precision is not the cause. "
                    "The run may recover as it goes on. If it does not, lower optimizer.lr."
                )
            return Finding(cause["explanation"])
        first = bench.run(policy)
        first = first if first.fault else bench.run(policy, headroom=self.headroom)
        cured = cures.cure(bench, first, Effort.trials) if first.fault else None
        proof = bench.run(cured) if cured else first
        if not first.fault or cured is None or proof.fault:
            return Finding("No change of precision was found that cures it.")
        found, offending = findings.describe(first, cured), self.subject.samples[first.fault.sample]
        low_share = Bench(dataclasses.replace(self.subject, samples=[offending])).run(cured).trace.low_share
        where = "In the teacher: " if self.teacher else "In evaluation: " if self.case.images else ""
        if self.teacher:
            own = (*policy.teacher_fp32_modules, *cured.fp32_modules[len(policy.fp32_modules) :])
            cured = dataclasses.replace(
                cured, fp32_modules=self.policy.fp32_modules, teacher_fp32_modules=own
            )
        place, overrides = found["fault"], cures.as_overrides(self.policy, cured)
        explanation = where + found["explanation"]
        return Finding(explanation, cured, place["module"], place["op"], overrides, low_share)


class _Total(nn.Module):
    """Stands for the loss of a teacher, whose output need only be finite."""

    def forward(self, logits: Tensor, _labels: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            return logits.float().sum()


def _keep_to_itself(model: nn.Module, trained: nn.Module, frozen: list[nn.Module]) -> None:
    """Keeps a copied model's frozen norms frozen, and stops its other norms from talking to other ranks."""
    for copied, module in zip(model.modules(), trained.modules(), strict=True):
        if module in frozen:
            copied.eval()
        elif isinstance(copied, nn.SyncBatchNorm) and copied.training:
            # It then uses this batch's statistics, and asks no other rank for theirs.
            copied.training = False  # Not `eval`, which would also reach a dropout inside the norm.
            copied.running_mean = copied.running_var = None
