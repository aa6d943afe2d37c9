"""What the further keys of a PaddleClas Arch section mean for each family's counterpart."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from trainer.models.paddleclas.catalogue import rows
from trainer.runtime.errors import suggest


@dataclass(frozen=True)
class Option:
    fate: Literal["converted", "approximated", "no_effect", "refused"]
    note: str = ""
    args: dict[str, Any] = field(default_factory=dict)
    lr_multipliers: tuple[tuple[str, float], ...] = ()  # (glob, factor); the last one that matches wins


Rule = Callable[[Any], Option]


class _Refusal(Exception):
    pass


def translate_option(architecture: str, key: str, value: Any) -> Option:
    """What becomes of one further key of the Arch section. The option's args replace the counterpart's."""
    return _apply(_EVERY_FAMILY | _RULES.get(_family(architecture), {}), architecture, key, value)


def parameter_name_parts(architecture: str, word: str) -> tuple[str, ...]:
    """The substrings of the counterpart's parameter names that one word of no_weight_decay_name means."""
    return RENAMED_PARAMETERS.get(_family(architecture), {}).get(word, (word,))


def _family(architecture: str) -> str:
    return rows()[architecture].family if architecture in rows() else ""


def _apply(rules: Mapping[str, Rule], owner: str, key: str, value: Any) -> Option:
    if key not in rules:
        return Option(
            "refused", f"No counterpart is known for this key of {owner}.{suggest(str(key), rules)}"
        )
    try:
        return rules[key](value)
    except _Refusal as refusal:
        return Option("refused", str(refusal))


def _number(value: Any, below: float = math.inf) -> float:
    """The value as a number from 0 up to `below`. Text is accepted, because YAML reads 1e-6 as text."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < below:
        limit = f" and below {below:g}" if below < math.inf else ""
        raise _Refusal(f"Expected a number of at least 0{limit}, got {value!r}.")
    return number


def _passed_as(*arguments: str, unless: float | None = None, below: float = math.inf) -> Rule:
    """A rule that passes a number on. `unless` is the counterpart's default, which is not written out."""

    def rule(value: Any) -> Option:
        number = _number(value, below)
        return Option("converted", args={} if number == unless else dict.fromkeys(arguments, number))

    return rule


def _rate(*arguments: str, unless: float | None = None) -> Rule:
    return _passed_as(*arguments, unless=unless, below=1)


def _only(*accepted: Any, because: str) -> Rule:
    def rule(value: Any) -> Option:
        if (list(value) if isinstance(value, tuple) else value) not in accepted:
            raise _Refusal(f"{value!r} has no counterpart: {because}.")
        return Option("converted")

    return rule


def _no_effect(note: str) -> Rule:
    return lambda _: Option("no_effect", note)


def _stage_multipliers(*stages: str, affine: float | None = None) -> Rule:
    """A stage is one or more globs. `affine` is the further factor on its learnable affine blocks."""

    def rule(value: Any) -> Option:
        if not isinstance(value, list | tuple) or len(value) != len(stages):
            raise _Refusal(
                f"Expected a list of {len(stages)} factors, the first for the stem, got {value!r}."
            )
        pairs = [
            (glob, factor)
            for stage, factor in zip(stages, map(_number, value), strict=True)
            for glob in stage.split()
            if factor != 1
        ]
        if affine is not None:
            pairs += [(f"{glob}.*.lab", factor * affine) for glob, factor in pairs]
        return Option("converted", lr_multipliers=tuple(pairs))

    return rule


def _switch(argument: str) -> Rule:
    """A rule for a key that can turn off a layer which the model has by default."""

    def rule(value: Any) -> Option:
        if not isinstance(value, bool):
            raise _Refusal(f"Expected true or false, got {value!r}.")
        return Option("converted", args={} if value else {argument: False})

    return rule


def _strides(value: Any) -> Option:
    def is_stride(each: Any) -> bool:
        sides = each if isinstance(each, list) and len(each) == 2 else [each]
        return all(type(side) is int and side > 0 for side in sides)

    if not (isinstance(value, list) and len(value) == 5 and all(map(is_stride, value))):
        raise _Refusal(f"Expected 5 strides, each a whole number or [down, across], got {value!r}.")
    return Option("converted", args={} if value == [2] * 5 else {"stride_list": value})


def _layer_scale(value: Any) -> Option:
    if not _number(value):
        raise _Refusal("0 removes the layer scale, which timm's ConvNeXt always has.")
    return _passed_as("ls_init_value", unless=1e-6)(value)


def _swin_dropout(value: Any) -> Option:
    option = _rate("proj_drop_rate", unless=0)(value)
    if not option.args:
        return option
    return Option("approximated", "It applies in the blocks, but not to the embedded patches.", option.args)


def _head_width(argument: str, usual: int) -> Rule:
    def rule(value: Any) -> Option:
        if type(value) is not int or value < 1:
            raise _Refusal(f"Expected a whole number of at least 1, got {value!r}.")
        return Option("converted", args={} if value == usual else {argument: value})

    return rule


def _batch_norm_momentum(value: Any) -> Option:
    # Paddle's momentum is the share of the old statistics, and torch's that of the new.
    return Option("converted", args={"bn_momentum": round(1 - _number(value, below=1), 12)})


def _tinynet_depths(value: Any) -> Option:
    if value == "ceil":
        return Option("approximated", "depth_trunc: stage depths are rounded to the nearest, not up.")
    return _only("round", because="timm rounds stage depths to the nearest")(value)


def _efficientnet(padding: str, depth_rounding: Rule) -> dict[str, Rule]:
    inner = {
        "batch_norm_momentum": _batch_norm_momentum,
        "batch_norm_epsilon": _passed_as("bn_eps"),
        "dropout_rate": lambda value: _rate("drop_rate")(value or 0),
        "drop_connect_rate": lambda value: _rate("drop_path_rate")(value or 0),
        "depth_trunc": depth_rounding,
        "depth_divisor": _only(8, because="timm rounds widths to multiples of 8"),
        "min_depth": _only(None, 8, because="timm's least width is 8"),
        "num_classes": _no_effect("class_num sets the number of classes."),
    }

    def override_params(value: Any) -> Option:
        if not isinstance(value or {}, Mapping):
            raise _Refusal(f"Expected keys with values, got {value!r}.")
        options = {key: _apply(inner, "override_params", key, item) for key, item in (value or {}).items()}
        refusals = [f"{key}: {option.note}" for key, option in options.items() if option.fate == "refused"]
        if refusals:
            raise _Refusal(" ".join(refusals))
        notes = [option.note for option in options.values() if option.fate == "approximated"]
        args = {name: item for option in options.values() for name, item in option.args.items()}
        return Option("approximated" if notes else "converted", " ".join(notes), args)

    return {
        "override_params": override_params,
        "padding_type": _only(padding, because=f"the counterpart pads as {padding} does"),
        "use_se": _only(True, because="timm's blocks always squeeze and excite"),
    }


_FIXED_STRIDES = _only([2] * 5, because="timm's strides are fixed")
_FIXED_HEAD = _only(1280, because="the library fixes the width of the head")
_LAST_CONV = _only(True, because="the counterpart always has that layer")
_FUSED = _no_effect("It picks a Paddle kernel, which computes the same.")
_DROP_PATH = _rate("drop_path_rate", unless=0)
_ATTENTION_DROPOUT = _rate("attn_drop_rate", unless=0)

_EVERY_FAMILY = dict.fromkeys(
    ("return_patterns", "return_stages"), _only(None, because="the counterpart returns class scores only")
)
_RESNET = {
    "lr_mult_list": _stage_multipliers("conv1 bn1", "layer1", "layer2", "layer3", "layer4"),
    "stride_list": _FIXED_STRIDES,
    "stem_act": _only("relu", because="timm's stem uses ReLU"),
    "layer_type": _only("ConvBNLayer", because="timm's blocks hold plain convolutions"),
    "use_first_short_conv": _only(True, because="the first block's shortcut has to widen its input"),
}
_HGNET = {
    "dropout_prob": _rate("drop_rate"),
    "class_expand": _head_width("head_hidden_size", 2048),
    "use_last_conv": _LAST_CONV,
}
_HGNET_STAGES = ("stem", "stages.0", "stages.1", "stages.2", "stages.3")
# PaddleClas's drop_rate acts on the embedded patches and in every block. timm's acts in the head only.
_TRANSFORMER = {
    "drop_rate": _rate("pos_drop_rate", "proj_drop_rate", unless=0),
    "attn_drop_rate": _ATTENTION_DROPOUT,
    "drop_path_rate": _DROP_PATH,
}
_SWIN = {
    "drop_rate": _swin_dropout,
    "attn_drop_rate": _ATTENTION_DROPOUT,
    "drop_path_rate": _rate("drop_path_rate"),
    "ape": _only(False, because="timm's Swin has no absolute position embedding"),
    "use_fused_attn": _FUSED,
    "use_fused_linear": _FUSED,
}
_WIDE_HEAD = {
    "dropout_prob": _rate("dropout_prob", unless=0.2),
    "class_expand": _head_width("class_expand", 1280),
}

_RULES: dict[str, dict[str, Rule]] = {
    "ResNet": _RESNET,
    "BasicResNet": _RESNET | {"use_first_short_conv": _switch("use_first_short_conv")},
    "EfficientNet": _efficientnet("SAME", _only("ceil", because="timm rounds stage depths up")),
    "TinyNet": _efficientnet("DYNAMIC", _tinynet_depths),
    "ReXNet": {"dropout_ratio": _rate("drop_rate", unless=0.2)},
    "VGG": {"stop_grad_layers": _only(0, because="use model.freeze in its place")},
    "MobileNetV3": _WIDE_HEAD,
    "MobileNetV4": {
        "drop_rate": _no_effect("PaddleClas's MobileNetV4 ignores it."),
        "drop_path_rate": _DROP_PATH,
        "class_expand": _FIXED_HEAD,
        "use_fused_attn": _FUSED,
    },
    "PPLCNet": {
        **_WIDE_HEAD,
        # timm splits the fourth stage in two.
        "lr_mult_list": _stage_multipliers(
            "conv_stem bn1", "blocks.0", "blocks.1", "blocks.2", "blocks.3 blocks.4", "blocks.5"
        ),
        "stride_list": _strides,
        "use_last_conv": _switch("use_last_conv"),
    },
    "PPHGNet": _HGNET,
    "PPHGNetV2": _HGNET | {"lr_mult_list": _stage_multipliers(*_HGNET_STAGES)},
    "AffinePPHGNetV2": _HGNET | {"lr_mult_list": _stage_multipliers(*_HGNET_STAGES, affine=0.01)},
    "FasterNet": {"drop_path_rate": _rate("drop_path_rate")},
    "StarNet": {"drop_path_rate": _DROP_PATH, "drop_rate": _no_effect("PaddleClas's StarNet ignores it.")},
    "ConvNeXt": {
        "drop_path_rate": _DROP_PATH,
        "layer_scale_init_value": _layer_scale,
        "head_init_scale": _passed_as("head_init_scale", unless=1),
    },
    "ViT": _TRANSFORMER,
    "TNT": _TRANSFORMER,
    "Twins": _TRANSFORMER,
    "PVTV2": _TRANSFORMER | {"drop_rate": _rate("proj_drop_rate", unless=0)},
    "Swin": _SWIN,
    "SwinV2": _SWIN,
    "LeViT": {"distillation": _only(False, because="the second head would need a loss of its own")},
    "NextViT": {"attn_drop": _ATTENTION_DROPOUT},
}

RENAMED_PARAMETERS: dict[str, dict[str, tuple[str, ...]]] = {
    "ConvNeXt": {"dwconv": ("conv_dw",), "pwconv1": ("mlp.fc1",), "pwconv2": ("mlp.fc2",)},
    # PaddleClas calls a batch norm "norm" here, unless it ends an inverted residual block.
    "MobileViT": {
        "norm": ("norm", "stem.bn", "conv1_1x1.bn", "kxk.bn", "proj.bn", "fusion.bn", "final_conv.bn")
    },
}
