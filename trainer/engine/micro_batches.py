"""How far a run's batches can be divided, and what a user should know about that."""

from trainer.engine.norm_statistics import BATCH_NORMS
from trainer.engine.training import Training


def _trains_batch_norm(training: Training) -> bool:
    step = training.step
    layers = step.replica.model.modules()
    return any(isinstance(layer, BATCH_NORMS) and layer not in step.frozen_norms for layer in layers)


def halved(training: Training) -> int:
    """The next smaller micro-batch. Batch norm needs two images."""
    fewest = 2 if _trains_batch_norm(training) else 1
    return max(fewest, -(-training.config.train.images_per_pass // 2))


def describe_parts(training: Training) -> str:
    """What a micro-batch below the batch size means for this run."""
    loop = training.config.train
    parts = (
        f"Each batch of {loop.batch_size} images is taken in parts of {loop.images_per_pass}, "
        "whose gradients add up."
    )
    if _trains_batch_norm(training):
        return f"{parts} Batch norm now takes its statistics from fewer images, which can lower the score."
    return parts


def advice(training: Training) -> str:
    """What a user can do about a training step that ran out of memory, and was not healed."""
    if training.step.is_updating:
        return "The optimizer's state does not fit. Take a smaller model, or freeze layers with model.freeze."
    images, smaller = training.config.train.images_per_pass, halved(training)
    if smaller < images:
        return f"Lower train.batch_size, or keep the batch and take it in parts: train.micro_batch={smaller}"
    return (
        f"Not even {images} image(s) at a time fit. Lower data.image_size, take a smaller model, or set "
        "train.activation_checkpointing=true."
    )
