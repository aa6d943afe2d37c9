"""Converts the DataLoader section."""

import dataclasses
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from trainer.config.schema import Count, Natural
from trainer.models.paddleclas.catalogue import IMAGENET, statistics
from trainer.paddleclas.draft import Draft
from trainer.paddleclas.ledger import Section
from trainer.paddleclas.mixing import convert_mix
from trainer.paddleclas.models import Model, takes_one_size
from trainer.paddleclas.transforms import Chain, Size, convert_chain

_LIST_DATASETS = ("ImageNetDataset", "MultiScaleDataset", "MultiLabelDataset")


@dataclass
class _Split:
    root: PurePosixPath
    list_file: PurePosixPath
    multilabel: bool
    delimiter: str | None
    chain: Chain


def convert_loaders(section: Section, model: Model, draft: Draft) -> Chain:
    """Write the data section, and return the transforms of evaluation."""
    loader = section.child("Train", required=True)
    dataset = loader.child("dataset", required=True)
    sizes = _sampler(loader.child("sampler", required=True), draft)
    resized = sizes[0] if sizes and dataset.values.get("name") == "MultiScaleDataset" else None
    train = _split(dataset, training=True, multi_scale=resized)
    draft.choose("data", "list")
    draft.set("data", root=str(train.root), train_list=_below(train.root, train.list_file))
    val = _evaluation(section, train, draft)
    draft.set("data", multilabel=train.multilabel, delimiter=train.delimiter)
    if not train.multilabel:
        draft.set("data", num_classes=model.classes)

    sizes = sizes or [train.chain.size or val.size]
    size = val.size or train.chain.size or sizes[0]
    if size is None:
        size = (224, 224)
        dataset.approximate(None, "no transform sets a size, so images are resized to 224 pixels")
    elif sizes != [size] and takes_one_size(model):
        size = train.chain.size or size
        dataset.approximate(None, f"{model.name} takes one size, so {_written(size)} is used throughout")
    elif sizes != [size]:
        draft.set("data", multi_scale=[_written(each or size) for each in sizes])
    if size != (224, 224):
        draft.set("data", image_size=_written(size))
    # Weights bring their architecture's usual mean and std, unless the config has its own.
    usual = statistics(model.name) if model.source == "paddleclas" else IMAGENET
    if model.weights and train.chain.bgr:
        dataset.approximate(None, "the weights expect BGR, so they score poorly until they are fine-tuned")
    if not (train.chain.mean, train.chain.std) == usual == IMAGENET:
        draft.set("data", mean=train.chain.mean, std=train.chain.std)
    draft.set("data", train_transforms=_listed(train.chain), eval_transforms=_listed(val))
    draft.set("data", mix=convert_mix(dataset))

    workers = loader.child("loader")
    draft.set("data", workers=workers.get("num_workers", Natural))
    workers.leave_rest("it tunes Paddle's loader")
    return val


def _split(dataset: Section, training: bool, multi_scale: Size | None = None) -> _Split:
    name = dataset.need("name", str, "ImageNetDataset")
    chain = convert_chain(dataset, "transform_ops", training, multi_scale)
    if name not in _LIST_DATASETS:
        note = f"{name} has no counterpart. There are {', '.join(_LIST_DATASETS)}"
        dataset.refuse(None, note, cause=f"the data set {name}")
    if dataset.get("relabel", bool, False):
        dataset.refuse("relabel", "labels are used as the list has them. Number its classes from 0")
    dataset.no_effect("label_ratio", "a loss that needs the shares of the labels takes them from the list")
    delimiter = dataset.get("delimiter", str, " ")
    return _Split(
        PurePosixPath(dataset.need("image_root", str, ".")),
        PurePosixPath(dataset.need("cls_label_path", str, "train_list.txt")),
        name == "MultiLabelDataset",
        None if delimiter in (" ", "\t", "\\t", "") else delimiter,
        chain,
    )


def _evaluation(section: Section, train: _Split, draft: Draft) -> Chain:
    loader = section.child("Eval")
    if not loader:
        section.approximate("Eval", "there is none, so a tenth of the training list is held out to evaluate")
        return Chain(size=train.chain.size)
    if "dataset" not in loader and {"Query", "Gallery"} & set(loader.values):
        loader.refuse(None, "a query and a gallery are for retrieval", cause="a retrieval evaluation")
        return Chain()
    dataset = loader.child("dataset", required=True)
    val = _split(dataset, training=False)
    draft.set("data", val_list=_below(train.root, val.list_file))
    if val.root != train.root:
        draft.set("data", val_root=str(val.root))
    if val.multilabel != train.multilabel:
        dataset.refuse("name", "both data sets must be multi-label, or neither")
    if val.delimiter != train.delimiter:
        dataset.refuse("delimiter", "both lists must have the same delimiter")
    if (val.chain.mean, val.chain.std) != (train.chain.mean, train.chain.std):
        dataset.approximate(None, "evaluation normalises with the mean and std of training, not its own")
    dataset.no_effect("batch_transform_ops", "evaluation mixes no images")
    sampler = loader.child("sampler")
    if (size := sampler.get("batch_size", Count)) != _batch_size(section.child("Train").child("sampler")):
        draft.set("eval", batch_size=size)
    sampler.leave_rest("evaluation takes each image once")
    loader.no_effect("loader", "evaluation uses the workers of training")
    return val.chain


def _batch_size(sampler: Section) -> int:
    key = "first_bs" if sampler.values.get("name") == "MultiScaleSampler" else "batch_size"
    return sampler.need(key, Count, 1)


def _sampler(sampler: Section, draft: Draft) -> list[Size | None]:
    """Write the batch size, and return the image sizes that a multi-scale sampler draws from."""
    name = sampler.get("name", str, "DistributedBatchSampler")
    draft.set("train", batch_size=_batch_size(sampler), drop_last=sampler.get("drop_last", bool, False))
    if not (sampler.get("shuffle", bool, True) and sampler.get("is_training", bool, True)):
        sampler.approximate(None, "training images are always shuffled")
    if name == "MultiScaleSampler":
        sampler.no_effect("seed", "the run's seed orders the images")
        scales = sampler.need("scales", tuple[Count | tuple[Count, Count], ...], ())
        factor = sampler.get("divided_factor", Count, 32)
        pairs = [(scale, scale) if isinstance(scale, int) else scale for scale in scales]
        if any(side < factor for pair in pairs for side in pair):
            sampler.refuse_value("scales", f"each must be at least divided_factor, {factor}")
            return []
        return [(height // factor * factor, width // factor * factor) for width, height in pairs]
    if name not in ("DistributedBatchSampler", "BatchSampler"):
        note = f"the sampler {name} has no counterpart; an epoch here holds each image once, in random order"
        sampler.refuse(None, note, cause=f"the sampler {name}")
    return []


def _below(root: PurePosixPath, path: PurePosixPath) -> str:
    """The path of a list, relative to the root if it lies there, so that data.root=... moves it too."""
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _written(size: Size) -> int | list[int]:
    return size[0] if size[0] == size[1] else list(size)


def _listed(chain: Chain) -> list[dict[str, Any]]:
    return [
        {
            field.name: getattr(step, field.name)
            for field in dataclasses.fields(step)
            if field.name in ("name", "fraction") or getattr(step, field.name) != field.default
        }
        for step in chain.steps
    ]
