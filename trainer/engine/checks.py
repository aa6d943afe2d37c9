"""The checks that need neither the data nor the model. They run first, so that a mistake shows at once."""

import torch

from trainer.config.model import LibraryModel, ModelConfig, TransformersModel
from trainer.config.optimizers import OptimizerConfig
from trainer.config.registry import Target, within
from trainer.config.train import TrainConfig
from trainer.data import unlabelled
from trainer.data.transforms.pipeline import Preprocessing
from trainer.distributed.strategies import require_supported
from trainer.models import hugging_face, pretrained
from trainer.models.classifier import preprocessing_for
from trainer.models.factory import require_known
from trainer.optim.building import require_steppable
from trainer.runs.opening import open_run


def check(config: TrainConfig, device: torch.device, ranks: int, resuming: bool) -> None:
    if ranks > 1:
        require_supported(config.distributed, device)
    for section in within(config, Target):
        section.check_target()
    check_model(config.model, "model", needs_weights=not resuming)
    if config.distill.model:
        check_model(config.distill.model, "distill.model", needs_weights=True)
    if config.distill.checkpoint:
        open_run(config.distill.checkpoint, "distill.checkpoint", sections=())
    if (folder := config.distill.unlabelled) is not None:
        unlabelled.require_folder(folder, "distill.unlabelled")
    if channels := config.data.stated_channels:  # A mean or a std of another length is refused.
        preprocessing_for(config.data, Preprocessing(channels, (1, 1), (0.0,), (1.0,)))
    check_optimizer(config.optimizer, device, ranks > 1 and config.distributed.strategy != "ddp")


def check_optimizer(config: OptimizerConfig, device: torch.device, sharded: bool) -> None:
    if config.can_be_tried:
        trial = config.build([{"params": [torch.zeros(2, 2, device=device, requires_grad=True)]}])
        require_steppable(config, trial, sharded)


def check_model(config: ModelConfig, key: str, needs_weights: bool) -> None:
    if isinstance(config, LibraryModel):
        require_known(config, key)
    if isinstance(config, TransformersModel) and needs_weights:
        hugging_face.definition_of(config, key)
    if needs_weights:
        pretrained.require_source(config, f"{key}.pretrained")
