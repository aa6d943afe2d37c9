import pytest

from tests.support import paddle
from trainer import optim

REFERENCE = paddle("lr_schedules")


def miscounts(case):
    """Paddle's by-epoch linear warm-up lasts as many epochs as it should last steps."""
    return case["name"] == "Linear" and {"by_epoch", "warmup_epoch"} <= set(case["settings"])


@pytest.mark.parametrize(
    "case",
    [case for case in REFERENCE["cases"] if not miscounts(case)],
    ids=lambda case: f"{case['name']}-{case['settings']}",
)
def test_matches_paddleclas(case):
    get, per_epoch = case["settings"].get, REFERENCE["steps_per_epoch"]
    lr, *later = get("values") or [get("learning_rate")]
    schedule = optim.Schedule(
        name=case["name"].lower(),
        lr=lr,
        total_steps=REFERENCE["epochs"] * per_epoch,
        steps_per_epoch=per_epoch,
        warmup_steps=get("warmup_epoch", 0) * per_epoch,
        warmup_start_lr=get("warmup_start_lr", 0),
        by_epoch=get("by_epoch", False),
        min_lr=get("eta_min", get("end_lr", 0)),
        power=get("power", 1),
        gamma=get("gamma", 0.1),
        step_epochs=get("step_size", 1),
        milestones=get("decay_epochs", ()),
        factors=[value / lr for value in later],
    )
    assert [schedule(step) for step in range(len(case["lr"]))] == pytest.approx(case["lr"], rel=1e-12)


def test_constant_holds_its_rate_after_the_warm_up():
    schedule = optim.Schedule(name="constant", lr=1.0, total_steps=5, warmup_steps=2)
    assert [schedule(step) for step in range(5)] == [0, 0.5, 1, 1, 1]
