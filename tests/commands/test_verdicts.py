"""What a run says of its own training is true, and a stop lasts."""

import pytest

from tests.support import Output, ampclas, refusal
from trainer.evaluation import assessment

SMALL = ["model.width=4", "eval.batch_size=400", "optimizer=momentum"]


def test_weights_that_diverged_at_once_are_not_called_good(tmp_path):
    message = refusal("train", tmp_path, *SMALL, "model.width=8", "optimizer.lr=30", "amp.dtype=float16")
    assert ("Training has diverged" in message, "good weights" in message) == (True, False)
    assert not (tmp_path / "checkpoints/best.safetensors").exists()
    assert "finite" in refusal(
        "infer", tmp_path / "infer", f"checkpoint={tmp_path}", f"input={tmp_path}/curves.png"
    )
    # While the run went on, it could still have recovered.
    warnings = [line for line in Output(tmp_path).log.splitlines() if " WARNING " in line]
    assert [line for line in warnings if "may recover" in line]
    assert not [line for line in warnings if "diverged" in line]


def test_a_run_that_stops_in_fp32_says_that_it_diverged(tmp_path):
    plain = ["model=custom", "model._target_=tests.models.Plain", "optimizer=momentum", "train.log_every=1"]
    assert "Training diverged" in refusal("train", tmp_path, *plain, "optimizer.lr=1e6", "amp.level=O0")


@pytest.mark.parametrize(
    ("losses", "is_poor", "advice"),
    [
        ([2.3, 2.2, 2.1], True, "Train longer"),
        ([2.3, 900, 2.3], True, "diverged by step 1"),
        ([2.3, 0.5, 900, None], False, "The last weights are of no use"),
        ([2.3, 900, 0.5], False, None),
        ([2.3, 900, 0.5], True, "came down again"),
        ([0.001, 0.3, 0.3], False, None),
    ],
)
def test_the_advice_follows_the_course_of_the_loss(losses, is_poor, advice):
    records = [{"split": "train", "step": step, "loss": loss} for step, loss in enumerate(losses)]
    verdict = {"barely_beats_baseline": is_poor, "score": 0.1, "baseline": 0.1, "commonest": "3"}
    text = assessment.warning(verdict, records)
    assert advice in text if advice else text is None


def test_a_good_score_on_too_few_images_asks_for_more_images():
    verdict = {"barely_beats_baseline": True, "score": 1.0, "baseline": 0.5, "commonest": "3"}
    assert assessment.warning(verdict).endswith("Score it on more images, or on more groups of them.")


class Stopper:
    def __init__(self, hook):
        setattr(self, hook, self.stop)

    def stop(self, run):
        if run.step == 2 and run.rank == run.ranks - 1:
            run.stop()


class Killed(BaseException):
    pass


class Killer:
    is_armed = False

    def on_step(self, run):
        if run.step == 3 and Killer.is_armed:
            raise Killed


def stopping(hook):
    callbacks = f"callbacks=[{{_target_:{__name__}.Stopper,args:{{hook:{hook}}}}},{__name__}.Killer]"
    return [*SMALL, callbacks, "train.max_steps=8", "train.log_every=2", "resume=auto"]


def test_a_stop_lasts_until_the_run_is_made_longer(tmp_path):
    first = ampclas("train", tmp_path, *stopping("on_step")).summary
    again = ampclas("train", tmp_path, *stopping("on_step"))
    assert (again.summary["steps"], again.summary["stopped_early"]) == (2, True)
    assert (again.summary["val"], len(again.metrics("val"))) == (first["val"], 1)
    assert ampclas("train", tmp_path, *stopping("on_step"), "train.max_steps=9").summary["steps"] == 9


def test_a_stop_that_was_not_yet_carried_out_outlasts_a_kill(tmp_path, monkeypatch):
    arguments = [*stopping("on_pause"), "train.checkpoint_every=2"]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Killer, "is_armed", True)
        ampclas("train", tmp_path, *arguments)
    # The first step after a resume has a log line of its own.
    assert ampclas("train", tmp_path, *arguments).summary["steps"] == 3


def test_a_run_that_diverged_in_fp32_is_not_told_to_train_longer(tmp_path):
    log = ampclas("train", tmp_path, *SMALL, "optimizer.lr=10000", "amp.level=O0", "train.max_steps=30").log
    assert ("Training diverged by step 20" in log, "Train longer" in log) == (True, False)
