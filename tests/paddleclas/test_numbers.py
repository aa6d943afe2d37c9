"""Converted schedules, losses and optimizers against what PaddlePaddle recorded."""

import pytest
import torch

from tests.paddleclas.recipes import config, conversion, multilabel, notes
from tests.support import assert_matches, paddle
from trainer.engine import build
from trainer.engine.objective import build_loss
from trainer.losses import BinaryCrossEntropy
from trainer.optim.building import build_optimizer

SCHEDULES, LOSSES = paddle("lr_schedules"), paddle("losses")


def rates(lr, epochs=SCHEDULES["epochs"], per_epoch=SCHEDULES["steps_per_epoch"]):
    ours = config({"Optimizer.lr": lr, "Global.epochs": epochs})
    schedule = build.build_schedule(
        ours.schedule, ours.optimizer.lr, ours.train.epochs * per_epoch, per_epoch
    )
    return [schedule(step) for step in range(epochs * per_epoch)]


@pytest.mark.parametrize("case", SCHEDULES["cases"], ids=lambda case: f"{case['name']}-{case['settings']}")
def test_a_schedule_matches_or_says_that_it_does_not(case):
    lr = {"name": case["name"], **case["settings"]}
    miscounts = case["name"] == "Linear" and {"by_epoch", "warmup_epoch"} <= set(lr)
    assert ("Optimizer.lr.by_epoch" in notes(conversion({"Optimizer.lr": lr}), "approximated")) == miscounts
    assert (rates(lr) == pytest.approx(case["lr"], rel=1e-12)) != miscounts


@pytest.mark.parametrize(
    ("lr", "expected"),
    [
        ({"name": "Piecewise", "decay_epochs": [1, 3], "values": [2, 1, "1e-1"]}, [2, 1, 1, 0.1]),
        (
            {"name": "MultiStepDecay", "learning_rate": 2, "milestones": [2], "warmup_epoch": 1},
            [0, 2, 2, 0.2],
        ),
        ({"learning_rate": "3e-2"}, [0.03] * 4),
    ],
)
def test_other_schedules(lr, expected):
    assert rates(lr, epochs=4, per_epoch=1) == pytest.approx(expected, rel=1e-12)


def test_a_piecewise_learning_rate_that_contradicts_the_steps_is_reported():
    lr = {"name": "Piecewise", "decay_epochs": [10], "values": [1, 0.5], "learning_rate": 1}
    assert "follows decay_epochs" in str(
        notes(conversion({"Optimizer.lr": lr, "Global.epochs": 40}), "approximated")
    )
    assert rates(lr, 40, 1) == [1] * 10 + [0.5] * 30
    assert rates(lr | {"learning_rate": 2}, 40, 1) == [2] * 30 + [0.2] * 10


@pytest.mark.parametrize("case", LOSSES["cases"], ids=lambda case: f"{case['labels']}-{case['settings']}")
def test_a_loss_matches_or_says_that_it_does_not(case):
    changes = {"Loss.Train": [{case["loss"]: case["settings"]}]}
    labels, logits = (
        torch.tensor(LOSSES["labels"][case["labels"]]),
        torch.tensor(LOSSES["logits"]).requires_grad_(),
    )
    if case["labels"] == "soft":
        changes["DataLoader.Train.dataset.batch_transform_ops"] = [{"MixupOperator": None}]
    elif case["labels"] != "hard":
        changes |= multilabel()
    split = None
    if case["labels"] == "multi_hot_with_ratio":
        labels, split = labels[:, 0], labels[:1, 1]  # one row, whose mean is the recorded shares
    loss = build_loss(config(changes).loss, 5, split)
    assert isinstance(loss, BinaryCrossEntropy) == (case["loss"] == "MultiLabelLoss")
    value = loss(logits, labels.squeeze(1))
    value.backward()
    if case["labels"] == "soft" and not case["settings"]["epsilon"]:
        assert "softmax" in notes(conversion(changes), "approximated")["Loss.Train.0.CELoss"]
        logits.grad, value = None, loss(logits, labels.softmax(1))
        value.backward()
    assert_matches(value, torch.tensor(case["value"]))
    assert_matches(logits.grad, torch.tensor(case["logits_grad"]))


SPELLINGS = {"clip_each_by_norm": "clip_norm"}
UPDATES = [
    (name, case)
    for name in ("AdamW", "Momentum")
    for case in paddle(name.lower())["cases"]
    if "clip_by_global_norm" not in case["settings"]  # which no PaddleClas config can ask for
]


@pytest.mark.parametrize(("name", "case"), UPDATES, ids=[f"{name}-{case['name']}" for name, case in UPDATES])
def test_an_optimizer_takes_paddles_steps(name, case):
    reference = paddle(name.lower())
    settings = {SPELLINGS.get(key, key): value for key, value in case["settings"].items()}
    if "l2_decay" in settings:
        settings["regularizer"] = {"name": "L2", "coeff": settings.pop("l2_decay")}
    if settings.pop("no_decay_params", None):
        settings["no_weight_decay_name"] = "cond absent"
    ours = config({"Optimizer": {"name": name, "lr": {"learning_rate": 1}, **settings}})
    model = torch.nn.ParameterDict(
        zip(("first", "second"), map(torch.tensor, reference["initial"]), strict=True)
    )
    optimizer = build_optimizer(ours.optimizer, model)
    for lr, grads, expected in zip(
        reference["learning_rates"], reference["grads"], case["params"], strict=True
    ):
        for group in optimizer.param_groups:
            group["lr"] = lr
        for param, grad in zip(model.values(), grads, strict=True):
            param.grad = torch.tensor(grad)
        optimizer.step()
        assert_matches(torch.cat(list(model.values())), torch.tensor([*expected[0], *expected[1]]))
