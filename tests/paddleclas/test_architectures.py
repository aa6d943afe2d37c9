import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

from benchmarks.paddleclas_models import COUNTS, build, count_problems, counterpart_of
from tests.support import ROOT
from trainer.config.patterns import select
from trainer.models.factory import logits_of
from trainer.models.paddleclas.catalogue import rows
from trainer.optim.groups import parameter_groups
from trainer.paddleclas import architecture_options
from trainer.paddleclas.architecture_options import parameter_name_parts, translate_option


def with_options(architecture, **keys):
    options = [translate_option(architecture, key, value) for key, value in keys.items()]
    assert "refused" not in [option.fate for option in options]
    return build(counterpart_of(architecture), 10, rows()[architecture].size, options)


def learning_rates(architecture, factors):
    model = with_options(architecture)
    pairs = (
        tuple(rows()[architecture].lr_multipliers.items())
        + translate_option(architecture, "lr_mult_list", factors).lr_multipliers
    )
    groups = parameter_groups(model, 1.0, lr_multipliers=dict(pairs))
    rates = {id(param): group["lr"] for group in groups for param in group["params"]}
    return {name: rates[id(param)] for name, param in model.named_parameters()}


def test_the_map_needs_no_torch():
    code = "import sys, trainer.paddleclas.architecture_options as a; a.rows(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "False"


def test_every_row_names_a_library_model_and_a_way_of_counting():
    import timm
    import torchvision

    known = {"timm": set(timm.list_models()), "torchvision": set(torchvision.models.list_models())}
    known["paddleclas"] = known["timm"] | known["torchvision"]
    assert [name for name, row in rows().items() if row.library_name not in known[row.source]] == []
    assert {row.counted for row in rows().values()} <= COUNTS.keys()


def test_every_family_with_rules_has_architectures():
    families = {row.family for row in rows().values()}
    assert architecture_options._RULES.keys() | architecture_options.RENAMED_PARAMETERS.keys() <= families


@pytest.mark.parametrize("name", ["CSWinTransformer_tiny_224", "Xception65", "resnet50"])
def test_other_networks_have_no_counterpart(name):
    assert name not in rows()


@pytest.mark.parametrize(
    "name",
    [
        "SE_ResNeXt50_vd_32x4d",
        "RepVGG_A0",
        "LeViT_128S",
        "DeiT_tiny_distilled_patch16_224",
        "MobileNetV4_conv_small",
    ],
)
def test_a_match_has_the_published_size(name):
    row = rows()[name]
    assert row.difference is None
    assert list(count_problems(row, build(counterpart_of(name), 1000, row.size))) == []


def test_the_size_check_notices_a_network_that_only_shares_the_name():
    row = rows()["LeViT_128S"]
    problems = count_problems(row, build(replace(counterpart_of("LeViT_128S"), args={}), 1000, row.size))
    assert "but 7.42 are published" in " ".join(problems)


@pytest.mark.parametrize("name", ["MobileNetV3_small_x0_35", "MobileNetV2_x0_25", "PPLCNet_x0_35"])
def test_a_counterpart_gives_class_scores_in_training(name):
    model = counterpart_of(name).build(5, 3, (32, 32)).train()
    assert logits_of(model(torch.randn(2, 3, 32, 32))).shape == (2, 5)


@pytest.mark.parametrize("name", ["MobileNetV3_small_x0_35", "PPLCNet_x1_0", "GhostNet_x0_5"])
def test_the_regularizer_skips_exactly_the_batch_norms(name):
    model = with_options(name)
    norms = [path for path, module in model.named_modules() if isinstance(module, nn.BatchNorm2d)]
    expected = {f"{path}.{kind}" for path in norms for kind in ("weight", "bias")}
    assert select(dict(model.named_parameters()), rows()[name].no_l2, "no_l2") == expected


def test_a_vits_dropout_acts_in_its_blocks_and_not_in_its_head():
    model = with_options("DeiT_tiny_patch16_224", drop_rate=0.3, drop_path_rate=0.1)
    block = model.blocks[-1]
    assert (model.pos_drop.p, block.attn.proj_drop.p, block.mlp.drop1.p) == (0.3, 0.3, 0.3)
    assert (model.head_drop.p, block.attn.attn_drop.p) == (0, 0)
    assert block.drop_path1.drop_prob == pytest.approx(0.1)


def test_override_params_replace_the_defaults_and_turn_the_momentum_round():
    overrides = {
        "batch_norm_momentum": 0.8,
        "batch_norm_epsilon": "1e-5",
        "depth_trunc": "round",
        "drop_connect_rate": 0.0,
    }
    model = with_options("TinyNet_E", override_params=overrides)
    assert (model.bn1.momentum, model.bn1.eps, model.drop_rate) == (0.2, 1e-5, 0.2)
    assert not any(hasattr(module, "drop_prob") for module in model.modules())


def test_a_number_that_yaml_reads_as_text_is_parsed():
    assert translate_option("ConvNeXt_tiny", "layer_scale_init_value", "1e-5").args == {"ls_init_value": 1e-5}


def test_stage_factors_follow_paddleclas_stages_where_timm_splits_one():
    rates = learning_rates("PPLCNet_x1_0", [0.0, 0.2, 0.3, 0.4, 0.5, 0.6])
    depthwise = [rate for name, rate in rates.items() if name.endswith("conv_dw.weight")]
    assert depthwise == [0.2] + [0.3] * 2 + [0.4] * 2 + [0.5] * 6 + [0.6] * 2
    assert (rates["conv_stem.weight"], rates["bn1.bias"]) == (0, 0)
    assert (rates["conv_head.weight"], rates["classifier.weight"]) == (1, 1)


def test_affine_blocks_learn_at_a_hundredth_of_their_stages_rate():
    rates = learning_rates("PPHGNetV2_B0", [0.5, 1, 1, 1, 1])
    assert (rates["stem.stem1.conv.weight"], rates["stem.stem1.lab.scale"]) == (0.5, 0.005)
    assert {rate for name, rate in rates.items() if name.endswith("scale") and "stem" not in name} == {0.01}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("ConvNeXt_tiny", "layer_scale_init_value", "1e-6"),
        ("ConvNeXt_tiny", "head_init_scale", 1.0),
        ("PVT_V2_B0", "drop_rate", 0.0),
        ("ResNet18", "layer_type", "ConvBNLayer"),
        ("ResNet18", "use_first_short_conv", True),
        ("ResNet50", "stride_list", (2, 2, 2, 2, 2)),
        ("ResNet50", "lr_mult_list", [1.0] * 5),
        ("PPLCNet_x1_0", "use_last_conv", True),
        ("EfficientNetB0", "override_params", None),
        ("TinyNet_A", "override_params", {"depth_trunc": "ceil"}),
        ("SwinTransformer_tiny_patch4_window7_224", "use_fused_attn", False),
    ],
)
def test_a_default_value_is_accepted_and_adds_nothing(name, key, value):
    option = translate_option(name, key, value)
    assert option.fate != "refused"
    assert (option.args, option.lr_multipliers) == ({}, ())


@pytest.mark.parametrize(
    ("name", "key", "value", "reason"),
    [
        ("ResNet18", "layer_type", "DiverseBranchBlock", "plain convolutions"),
        ("ResNet50", "stride_list", [2, 2, 2, 2, 1], "strides are fixed"),
        ("PPLCNet_x1_0", "stride_list", [2, [2, 0], 2, 2, 2], "Expected 5 strides"),
        ("PPHGNet_tiny", "use_last_conv", False, "always has that layer"),
        ("PPLCNet_x1_0", "lr_mult_list", [1.0] * 5, "a list of 6 factors"),
        ("ConvNeXt_tiny", "layer_scale_init_value", 0, "removes the layer scale"),
        ("ConvNeXt_tiny", "drop_path", 0.1, "Did you mean 'drop_path_rate'?"),
        ("ConvNeXt_tiny", "drop_path_rate", "1/10", "got '1/10'"),
        ("ConvNeXt_tiny", "drop_path_rate", 1.5, "below 1"),
        ("EfficientNetB0", "override_params", {"width_coefficient": 2}, "width_coefficient: No counterpart"),
        ("EfficientNetB0", "override_params", [1], "Expected keys"),
        ("CSWinTransformer_tiny_224", "drop_rate", 0.1, "No counterpart is known"),
    ],
)
def test_what_has_no_counterpart_is_refused_with_its_reason(name, key, value, reason):
    option = translate_option(name, key, value)
    assert option.fate == "refused"
    assert reason in option.note


def test_mobilevits_norm_reaches_the_batch_norms_that_paddleclas_calls_so():
    model = with_options("MobileViT_XXS")
    parts = parameter_name_parts("MobileViT_XXS", "norm")
    norms = [
        path for path, module in model.named_modules() if isinstance(module, nn.BatchNorm2d | nn.LayerNorm)
    ]
    missed = [path for path in norms if not any(part in path for part in parts)]
    assert len(missed) == 7
    assert all(path.endswith("conv3_1x1.bn") for path in missed)


def test_other_words_of_no_weight_decay_name_stay_as_they_are():
    assert parameter_name_parts("DeiT_tiny_patch16_224", "cls_token") == ("cls_token",)
    assert parameter_name_parts("CSWinTransformer_tiny_224", "norm") == ("norm",)
