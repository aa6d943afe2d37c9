"""What training minimises: the loss on mixed and class-weighted labels, blended with a teacher's scores."""

import torch
from torch import Tensor, nn

from trainer import amp, losses
from trainer.config.losses import LossConfig, loss_terms
from trainer.config.registry import Target
from trainer.data.loading.batches import Batch
from trainer.data.loading.order import TrainingOrder
from trainer.data.sources import Images
from trainer.data.transforms.device_stage import Augment
from trainer.engine.feature_match import LAYER, FeatureMatch
from trainer.engine.teacher import Teacher
from trainer.optim.rollback import BufferRollback
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime import device as hardware
from trainer.runtime.errors import UserError


class Objective:
    """A step calls `weigh_step` and `begin_step`, then the objective for each batch, and then `end_step`."""

    def __init__(
        self,
        loss: nn.Module,
        augment: Augment,
        teacher: Teacher | None,
        policy: amp.Policy,
        order: TrainingOrder,
        training_images: Images,
        soft_labels: Tensor | None = None,
        match: FeatureMatch | None = None,
    ) -> None:
        self.match = match
        self.loss, self.augment, self.teacher, self.policy = loss, augment, teacher, policy
        self._order, self._images, self._soft_labels = order, training_images, soft_labels
        self._buffers = BufferRollback(loss) if loss.state_dict() else None
        step_has_one_batch = order.parts_in_a_step == order.ranks == 1
        self._weighted_terms = []
        for term in terms_of(loss):
            if isinstance(term, losses.CrossEntropy) and term.class_weights is not None:
                term.mean_weight = None if step_has_one_batch else term.class_weights.mean()
                if term.mean_weight is not None:
                    self._weighted_terms.append((term.class_weights.cpu(), term.mean_weight))

    def weigh_step(self, index: int) -> None:
        # A weighted mean divides by the weights of its own images. Each batch must divide by those of the
        # whole step, or the result would depend on how the step's images are divided into batches.
        for weights, mean in self._weighted_terms:
            labels = self._images.labels[torch.from_numpy(self._order.images_of(index))]
            mean.copy_(hardware.upload(weights[labels].mean(), mean.device))

    def begin_step(self) -> None:
        if self._buffers:
            self._buffers.remember()

    def inputs(self, batch: Batch, images: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's normalised `images` and its labels, erased and mixed."""
        labels = batch.labels if self._soft_labels is None else self._soft_labels[batch.request.indices]
        return self.augment(images, hardware.upload(labels, images.device), batch.request.seed)

    def features_for(self, batch: Batch, device: torch.device) -> Tensor | None:
        """The teacher's, if the student learns from them."""
        return hardware.upload(self.match.table[batch.request.indices], device) if self.match else None

    def __call__(
        self, logits: Tensor, images: Tensor, labels: Tensor, features: Tensor | None = None
    ) -> Tensor:
        with amp.auto_cast(self.policy):
            loss = self.loss(logits, labels)
        if self.match and features is not None:
            loss = loss + self.match(features)
        return self.teacher.blend(loss, logits, images) if self.teacher else loss

    @torch.no_grad()
    def end_step(self, skipped: Tensor) -> None:
        """A loss's running figures go back to what they were, if the step was skipped."""
        if self._buffers:
            self._buffers.end_step(skipped)


def build_loss(config: LossConfig, classes: int, labels: Tensor | None = None) -> nn.Module:
    """`labels` are those of a whole split, for a loss that weighs each by its rarity."""
    return _added([(term.weight, term.build(classes, labels)) for term in loss_terms(config)])


def loss_for(config: LossConfig, classes: int, images: Images | None, saved: Checkpoint | None) -> nn.Module:
    """The loss for a split, with what it had learnt in a `saved` run of the same loss."""
    loss = build_loss(config, classes, images.labels if images and config.needs_labels else None)
    stored = saved.tensors.get("loss", {}) if saved else {}
    learnt = {name: value for name, value in stored.items() if not name.startswith(f"{LAYER}.")}
    if saved and learnt and _kinds(config) == _kinds(saved.config.loss):
        try:
            loss.load_state_dict(learnt)
        except RuntimeError as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"loss: it no longer fits its parameters in {saved.path}: {reason}") from None
    return loss


def for_another_split(config: LossConfig, loss: nn.Module, classes: int, images: Images) -> nn.Module:
    """Terms that follow a split's labels are built anew. The others are shared, with what they learn."""
    if not config.needs_labels:
        return loss
    terms = zip(loss_terms(config), terms_of(loss), strict=True)
    return _added(
        [(t.weight, t.build(classes, images.labels) if t.needs_labels else built) for t, built in terms]
    )


def terms_of(loss: nn.Module) -> list[nn.Module]:
    return list(loss.terms) if isinstance(loss, losses.WeightedSum) else [loss]


def _added(terms: list[tuple[float, nn.Module]]) -> nn.Module:
    return terms[0][1] if [weight for weight, _ in terms] == [1] else losses.WeightedSum(terms)


def _kinds(config: LossConfig) -> list[str]:
    return [term._target_ if isinstance(term, Target) else term.name for term in loss_terms(config)]
