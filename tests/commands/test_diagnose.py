import collections
from html.parser import HTMLParser

import pytest
import torch

from tests import faults
from tests.support import ampclas, as_the_shell_reads, refusal
from trainer.diagnosis import comparison
from trainer.kernels.cpu import direct
from trainer.reporting.diagnosis import as_text

TARGET = "model._target_=tests.faults.planted"
QUICK = ["diagnose.timed_steps=0"]


def planted(fault, *more):
    return ["model=custom", TARGET, f"+model.fault={fault}", "amp.dtype=float16", "device=cpu", *more]


def diagnose(folder, *overrides):
    return ampclas("diagnose", folder, *overrides).json("diagnosis.json")


@pytest.mark.parametrize(
    ("fault", "cause", "module", "op", "trained_with_promote"),
    [
        ("conv", "forward_overflow", "middle.0", "conv2d", True),
        ("exp", "forward_overflow", "middle", "exp", False),
        ("sum", "forward_overflow", "middle", "sum", True),
        ("attention", "forward_overflow", "middle", "matmul", False),
        ("epsilon", "forward_overflow", "middle", "rsqrt", True),
        ("vanishing", "underflow", "stem.0", "conv2d", False),
        ("cancellation", "imprecise", "middle", "sub", True),
    ],
)
def test_a_planted_fault_is_located_and_cured_and_then_trains(
    tmp_path, fault, cause, module, op, trained_with_promote
):
    cured = {}
    for use_promote in (True, False):
        overrides = planted(fault, f"amp.use_promote={use_promote}")
        found = diagnose(tmp_path / str(use_promote), *overrides, *QUICK)
        assert (found["cause"], found["fault"]["module"], found["fault"]["op"]) == (cause, module, op)
        assert found["first_nonfinite"] == (found["fault"] if cause == "forward_overflow" else None)
        assert found["verified"]
        assert 1 <= len(found["overrides"]) <= 2
        assert "bfloat16" not in str(found["overrides"])
        cured[use_promote] = [*overrides, *found["overrides"]]

    run = ampclas(
        "train", tmp_path / "run", *cured[trained_with_promote], "train.epochs=2", "optimizer.lr=0.004"
    )
    assert run.summary["val"]["top1"] > 0.9
    assert run.summary["skipped_steps"] <= 4
    assert run.json("op_stats.json")["conv2d"]["float16"] >= 1
    assert run.tensors("checkpoints/last.safetensors")["optimizer/stem.0.weight/exp_avg"].all()


@pytest.mark.parametrize(
    "precision", ["amp.dtype=float16", "amp.dtype=bfloat16", "amp.level=O1", "amp.level=O0"]
)
def test_a_healthy_model_gets_no_overrides(tmp_path, precision):
    found = diagnose(tmp_path, precision, *QUICK)
    assert [found[key] for key in ("cause", "first_nonfinite", "overrides", "verified")] == [
        "healthy",
        None,
        [],
        True,
    ]


@pytest.mark.parametrize(
    ("overrides", "cause", "place"),
    [
        (
            ["none", "amp.loss_scale.init=1e9", "amp.loss_scale.dynamic=false"],
            "loss_scale_too_high",
            "backward",
        ),
        (["none", "amp.loss_scale.init=1e15"], "loss_scale_too_high", "backward"),
        (["none", "data.std=[1e-6]"], "bad_input", None),
        (["fp32"], "fails_in_fp32", "forward"),
    ],
)
def test_the_causes_are_told_apart(tmp_path, overrides, cause, place):
    found = diagnose(tmp_path, *planted(*overrides), *QUICK)
    assert (found["cause"], place and found["first_nonfinite"]["pass"]) == (cause, place)
    cured = ["amp.loss_scale.init"] if cause == "loss_scale_too_high" else []
    assert ([override.split("=")[0] for override in found["overrides"]], found["verified"]) == (
        cured,
        bool(cured),
    )


def test_gradients_that_a_scale_can_save_cost_no_16_bit_work(tmp_path):
    found = diagnose(tmp_path, "amp.dtype=float16", "loss.weight=1e-12", *QUICK)
    assert (found["cause"], [override.split("=")[0] for override in found["overrides"]]) == (
        "underflow",
        ["amp.loss_scale.init"],
    )
    assert max(row["flushed_share"] or 0 for row in found["layers"]) == 1


def test_persistent_overflow_prints_the_command_that_replays_it(tmp_path, capsys):
    message = refusal("train", tmp_path / "run", *planted("conv", "amp.on_overflow=stop"))
    command = as_the_shell_reads(message.splitlines()[-1])
    assert command[:2] == ["ampclas", "diagnose"]
    found = diagnose(tmp_path / "replay", *command[2:], *QUICK)
    assert found["first_nonfinite"] == {"module": "middle.0", "op": "conv2d", "pass": "forward"}
    assert (found["overrides"], found["bfloat16_works"]) == (["amp.fp32_modules=[middle.0]"], True)
    assert "'amp.fp32_modules=[middle.0]'" in capsys.readouterr().out
    worst = max(found["layers"], key=lambda row: row["concern"])
    assert worst["module"] == "middle.0"
    assert worst["headroom"] < 1
    assert diagnose(tmp_path / "wider", *command[2:], "amp.dtype=bfloat16", *QUICK)["cause"] == "healthy"


def test_a_checkpoint_brings_its_config_under_the_overrides(tmp_path, on_colours):
    run = ampclas("train", tmp_path / "run", *on_colours, "amp.level=O1", "train.max_steps=2")
    found = diagnose(tmp_path / "out", f"checkpoint={run}", "amp.dtype=float16", "data.split_seed=1", *QUICK)
    assert (found["amp"]["level"], found["amp"]["dtype"], found["cause"]) == ("O1", "float16", "healthy")
    assert "amp.levl: unknown key" in refusal(
        "diagnose", tmp_path / "out", f"checkpoint={run}", "amp.levl=O2"
    )


@pytest.mark.parametrize("width", [2, 16])
def test_one_table_compares_the_levels_with_fp32_and_autocast(tmp_path, capsys, width):
    overrides = [f"model.width={width}", "data.image_size=16", "train.batch_size=32", "experiment=promote"]
    found = diagnose(tmp_path, *overrides, "diagnose.autocast=true", "diagnose.timed_steps=1")
    rows = {row["setting"]: row for row in found["comparison"]}
    assert list(rows) == ["fp32", "torch.autocast", "O1", "O2", "O2, use_promote=false"]
    assert rows["fp32"]["casts"] == rows["fp32"]["gradient_error"] == 0
    assert rows["O1"]["casts"] > rows["O2"]["casts"] > 0
    assert all(0 < rows[name]["gradient_error"] < 1 for name in list(rows)[1:])
    assert all(
        row["images_per_s"] > 0 < row["data_wait"] < 1 < row["peak_tensor_bytes"] for row in rows.values()
    )
    assert found["verdict"] in capsys.readouterr().out


def test_fp32_is_timed_with_the_convolutions_that_training_uses(tmp_path, monkeypatch):
    served, kernel = set(), direct.weight_gradient

    def noting(grad, *others):
        served.add(grad.dtype)
        return kernel(grad, *others)

    monkeypatch.setattr(direct, "weight_gradient", noting)
    diagnose(tmp_path, "model.width=16", "data.image_size=16", "diagnose.timed_steps=1")
    assert torch.float32 in served


@pytest.mark.parametrize(
    ("o2", "expected"),
    [
        ((1.6, 1.0), "not worth it for this model on this machine: it takes 1.60x the time"),
        ((1.1, 0.6), "not worth it here unless memory is short"),
        ((0.69, 0.79), "not worth it over O1"),
        ((0.5, 0.6), "O2 is worth it"),
    ],
)
def test_the_verdict_says_plainly_when_o2_is_not_worth_it(o2, expected):
    figures = {"fp32": (1.0, 1.0), "O1": (0.7, 0.8), "O2": o2}
    rows = [
        {"setting": name, "rounds_seconds": [t], "peak_tensor_bytes": m} for name, (t, m) in figures.items()
    ]
    assert expected in comparison.verdict(rows)


def test_the_memory_count_follows_what_is_alive():
    with comparison._Allocations() as allocations:
        kept = torch.ones(100)
        for _ in range(5):
            (kept + 1).view(10, 10).mul_(2)
    assert (allocations.live, allocations.peak) == (400, 800)


def oddly_named(num_classes, in_chans):
    return torch.nn.Sequential(
        collections.OrderedDict({"<script>&'": faults.planted(num_classes, in_chans, "conv")})
    )


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    overrides = ["model=custom", f"model._target_={__name__}.oddly_named", "amp.dtype=float16"]
    found, tags, text = diagnose(tmp_path, *overrides, "diagnose.timed_steps=1"), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.extend([tag, *dict(attributes)]),
        text.append,
    )
    parser.feed((tmp_path / "diagnosis.html").read_text())
    assert tags.count("svg") == 4
    assert not {"script", "src", "href"} & set(tags)
    assert "<script>&'.middle.0" in text
    assert "▲ First at fault: <script>&'.middle.0, not finite" in text
    run = ampclas("train", tmp_path / "run", *overrides, *found["overrides"], "train.max_steps=5")
    assert run.summary["skipped_steps"] < 5


def test_weights_that_have_diverged_get_no_cure_but_a_lower_rate(tmp_path):
    plain = ["model=custom", "model._target_=tests.models.Plain", "amp.dtype=float16", "optimizer=sgd"]
    run = ampclas("train", tmp_path / "run", *plain, "train.max_steps=3")
    assert diagnose(tmp_path / "before", f"checkpoint={run}", plain[1], *QUICK)["cause"] == "healthy"
    message = refusal("train", run.folder, *plain, "resume=auto", "optimizer.lr=300", "train.max_steps=99")
    assert "Training has diverged" in message
    assert (run.summary["heals"], f"{run}/checkpoints/best.safetensors" in message) == ([], True)
    found = diagnose(tmp_path / "after", *as_the_shell_reads(message.splitlines()[-1])[2:], *QUICK)
    assert (found["cause"], found["overrides"], found["verified"]) == ("diverged", [], False)
    assert found["fp32_loss"] > 1000
    assert f"model.pretrained={run}/checkpoints/best.safetensors" in found["explanation"]


def test_moving_nearly_all_work_to_fp32_is_not_called_a_cure():
    found = {"layers": [], "comparison": [], "explanation": "", "bfloat16_works": False, "overrides": ["x"]}
    assert "cure it" in as_text(found | {"low_share": 0.4})
    assert "only by giving up mixed precision: just 0.0%" in as_text(found | {"low_share": 0.0})


@pytest.mark.parametrize(("change", "scale"), [("init=1", 1), ("growth_interval=99", 512)])
def test_a_resumed_run_starts_at_a_scale_that_is_given_anew(tmp_path, change, scale):
    start = [
        "model.width=2",
        "amp.dtype=float16",
        "amp.loss_scale.init=256",
        "amp.loss_scale.growth_interval=2",
    ]
    run = ampclas("train", tmp_path, *start, "train.max_steps=2")
    ampclas("train", tmp_path, f"resume={run}", "train.max_steps=3", f"amp.loss_scale.{change}")
    assert run.metrics("train")[-1]["loss_scale"] == scale


@pytest.mark.parametrize(
    ("rounds", "expected"), [([0.5, 1.55, 0.78], "too noisy to say"), ([0.5, 0.55, 0.6], "is worth it")]
)
def test_rounds_that_disagree_give_no_verdict(rounds, expected):
    times = {"fp32": [1.0] * 3, "O1": [0.8] * 3, "O2": rounds}
    rows = [
        {"setting": name, "step_seconds": 1, "rounds_seconds": each, "peak_tensor_bytes": 1}
        for name, each in times.items()
    ]
    assert expected in comparison.verdict(rows)
    assert f"(0.50x to {max(rounds):.2f}x in 3 rounds)" in comparison.verdict(rows)


def drawing(num_classes, in_chans, op):
    """As on a GPU, the generator is somewhere else for another dtype."""

    def formula(x):
        torch.randint(2, (x.element_size(),))
        if op == "dropout":
            return torch.nn.functional.dropout(x, 0.5)
        if op == "attention":
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
        return x * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.5)

    return faults.Net(num_classes, in_chans, faults.Formula(formula))


@pytest.mark.parametrize("op", ["dropout", "attention", "depth"])
def test_masks_that_depend_on_the_dtype_are_no_fault(tmp_path, op):
    model = ["model=custom", f"model._target_={__name__}.drawing", f"model.args.op={op}"]
    assert diagnose(tmp_path, *model, "amp.dtype=float16", *QUICK)["cause"] == "healthy"
