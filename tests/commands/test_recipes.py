import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import yaml
from sklearn.metrics import average_precision_score, f1_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timm.models import save_for_hf

from tests.data.test_public import write_fashion_mnist
from tests.support import ROOT, ampclas, assert_identical, refusal
from trainer import losses

EXPERIMENTS = sorted(path.stem for path in (ROOT / "configs/experiment").glob("*.yaml"))


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_takes_a_step_on_tiny_data(tmp_path, colours, name):
    data = [f"data.root={colours}", "data.image_size=32", "model.pretrained=false"]
    if name == "fashion_mnist":
        data = [f"data.root={write_fashion_mnist(tmp_path / 'data')}"]
    if name == "auto":  # It needs pretrained weights.
        save_for_hf(timm.create_model("test_resnet"), tmp_path / "weights", safe_serialization=True)
        # Its fitted head is right about every image, so only smoothed labels leave a loss.
        data[-1:] = [f"model.name=local-dir:{tmp_path / 'weights'}", "loss.label_smoothing=0.1"]
    data = {"promote": [], "multilabel": [*data, "data.train_list=train_multi.txt"]}.get(name, data)
    run = ampclas(
        "train", tmp_path / "run", f"experiment={name}", *data, "train.max_steps=1", "train.batch_size=4"
    )
    assert (run.summary["status"], run.summary["steps"]) == ("completed", 1)
    assert run.metrics("train")[0]["loss"] > 0


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer=momentum optimizer.nesterov=true schedule=piecewise schedule.milestones=[6]",
        "optimizer=rmsprop optimizer.lr=0.003 schedule=step optimizer.clip_tensor_norm=1",
        "loss=bce optimizer.lr=0.02 data.mix.mixup_alpha=0.2 data.mix.cutmix_alpha=0.2 data.workers=2",
        "loss=sum loss.terms=[{name:cross_entropy},{name:bce,weight:0.5}] amp.level=OD optimizer.lr=0.02",
    ],
)
def test_recipes_learn(tmp_path, on_colours, overrides):
    assert ampclas("train", tmp_path, *on_colours, *overrides.split()).summary["val"]["top1"] == 1


def test_a_weighted_sum_is_its_terms():
    logits, labels = torch.randn(6, 3), torch.arange(6) % 3
    loss = losses.WeightedSum([(2.0, losses.CrossEntropy()), (0.5, losses.BinaryCrossEntropy())])
    bce = F.binary_cross_entropy_with_logits(logits, F.one_hot(labels).float())
    torch.testing.assert_close(loss(logits, labels), 2 * F.cross_entropy(logits, labels) + bce / 2)


def test_frozen_layers_keep_their_weights_and_statistics(tmp_path, on_colours):
    start = ampclas("train", tmp_path / "start", *on_colours, "train.max_steps=1")
    overrides = [
        f"model.pretrained={start}",
        "model.freeze=[conv1,norm1]",
        "optimizer.lr_multipliers=[[head,0]]",
    ]
    before, after = (
        start.tensors(),
        ampclas("train", tmp_path / "run", *on_colours, *overrides, "train.epochs=1").tensors(),
    )
    unchanged = {name.split(".")[0] for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {"conv1", "norm1", "head"}
    assert_identical(after["norm1.running_mean"], before["norm1.running_mean"])


@pytest.mark.parametrize("route", ["file", "hub"])
def test_pretrained_weights_get_a_new_head_and_bring_their_normalisation(tmp_path, route):
    source, file = timm.create_model("test_resnet"), tmp_path / "weights.pth"
    torch.save(source.state_dict(), file)
    # timm's overlay stands in for the hub: the same loader runs, on a local file.
    pretrained = ["model.pretrained=true", f"+model.args.pretrained_cfg_overlay.file={file}"]
    overrides = ["model=timm", "model.name=test_resnet", "optimizer.lr=0", "train.max_steps=1"]
    run = ampclas(
        "train",
        tmp_path / "run",
        *overrides,
        *(pretrained if route == "hub" else [f"model.pretrained={file}"]),
    )
    weights = run.tensors()
    assert_identical(weights["layer1.0.conv1.weight"], source.layer1[0].conv1.weight)
    assert_identical(weights["conv1.0.weight"], source.conv1[0].weight.sum(1, keepdim=True))
    assert "Not loaded, so newly initialised: fc.weight, fc.bias\n" in run.log
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["data"]["mean"] == [0.5]


def test_weights_of_another_architecture_or_with_code_in_them_are_refused(tmp_path):
    torch.save(torchvision.models.squeezenet1_1().state_dict(), tmp_path / "other.pth")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pth")
    assert "another architecture" in refusal(
        "train", tmp_path / "a", f"model.pretrained={tmp_path / 'other.pth'}"
    )
    assert "plain weights" in refusal("train", tmp_path / "b", f"model.pretrained={tmp_path / 'module.pth'}")


def test_a_torchvision_model_takes_grey_images(tmp_path):
    run = ampclas(
        "train", tmp_path, "model=torchvision", "model.name=shufflenet_v2_x0_5", "train.max_steps=1"
    )
    assert run.tensors()["conv1.0.weight"].shape[1] == 1


def test_a_student_learns_from_its_teacher_alone(tmp_path, colours, on_colours):
    teacher = ampclas("train", tmp_path / "teacher", *on_colours, "optimizer.lr=0.02", "data.mean=[0.2]")
    lines = (colours / "train_list.txt").read_text().splitlines()
    (tmp_path / "wrong.txt").write_text("".join(f"{line[:-1]}{(int(line[-1]) + 1) % 3}\n" for line in lines))
    (tmp_path / "names.txt").write_text("0 blue\n1 green\n2 red\n")
    data = ["data=list", f"data.train_list={tmp_path / 'wrong.txt'}", "data.val_list=val_list.txt"]
    data += [*on_colours[1:], f"data.class_names={tmp_path / 'names.txt'}", "optimizer.lr=0.02"]
    student = ampclas(
        "train", tmp_path / "student", *data, f"distill.checkpoint={teacher}", "distill.weight=1"
    )
    assert student.summary["last"]["raw"]["top1"] == 1
    assert student.json("op_stats.json")["conv2d"][student.summary["amp"]["dtype"]] == 10
    assert "other classes" in refusal("train", tmp_path / "digits", f"distill.checkpoint={teacher}")


def test_distillation_has_the_gradient_of_the_kl_divergence():
    student, teacher = torch.randn(5, 4, requires_grad=True), torch.randn(5, 4)
    divergence = F.kl_div((student / 3).log_softmax(1), (teacher / 3).softmax(1), reduction="batchmean") * 9
    gradients = (
        torch.autograd.grad(loss, student) for loss in (losses.Distillation(3)(student, teacher), divergence)
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("warmup", [True, False])
def test_an_ema_that_lags_is_scored_apart_and_never_hides_the_raw_weights(tmp_path, warmup):
    run = ampclas(
        "train", tmp_path, "train.max_steps=50", "train.ema_decay=0.9999", f"train.ema_warmup={warmup}"
    )
    last, best = run.summary["last"], run.summary["best"]
    assert last["raw"]["top1"] > 0.9
    assert (last["ema"]["top1"] > 0.9) == warmup
    assert ("initial weights" in run.log) != warmup
    assert warmup or best["weights"] == "raw"
    scored = ampclas("eval", tmp_path / "eval", f"checkpoint={run}").summary
    assert (scored["weights"], scored["val"]) == (best["weights"], run.summary["val"])


def test_multi_label_metrics_equal_scikit_learns(tmp_path, colours, on_colours):
    lists = [
        "data=list",
        "data.multilabel=true",
        "data.train_list=train_multi.txt",
        "data.val_list=val_multi.txt",
    ]
    run = ampclas("train", tmp_path / "run", *lists, *on_colours[1:], "train.epochs=3", "amp.level=O0")
    assert "binary_cross_entropy_with_logits" in run.json("op_stats.json")
    inferred = ampclas(
        "infer", tmp_path / "infer", f"checkpoint={run}", f"input={colours / 'val'}", "threshold=0"
    )
    by_class = [dict(zip(r["labels"], r["scores"], strict=True)) for r in inferred.lines("predictions.jsonl")]
    scores = torch.tensor([[row[name] for name in "012"] for row in by_class], dtype=torch.float64)
    truth = [
        [int(bit) for bit in line[-5::2]] for line in (colours / "val_multi.txt").read_text().splitlines()
    ]
    assert run.summary["val"]["map"] == pytest.approx(average_precision_score(truth, scores), abs=1e-6)
    assert run.summary["val"]["f1"] == pytest.approx(
        f1_score(truth, scores >= 0.5, average="macro"), abs=1e-6
    )


def test_early_stopping_and_tensorboard(tmp_path, on_colours):
    overrides = ["optimizer.lr=0", "model.freeze=[norm*]", "train.early_stopping=2", "train.tensorboard=true"]
    run = ampclas("train", tmp_path, *on_colours, *overrides, "eval.metrics=[top5,mean_per_class]")
    summary = run.summary
    assert (summary["status"], summary["stopped_early"], summary["steps"]) == ("completed", True, 9)
    assert (summary["val"]["top5"], summary["val"]["mean_per_class"]) == (1, summary["val"]["top1"])
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("val/top1")] == [3, 6, 9]
