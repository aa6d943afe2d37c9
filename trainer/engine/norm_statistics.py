"""Takes batch norm's statistics anew from training images, while their running averages still lag.

A running average starts at a mean of 0 and a variance of 1, and moves a tenth of the way in each step.
After a few steps it is so far from the truth that good weights can score no better than chance.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from trainer.compat.torch_private import unseen_by_modes
from trainer.data.loading.batches import load_batches, without_unreadable
from trainer.data.loading.order import TrainingOrder
from trainer.data.sources import Images
from trainer.data.transforms.pipeline import Pipeline
from trainer.distributed.world import World
from trainer.engine.step import TrainingStep
from trainer.models.classifier import Classifier

IMAGES = 256  # that the statistics are taken from
_LARGEST_JOINT_BATCH = 64
_USUAL_MOMENTUM = 0.1
_SETTLED = 15  # batches times momentum, at which 3e-7 of the start is left in a running average
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclasses.dataclass
class NormStatistics:
    images: Images
    pipeline: Pipeline
    order: TrainingOrder
    world: World
    _batches: list[Tensor] = dataclasses.field(default_factory=list)

    def renew(self, classifier: Classifier, step: TrainingStep, which: str, steps: int) -> None:
        """In the `classifier` that is about to be scored, and in the `raw` or `ema` weights that it holds."""
        step.enter_training_mode()
        if not (names := _lagging(step.replica.model, steps * self.order.parts_in_a_step)):
            self._batches = []
            return
        self._batches = self._batches or self._loaded()
        # A compiled model would be compiled again for the hooks.
        with torch.compiler.set_stance("force_eager") if step.is_compiled else contextlib.nullcontext():
            fresh = self.world.gather(_taken_anew(classifier, names, self._batches))[0]
        _put(classifier.model, fresh)
        if which == "ema" and step.ema:
            for name, value in fresh.items():
                step.ema.weights[name].copy_(value)
        else:
            _put(step.replica.model, fresh)

    def _loaded(self) -> list[Tensor]:
        """The first batches of training. Every rank takes the same ones, as one process would."""
        order = self.order
        size = min(order.batch_size * order.ranks, max(order.batch_size, _LARGEST_JOINT_BATCH))
        size = min(size, order.micro_batch or size)
        alone = dataclasses.replace(order, batch_size=size, accumulate=1, rank=0, ranks=1, sizes=())
        requests = alone.requests(0, min(alone.steps_per_epoch, -(-IMAGES // size)))
        loaded = load_batches(self.images, self.pipeline, requests, 0, torch.device("cpu"), strict=False)
        return [batch.pixels for batch in map(without_unreadable, loaded)]


def _lagging(model: nn.Module, batches: int) -> list[str]:
    """The layers that still lag after that many batches. A frozen layer is not in training mode."""
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, BATCH_NORMS)
        and layer.training
        and layer.track_running_stats
        and 0 < batches * (_USUAL_MOMENTUM if layer.momentum is None else layer.momentum) < _SETTLED
    ]


@torch.no_grad()
def _taken_anew(classifier: Classifier, names: list[str], batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """New values for the buffers of the named layers, or none if a value overflows. The model is unchanged.

    The model runs in evaluation mode, so that dropout adds nothing and no rank waits for another.
    """
    layers = {classifier.model.get_submodule(name): name for name in names}
    before = {name: classifier.model.get_buffer(name).clone() for layer in names for name in _buffers(layer)}
    # For each layer and channel: the count of its inputs, their sum, and the sum of their squares.
    sums: dict[nn.Module, Tensor] = collections.defaultdict(lambda: torch.zeros((), dtype=torch.float64))

    def use_the_batch(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        with unseen_by_modes():
            values = inputs[0].float()
            variance, mean = torch.var_mean(values, [0, *range(2, values.dim())], correction=0)
            layer.get_buffer("running_mean").copy_(mean)
            layer.get_buffer("running_var").copy_(variance)
            mean, variance = mean.cpu().double(), variance.cpu().double()
            moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
            sums[layer] = sums[layer] + moments * (values.numel() // len(mean))

    hooks = [layer.register_forward_pre_hook(use_the_batch) for layer in layers]
    try:
        classifier.model.eval()
        for pixels in batches:
            classifier(pixels)
    finally:
        for hook in hooks:
            hook.remove()
        _put(classifier.model, before)
    found: dict[str, Tensor] = {}
    for layer, (count, total, squares) in sums.items():
        variance = (squares - total**2 / count).clamp(min=0) / (count - 1)
        found |= dict(zip(_buffers(layers[layer]), ((total / count).float(), variance.float()), strict=True))
    return found if all(value.isfinite().all() for value in found.values()) else {}


@torch.no_grad()
def _put(model: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    for name, value in buffers.items():
        model.get_buffer(name).copy_(value)


def _buffers(layer: str) -> tuple[str, str]:
    return f"{layer}.running_mean", f"{layer}.running_var"
