import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.paddleclas.recipes import (
    CROP,
    DISTILLATION,
    EVAL,
    NORMALIZE,
    TRAIN,
    config,
    conversion,
    multilabel,
    notes,
    recipe,
)
from trainer.commands.cli import CONFIG_DIR
from trainer.config import transforms as steps
from trainer.config.data import Mix
from trainer.paddleclas import output
from trainer.paddleclas.conversion import convert
from trainer.paddleclas.ledger import dotted
from trainer.paddleclas.models import Replacement
from trainer.paddleclas.source import literal

OPS, EVAL_OPS, MIX = (
    f"{TRAIN}.dataset.transform_ops",
    f"{EVAL}.dataset.transform_ops",
    f"{TRAIN}.dataset.batch_transform_ops",
)
FULL = {
    "AMP": {"level": "O2", "scale_loss": 32},
    "EMA": {"decay": 0.9},
    "Optimizer.regularizer": {"name": "L2", "coeff": "1e-3"},
    OPS: [
        {"ResizeImage": {"size": [32, 48]}},
        {"Padv2": {"size": [36, 52], "pad_mode": 1, "fill_value": 0}},
        {"RandomCropImage": {"size": [32, 48]}},
        {"TimmAutoAugment": {"prob": 0.5}},
        NORMALIZE,
        {"RandomErasing": {"r1": 0.5}},
    ],
    EVAL_OPS: [{"ResizeImage": {"size": [32, 48]}}, NORMALIZE],
    MIX: [{"OpSampler": {"MixupOperator": {"prob": 0.1}, "CutmixOperator": {"alpha": 2, "prob": 0.3}}}],
    "Metric": {"Eval": [{"TopkAcc": {"topk": [2, 1]}}]},
    "Infer": {"infer_imgs": "a.png", "PostProcess": {"name": "Topk", "topk": 2}},
}


def places(value, place=()):
    """Every key, with its value."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*place, key), item
        yield from places(item, (*place, key))


def with_value(values, place, value):
    values = section = copy.deepcopy(values)
    for key in place[:-1]:
        section = section[key]
    section[place[-1]] = value
    return values


def unaccounted(values):
    keys = {entry.key for entry in convert(values, CONFIG_DIR).entries}
    leaves = [place for place, value in places(values) if not (value and isinstance(value, dict | list))]
    return [place for place in leaves if not any(dotted(place[:n]) in keys for n in range(1, len(place) + 1))]


def test_every_key_has_a_fate():
    assert unaccounted(recipe(FULL)) == []


def test_an_unknown_key_is_named_wherever_it_is():
    values = recipe(FULL)
    sections = [place for place, value in places(values) if isinstance(value, dict)]
    for place in [(), *sections]:
        converted = convert(with_value(values, (*place, "novel"), {"size": 1}), CONFIG_DIR)
        named = notes(converted, "refused", "no_effect", "approximated")
        key = dotted((*place, "novel"))
        assert any(f"{key}.".startswith(f"{each}.") for each in named), key
        if place[:1] not in (("Infer",), ("Metric",)) and not {"loader", "sampler"} & set(place):
            assert key in notes(converted, "refused")


JUNK = [
    None,
    "",
    "x",
    "1/0",
    "${a}",
    -1,
    0,
    0.5,
    10**400,
    float("nan"),
    True,
    [],
    [0],
    [[1, 2]],
    {},
    {1: 2},
    [{"A": 1}],
]


@given(st.data(), st.sampled_from([FULL, DISTILLATION, multilabel()]), st.sampled_from(JUNK))
def test_any_wrong_value_is_accounted_for_without_a_crash(data, changes, junk):
    values = recipe(changes)
    values = with_value(values, data.draw(st.sampled_from([place for place, _ in places(values)])), junk)
    assert unaccounted(values) == []


def test_all_refusals_come_at_once():
    changes = {
        "Arch.name": "CSWinTransformer_tiny_224",
        "Global.train_mode": "progressive",
        "Slim": {"quant": {"name": "pact"}},
        "Loss.Train": [{"TripletLossV2": {"margin": 1}}],
        "Optimizer.momentun": 0.5,
        "Optimizer.regularizer": {"name": "L1", "coeff": 0.1},
        "Optimizer.lr.name": "OneCycleLR",
        f"{TRAIN}.sampler.name": "PKSampler",
        OPS: [CROP, {"RandomRot90": None}, {"Swirl": None}],
        MIX: [{"FmixOperator": None}],
        "EMA.decay": "often",
    }
    refused = notes(conversion(changes), "refused")
    assert set(refused) == {
        *"Arch.name Global.train_mode Slim Loss.Train.0.TripletLossV2 Optimizer.momentun EMA.decay".split(),
        *["Optimizer.regularizer.name", "Optimizer.lr", f"{TRAIN}.sampler", f"{MIX}.0.FmixOperator"],
        *[f"{OPS}.1.RandomRot90", f"{OPS}.2.Swirl"],
    }
    assert "Did you mean 'momentum'" in refused["Optimizer.momentun"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1.0/255.0", 1 / 255),
        ("1e-8", 1e-8),
        ("1./4", 0.25),
        ("2e2", 200),
        ("None", None),
        ("(1, '1/2')", [1, 0.5]),
    ],
)
def test_text_is_parsed(text, value):
    assert literal(text) == value


def test_text_is_never_evaluated(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close() or 1.0"
    refused = notes(conversion({OPS: [CROP, {"NormalizeImage": {"scale": code}}]}), "refused")
    assert "expected a number" in refused[f"{OPS}.1.NormalizeImage.scale"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("amp", "expected"),
    [
        ({"use_amp": True}, ("O1", False, 1, False)),
        ({"level": "O2", "scale_loss": 128, "use_dynamic_loss_scaling": True}, ("O2", False, 128, True)),
        ({"level": "O3", "use_promote": True}, ("O1", True, 1, False)),
    ],
)
def test_amp_keeps_paddleclas_defaults(amp, expected):
    ours = config({"AMP": amp}).amp
    assert (ours.level, ours.use_promote, ours.loss_scale.init, ours.loss_scale.dynamic) == expected
    assert (ours.dtype, ours.scales_loss) == ("float16", True)
    assert "ignores use_promote on Paddle 2.6" in notes(conversion({"AMP": amp}), "notice")["AMP.use_promote"]


@pytest.mark.parametrize("amp", [None, {"use_amp": False, "level": "O2"}])
def test_amp_is_off(amp):
    assert config({"AMP": amp}).amp.level == "O0"


def test_the_run_and_its_scoring():
    ours = config(FULL | {"Global": {"epochs": 6, "update_freq": 2, "eval_during_train": False, "seed": 7}})
    assert (ours.seed, ours.train.accumulate, ours.eval.every) == (7, 2, 6)
    assert (ours.train.ema_decay, ours.train.ema_warmup) == (0.9, False)
    assert (ours.monitor, ours.metrics(3)) == ("top2", ("top1", "top2"))
    assert conversion(FULL).infer_arguments == ["input=a.png", "top_k=2"]


def test_weight_decay_and_clipping():
    assert config().optimizer.weight_decay == 0
    l2 = config(FULL).optimizer
    assert (l2.weight_decay, l2.decay_norms_and_biases, l2.no_decay_if_present) == (0.001, True, ("*bn?",))
    adamw = {"name": "AdamW", "lr": {"learning_rate": 1}, "weight_decay": 0.1, "clip_grad": 5, "clip_norm": 2}
    adamw |= {"one_dim_param_no_weight_decay": True, "no_weight_decay_name": "pos_embed .bias"}
    ours = config({"Optimizer": adamw}).optimizer
    assert (ours.decay_norms_and_biases, ours.no_decay_if_present) == (False, ("*pos_embed*",))
    assert (ours.clip_norm, ours.clip_tensor_norm) == (None, 2)
    assert "never reads" in notes(conversion({"Optimizer": adamw}), "no_effect")["Optimizer.clip_grad"]


def test_plain_sgd_and_adam():
    lr = {"lr": {"learning_rate": 1}}
    assert config({"Optimizer": {"name": "SGD", **lr}}).optimizer.momentum == 0
    assert config({"Optimizer": {"name": "Adam", **lr}}).optimizer.weight_decay == 0
    assert "Optimizer.name" in notes(
        conversion({"Optimizer": {"name": "Adam", "weight_decay": 1, **lr}}), "refused"
    )


def test_pad_and_crop_are_a_shift_and_sizes_are_width_first():
    data = config(FULL).data
    assert data.image_size == (48, 32)
    assert data.train_transforms == (
        steps.Resize(),
        steps.RandomShift(pixels=2),
        steps.RandAugment(interpolation="bicubic", p=0.5),
        steps.RandomErasing(p=0.5, scale=(0.02, 0.4), ratio=(0.5, 2), fill="mean"),
    )
    assert data.eval_transforms == (steps.Resize(),)
    assert data.mix == Mix(mixup_alpha=1, cutmix_alpha=2, p=0.4, cutmix_share=0.75)


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        ({"RandFlipImage": {"flip_code": 0}}, [steps.Flip(vertical=True)]),
        ({"ColorJitter": {"hue": 0.1}}, [steps.ColorJitter(brightness=0, contrast=0, saturation=0, hue=0.1)]),
        ({"AutoAugment": None}, [steps.AutoAugment()]),
        ({"TimmAutoAugment": {"interpolation": "random"}}, [steps.RandAugment(interpolation="random")]),
        ({"TimmAutoAugment": {"config_str": None}}, []),
        ({"TimmAutoAugment": {"prob": 0.0}}, []),
        ({"RandAugmentV3": None}, [steps.RandAugment(config="rand-m3-n2-p1-inc1", interpolation="bicubic")]),
        ({"AugMix": None}, [steps.AugMix(severity=1, depth=1, alpha=0.1, p=0.5)]),
        (
            {"RandomRotation": {"degrees": 9}},
            [steps.RandomRotation(degrees=9, interpolation="nearest", p=0.5)],
        ),
        ({"Cutout": {"length": 8, "fill_value": "none"}}, [steps.Cutout(pixels=8, fill="colour")]),
        ({"GridMask": {"d1": 4, "d2": 9}}, [steps.GridMask(period=(4, 8), keep_bands=False)]),
        ({"HideAndSeek": None}, [steps.HideAndSeek()]),
        ({"PCALighting": None}, []),
    ],
    ids=str,
)
def test_an_augmentation(operator, expected):
    ours = config({OPS: [CROP, operator, NORMALIZE]}).data.train_transforms
    assert list(ours) == [steps.RandomResizedCrop(), *expected]


def test_a_resize_joins_its_crop():
    assert config().data.eval_transforms == (steps.CenterCrop(fraction=0.8),)
    cropped = [
        {"ResizeImage": {"resize_short": 64, "interpolation": "bicubic"}},
        {"RandCropImageV2": {"size": 32}},
    ]
    expected = steps.RandomCrop(fraction=0.5, interpolation="bicubic")
    assert config({OPS: [*cropped, NORMALIZE]}).data.train_transforms == (expected,)
    at_ratio = [{"CropImageAtRatio": {"size": 32, "pad": 8}}, NORMALIZE]
    assert config({EVAL_OPS: at_ratio}).data.eval_transforms == (steps.CenterCrop(fraction=0.8),)


def test_statistics_are_for_rgb_pixels_up_to_1():
    normalize = {"NormalizeImage": {"scale": 1, "mean": [51, 102, 153], "std": [255, 255, 510]}}
    changes = {OPS: [{"DecodeImage": {"to_rgb": False}}, CROP, normalize]}
    assert (config(changes).data.mean, config(changes).data.std) == ((0.6, 0.4, 0.2), (2, 1, 1))
    assert "mean and std of training" in notes(conversion(changes), "approximated")[f"{EVAL}.dataset"]
    assert config({OPS: [CROP, {"NormalizeImage": {"scale": 0.00392157}}]}).data.mean is None


def test_training_sizes_that_differ_from_evaluations():
    sampler = {"name": "MultiScaleSampler", "scales": [70, "(96, 64)"], "first_bs": 6}
    ours = config({f"{TRAIN}.sampler": sampler})
    assert (ours.data.multi_scale, ours.data.image_size) == ((64, (64, 96)), 32)
    assert (ours.train.batch_size, ours.eval.batch_size) == (6, 4)
    smaller = {OPS: [{"RandCropImage": {"size": 16}}, NORMALIZE]}
    assert (config(smaller).data.multi_scale, config(smaller).data.image_size) == ((16,), 32)
    fixed = config(smaller | {"Arch.name": "DeiT_tiny_patch16_224"}).data
    assert (fixed.multi_scale, fixed.image_size) == ((), 16)


def test_lists_and_roots():
    data = config(
        {f"{EVAL}.dataset.image_root": "held/out", f"{EVAL}.dataset.cls_label_path": "./v.txt"}
    ).data
    assert (data.root, data.train_list) == ("birds", "train_list.txt")
    assert (data.val_root, data.val_list) == ("held/out", "v.txt")


def test_class_names_are_taken_only_if_training_can_use_them(tmp_path):
    for count in (2, 3):
        (path := tmp_path / f"{count}.txt").write_text("".join(f"{n} bird{n}\n" for n in range(count)))
        names = config({"Infer.PostProcess.class_id_map_file": str(path)}).data.class_names
        assert names == (str(path) if count == 3 else None)


def test_weights_that_are_not_carried_over_are_named_in_the_output():
    changes = {"Arch.name": "GhostNet_x1_0", "Global.pretrained_model": "old/best"}
    text = " ".join(output.render(conversion(changes), "x.yaml").replace("#", "").split())
    assert "Paddle weights (old/best) do not load" in text


def test_a_near_match_and_a_replacement_are_reported():
    assert "near match" in notes(conversion({"Arch.name": "InceptionV4"}), "approximated")["Arch.name"]
    assert "Arch.name" not in notes(conversion(), "approximated")
    changes, replacement = {"Arch": {"name": "Unheard", "depth": 3}}, Replacement("torchvision", "resnet18")
    assert config(changes, replacement=replacement).model.name == "resnet18"
    assert {"Arch.name", "Arch.depth"} <= set(
        notes(conversion(changes, replacement=replacement), "approximated")
    )


def test_distillation_takes_a_teacher_of_ours():
    ours = config(DISTILLATION, teacher="runs/big")
    assert (ours.distill.checkpoint, ours.distill.weight, ours.loss.weight) == ("runs/big", 0.75, 1)
    mutual = DISTILLATION | {"Arch": DISTILLATION["Arch"] | {"freeze_params_list": [False, False]}}
    assert list(notes(conversion(mutual, teacher="runs/big"), "refused")) == ["Arch.freeze_params_list"]


def test_several_losses_are_a_sum():
    listed = [{"MultiLabelLoss": {"weight": 2}}, {"MultiLabelAsymmetricLoss": {"gamma_pos": 0}}]
    bce, asymmetric = config(multilabel() | {"Loss.Train": listed}).loss.terms
    assert (bce.name, bce.weight) == ("bce", 2)
    assert (asymmetric.gamma_pos, asymmetric.sum_classes, asymmetric.weight) == (0, True, 4)
