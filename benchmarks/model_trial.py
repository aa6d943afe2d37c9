"""Puts a small member of each library's families through the trial of a model, and through a checkpoint.

The reloaded model must then agree with one that its library builds, on the same weights.
"""

import argparse
import contextlib
import logging
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
import torchvision
from torch import nn

from trainer import optim
from trainer.config.data import Digits
from trainer.config.losses import CrossEntropyLoss
from trainer.config.model import LibraryModel, ModelConfig, TransformersModel
from trainer.config.optimizers import AdamW
from trainer.config.schedules import Cosine
from trainer.config.schema import parse
from trainer.config.train import TrainConfig
from trainer.data.transforms.pipeline import Preprocessing
from trainer.models.classifier import Classifier
from trainer.models.factory import logits_of
from trainer.models.paddleclas import catalogue
from trainer.models.trial import try_model
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError, first_line

CLASSES = [str(index) for index in range(10)]
SIZES = (64, 224, 240, 256, 384)  # A model gets the first that it takes.
MOST_PARAMETERS = 100e6  # A larger model of timm's is left out.
# How names tell a small model, from the smallest.
SMALL = r"""atto|zepto femto pico nano xxs|xx_small tiny|_ti|_t\d*$ xs|x_small small|_s\d*$
    [a-z_]0$|050|18|_s""".split()
# Their modules hold architectures that differ too much for one to stand for all.
MORE_OF_TIMM = """fbnetc_100 mnasnet_050 tf_efficientnet_b0 efficientnet_cc_b0_4e mixnet_s lambda_resnet26t
    halonet26t botnet26t_256 gcresnext26ts regnetz_b16 mobileone_s0 repvgg_a0 coatnet_nano_rw_224 nf_regnet_b0
    resnetv2_50d_evos resnetv2_50d_frn resnetblur18 deit_tiny_distilled_patch16_224 efficientnet_b1_pruned
    convnextv2_atto gmlp_ti16_224 swinv2_cr_tiny_224 mobilevitv2_050 mobilenetv4_hybrid_medium
    legacy_seresnet18""".split()
TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3
    maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d
    shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32""".split()

NOT_OF_TRANSFORMERS = ("timm_wrapper", "shieldgemma2")  # timm's models, and a language model


def entries() -> Iterator[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    def smallness(name: str) -> int:
        return next((rank for rank, word in enumerate(SMALL) if re.search(word, name)), len(SMALL))

    of_timm = [min(timm.list_models(module=module), key=smallness) for module in timm.list_modules()]
    yield from (f"timm/{name}" for name in dict.fromkeys([*of_timm, *MORE_OF_TIMM]))
    yield from (f"torchvision/{name}" for name in TORCHVISION)
    kinds = MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES
    yield from (f"transformers/{kind}" for kind in kinds if kind not in NOT_OF_TRANSFORMERS)
    rows = catalogue.rows()
    for family in catalogue.families():
        members = [name for name in rows if rows[name].family == family]
        yield f"paddleclas/{min(members, key=lambda name: rows[name].parameters)}"


def config_of(source: Any, name: str, scratch: Path) -> ModelConfig:
    if source != "transformers":
        # Nothing is downloaded, but the architecture is then that of the published weights.
        return LibraryModel(source=source, name=name, pretrained=source == "timm")
    from transformers import AutoConfig

    settings = AutoConfig.for_model(name)
    for part in filter(None, (settings, *(getattr(settings, key) for key in settings.sub_configs))):
        has_stages = {"depths", "num_block_repeats", "stage_names"} & set(vars(part))
        if "num_hidden_layers" in vars(part) and not has_stages:
            part.num_hidden_layers = 2
    settings.save_pretrained(scratch / name)
    return TransformersModel(name=str(scratch / name), pretrained=False)


def built(config: ModelConfig) -> Classifier:
    """At the smallest size that works, or else the last refusal is raised."""

    def at(side: int) -> Classifier:
        return Classifier.build(
            config.for_published_weights(), CLASSES, Preprocessing(3, (side, side), (0.5,) * 3, (0.25,) * 3)
        )

    for side in SIZES[:-1]:
        with contextlib.suppress(UserError):
            return at(side)
    return at(SIZES[-1])


def libraries_own(config: ModelConfig, size: tuple[int, int]) -> nn.Module | None:
    """The model as its library's users build it. PaddleClas's own needs Paddle, so there is none."""
    if isinstance(config, TransformersModel):
        from transformers import AutoConfig, AutoModelForImageClassification

        settings = AutoConfig.from_pretrained(config.name, num_labels=len(CLASSES), architectures=[])
        return AutoModelForImageClassification.from_config(settings)
    options: dict[str, Any] = {"num_classes": len(CLASSES)}
    if config.source == "timm":
        if (card := timm.get_pretrained_cfg(config.title)) and card.fixed_input_size:
            options["img_size"] = size[0]
        with mock.patch("timm.models._builder.load_pretrained"):
            return timm.create_model(config.title, pretrained=True, **options)
    if config.source == "torchvision":
        without_aux = {"aux_logits": False, "init_weights": False}
        special: dict[str, Any] = {"googlenet": without_aux, "inception_v3": without_aux}
        special |= {"vit_b_32": {"image_size": size[0]}, "maxvit_t": {"input_size": size}}
        return torchvision.models.get_model(config.title, **options, **special.get(config.title, {}))
    return None


@torch.no_grad()
def as_if_trained(classifier: Classifier, pixels: torch.Tensor) -> None:
    """Weights of zeros, or fresh norm statistics, would hide a difference."""
    for param in classifier.model.parameters():
        if param.numel() and param.abs().max() <= 1e-3:
            param.normal_(std=0.1)
    for norm in classifier.model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.momentum = 0.9
    classifier.model.train()
    classifier(pixels)
    classifier.model.eval()


@torch.no_grad()
def reloading_error(classifier: Classifier, config: ModelConfig, scratch: Path) -> float:
    """How far the reloaded model is from the library's, as a share of the largest output."""
    wanted = classifier.preprocessing
    pixels = torch.randint(256, classifier.blank_pixels().shape, dtype=torch.uint8)
    as_if_trained(classifier, pixels)
    expected = [classifier(pixels)]
    if theirs := libraries_own(config, wanted.size):
        theirs.load_state_dict(classifier.model.state_dict())
        resamples = getattr(classifier.model, "resamples_on_request", False)
        options = {"interpolate_pos_encoding": True} if resamples else {}
        expected.append(logits_of(theirs.eval()(classifier.normalize(pixels), **options)))
    parts = {"data": Digits(), "loss": CrossEntropyLoss(), "optimizer": AdamW(lr=1), "schedule": Cosine()}
    run = parse(TrainConfig, {"model": config.settled(classifier.model), **parts})
    path, tensors = scratch / "model.safetensors", {"model": optim.fp32_state_dict(classifier.model)}
    Checkpoint(run, CLASSES, wanted, {}, tensors).save(path)
    found = open_run(path, "checkpoint").classifier(torch.device("cpu"))(pixels)
    return max(float((found - each).abs().max() / each.abs().max()) for each in expected)


def is_too_large(source: str, name: str) -> bool:
    if source != "timm":
        return False
    with torch.device("meta"):
        return sum(each.numel() for each in timm.create_model(name).parameters()) > MOST_PARAMETERS


def check(entry: str, scratch: Path) -> tuple[float | None, str]:
    """The trial's processor time, or None if the model is left out, and a line about the model."""
    torch.manual_seed(0)
    source, name = entry.split("/")
    if is_too_large(source, name):
        return None, "left out for its size"
    config = config_of(source, name, scratch)
    try:
        classifier = built(config)
    except UserError as error:
        return None, f"does not train here: {first_line(error)}"
    started, problems = time.process_time(), []
    try:
        try_model(classifier, config.settled(classifier.model), CrossEntropyLoss(), multilabel=False)
    except UserError as error:
        problems.append(f"REFUSED {first_line(error)}")
    seconds = time.process_time() - started
    try:
        if not (difference := reloading_error(classifier, config, scratch)) <= 1e-4:
            problems.append(f"DIFFERS by {difference:.1e} once reloaded")
    except Exception as error:
        problems.append(f"FAILS to reload: {first_line(error)}")
    return seconds, f"{classifier.preprocessing.size[0]:4} px {seconds:5.1f} s  {' '.join(problems) or 'ok'}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="such as timm/resnet18 or transformers/vit")
    logging.disable(logging.WARNING)
    costs, failures = [], 0
    for entry in parser.parse_args().models or entries():
        with tempfile.TemporaryDirectory() as scratch:
            seconds, line = check(entry, Path(scratch))
        print(f"{entry:50}{line}", flush=True)
        if seconds is not None:
            costs.append(seconds)
            failures += not line.endswith("ok")
    print(f"{len(costs) - failures} of {len(costs)} models pass.")
    print(f"The trial takes {statistics.median(costs):.1f} s at the median, and {max(costs):.1f} s at most.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
