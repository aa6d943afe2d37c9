"""The families that PaddleClas scales by rules of its own. Each is a library model, given other widths."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from timm.layers import make_divisible, to_2tuple
from torch import nn

from trainer.models.paddleclas.layers import ShrinkingDropout, SteepGate

_SHUFFLE_WIDTHS = {0.25: (24, 48, 96, 512), 0.33: (32, 64, 128, 512)}


def _scale_of(name: str) -> float:
    found = re.search(r"_x(\d+)_(\d+)$", name)
    return float(f"{found[1]}.{found[2]}") if found else 1.0


def resize(conv: nn.Conv2d, inputs: int, outputs: int, groups: int = 1) -> None:
    fresh = nn.Conv2d(inputs, outputs, conv.kernel_size, groups=groups, bias=conv.bias is not None)  # type: ignore[arg-type]
    nn.init.kaiming_normal_(fresh.weight)
    if fresh.bias is not None:
        nn.init.zeros_(fresh.bias)
    conv.in_channels, conv.out_channels, conv.groups = inputs, outputs, groups
    conv.weight, conv.bias = fresh.weight, fresh.bias


def _rewiden(model: Any, width: Callable[[int], int]) -> None:
    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            inputs = module.in_channels if module is stem else width(module.in_channels)
            resize(module, inputs, width(module.out_channels), inputs if module.groups > 1 else 1)
        elif isinstance(module, nn.BatchNorm2d):
            norm = nn.BatchNorm2d(width(module.num_features))
            for name in ("num_features", "weight", "bias", "running_mean", "running_var"):
                setattr(module, name, getattr(norm, name))
    model.classifier = nn.Linear(width(model.classifier.in_features), model.classifier.out_features)
    model.num_features, model.head_hidden_size = width(model.num_features), model.classifier.in_features


def _expand_first_block(model: Any, activation: type[nn.Module]) -> None:
    """PaddleClas starts every block with a 1x1 convolution, even a block that does not widen its input."""
    old, inverted_residual = model.blocks[0][0], type(model.blocks[1][0])
    depthwise = old.conv_dw
    block = inverted_residual(
        depthwise.in_channels, old.conv_pw.out_channels, stride=depthwise.stride[0], act_layer=activation
    )
    block.se = old.se
    model.blocks[0][0] = block


def _squeeze_to_a_quarter(model: Any) -> None:
    for block in (block for stage in model.blocks for block in stage):
        if hasattr(getattr(block, "se", None), "conv_reduce"):
            channels = block.conv_dw.out_channels
            resize(block.se.conv_reduce, channels, channels // 4)
            resize(block.se.conv_expand, channels // 4, channels)


def _with_wide_head(model: Any, scale: float, class_expand: int, dropout_prob: float | None) -> None:
    hidden, model.conv_head.bias = model.conv_head.out_channels, None
    _rewiden(model, lambda width: class_expand if width == hidden else make_divisible(width * scale))
    _squeeze_to_a_quarter(model)
    if dropout_prob:
        model.flatten = nn.Sequential(model.flatten, ShrinkingDropout(dropout_prob))


def mobilenet_v1(model: Any, name: str) -> None:
    _rewiden(model, lambda width: int(width * _scale_of(name)))


def mobilenet_v2(model: Any, name: str) -> None:
    scale, last = _scale_of(name), model.num_features
    _expand_first_block(model, nn.ReLU6)
    _rewiden(model, lambda width: int(width * (max(scale, 1) if width == last else scale)))


def mobilenet_v3(model: Any, name: str, class_expand: int = 1280, dropout_prob: float | None = 0.2) -> None:
    _expand_first_block(model, nn.ReLU)
    _with_wide_head(model, _scale_of(name), class_expand, dropout_prob)
    for block in (block for stage in model.blocks[:-1] for block in stage):
        # Rounding makes some neighbouring widths equal, which gives their block a shortcut.
        same_width = block.conv_pw.in_channels == block.conv_pwl.out_channels
        block.has_skip = same_width and block.conv_dw.stride == (1, 1)
        if hasattr(block.se, "gate"):
            block.se.gate = SteepGate()


def pp_lcnet(
    model: Any,
    name: str,
    class_expand: int = 1280,
    dropout_prob: float = 0.2,
    stride_list: Sequence[Any] = (2,) * 5,
    use_last_conv: bool = True,
) -> None:
    _with_wide_head(model, _scale_of(name), class_expand, dropout_prob if use_last_conv else None)
    strided = [each for each in model.modules() if isinstance(each, nn.Conv2d) and each.stride != (1, 1)]
    if len(stride_list) != len(strided):
        raise ValueError(f"stride_list needs {len(strided)} strides")
    for conv, stride in zip(strided, stride_list, strict=True):
        conv.stride = to_2tuple(stride)
    if not use_last_conv:
        model.conv_head, model.act2, model.head_hidden_size = nn.Identity(), nn.Identity(), model.num_features
        model.classifier = nn.Linear(model.num_features, model.classifier.out_features)


def shufflenet_v2(model: Any, name: str) -> None:
    if widths := _SHUFFLE_WIDTHS.get(_scale_of(name)):
        narrow = type(model)([4, 8, 4], [24, *widths], model.fc.out_features)
        for part in ("stage2", "stage3", "stage4", "conv5", "fc"):
            setattr(model, part, getattr(narrow, part))
    if name.endswith("swish"):
        for path in [path for path, module in model.named_modules() if isinstance(module, nn.ReLU)]:
            model.set_submodule(path, nn.SiLU())
