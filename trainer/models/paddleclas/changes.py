"""The functions that change a family's timm or torchvision model, in place, into PaddleClas's.

Each takes the model and PaddleClas's name for it. Any further arguments come from `model.args`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from timm.layers import Conv2dSame
from torch import nn

from trainer.models.paddleclas import widths
from trainer.models.paddleclas.catalogue import rows
from trainer.models.paddleclas.layers import LopsidedConv2d, PaddedSwinBlock, ShrinkingDropout

T = TypeVar("T")


def _each(model: nn.Module, kind: type[T]) -> list[tuple[str, T]]:
    return [(path, module) for path, module in model.named_modules() if isinstance(module, kind)]


def _shrinking_dropout(model: Any, name: str) -> None:
    for path, dropout in _each(model, nn.Dropout):
        if dropout.p:
            model.set_submodule(path, ShrinkingDropout(dropout.p))


def _no_conv_biases(model: Any, name: str) -> None:
    for _, conv in _each(model, nn.Conv2d):
        conv.bias = None


def _small_epsilon(model: Any, name: str) -> None:
    for _, norm in _each(model, nn.BatchNorm2d):
        norm.eps = 1e-5


def _basic_resnet(model: Any, name: str, use_first_short_conv: bool = True) -> None:
    if use_first_short_conv:
        model.layer1[0].downsample = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64))


def _senet(model: Any, name: str) -> None:
    if not hasattr(model.layer1[0], "conv3"):
        _basic_resnet(model, name)
        for block in model.layer1:
            widths.resize(block.se.fc1, 64, 4)
            widths.resize(block.se.fc2, 4, 64)


def _repvgg(model: Any, name: str) -> None:
    if name.endswith("g2"):
        for _, conv in _each(model, nn.Conv2d):
            if conv.groups > 1:
                widths.resize(conv, conv.in_channels, conv.out_channels, groups=2)


def _inception(model: Any, name: str) -> None:
    _small_epsilon(model, name)
    _shrinking_dropout(model, name)


def _vgg(model: Any, name: str) -> None:
    _no_conv_biases(model, name)
    _shrinking_dropout(model, name)


def _squeezenet(model: Any, name: str) -> None:
    _shrinking_dropout(model, name)
    for _, pool in _each(model, nn.MaxPool2d):
        pool.ceil_mode = False
    if name.endswith("1_1"):
        model.features[0].padding = (1, 1)


def _efficientnet(model: Any, name: str) -> None:
    """PaddleClas pads as TensorFlow would at the architecture's own image size, whatever size it gets."""
    side = rows()[name].size
    for path, old in _each(model, Conv2dSame):
        total = old.kernel_size[0] - (side % 2 or 2)
        kind = LopsidedConv2d if total % 2 else nn.Conv2d
        conv = kind(old.in_channels, old.out_channels, old.kernel_size[0], 2, total // 2, groups=old.groups)
        conv.weight, conv.bias = old.weight, old.bias
        model.set_submodule(path, conv)
        side = -(-side // 2)


def _scale_by_all_heads(model: Any, name: str) -> None:
    """PaddleClas scales these attention scores by the width of all heads together, not of one head."""
    for attention in model.modules():
        if hasattr(attention, "fused_attn"):
            attention.scale *= attention.num_heads**-0.5
            attention.fused_attn = False  # Fused attention would ignore the scale.


def _vit(model: Any, name: str) -> None:
    if name == "ViT_small_patch16_224":
        _scale_by_all_heads(model, name)
        for _, norm in _each(model, nn.LayerNorm):
            norm.eps = 1e-5


def _swin(model: Any, name: str) -> None:
    for block in (block for stage in model.layers for block in stage.blocks):
        block.__class__ = PaddedSwinBlock


def _fasternet(model: Any, name: str) -> None:
    # PaddleClas gives this norm torch's default of 0.1, which in Paddle is the share of the old statistics.
    model.patch_embed.norm.momentum = 0.9


CHANGES: dict[str, Callable[..., None]] = {
    "BasicResNet": _basic_resnet,
    "SENet": _senet,
    "RepVGG": _repvgg,
    "DPN": _small_epsilon,
    "HRNet": _no_conv_biases,
    "InceptionV3": _inception,
    "AlexNet": _shrinking_dropout,
    "SqueezeNet": _squeezenet,
    "VGG": _vgg,
    "EfficientNet": _efficientnet,
    "EfficientNetV2": _efficientnet,
    "MobileNetV1": widths.mobilenet_v1,
    "MobileNetV2": widths.mobilenet_v2,
    "MobileNetV3": widths.mobilenet_v3,
    "MobileNetV4": _scale_by_all_heads,
    "PPLCNet": widths.pp_lcnet,
    "ShuffleNetV2": widths.shufflenet_v2,
    "PPHGNet": _shrinking_dropout,
    "PPHGNetV2": _shrinking_dropout,
    "AffinePPHGNetV2": _shrinking_dropout,
    "FasterNet": _fasternet,
    "ViT": _vit,
    "Swin": _swin,
}
# Arguments of the library's constructor that only the exact model needs.
ARGS: dict[str, dict[str, Any]] = {"Swin": {"always_partition": True}}
