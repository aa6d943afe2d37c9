"""The trial that a new model must pass before its first step."""

import random
import re

import numpy as np
import pytest
import torch
from torch import nn

from tests import mistakes
from tests.support import ampclas, assert_identical, refusal
from trainer.config.losses import BceLoss, BceProbabilityLoss, CrossEntropyLoss, CustomLoss
from trainer.config.model import CustomModel, LibraryModel
from trainer.config.trust import Trust
from trainer.data.transforms.pipeline import Preprocessing
from trainer.models.classifier import Classifier
from trainer.models.trial import try_model
from trainer.runs.opening import open_run
from trainer.runtime.errors import UserError

NET = "tests.mistakes.Net"
TRAIN = ["model=custom", f"model._target_={NET}", "train.max_steps=2"]
CROSS_ENTROPY = CrossEntropyLoss()

# What each message must say: the place, and the cure.
EXPECTED = {
    "list": r"middle.blocks\[0\] would be neither trained nor saved.*nn.ModuleList",
    "dict": r"middle.blocks\['a'\]\[0\] .*nn.ModuleDict",
    "norm_in_a_list": r"middle.norms\[0\] ",
    "only_in_training": r"middle.extra\[0\] ",
    "parameters": r"middle.gains\[0\] .*nn.ParameterList",
    "tensor": "middle.gain .*nn.Parameter",
    "product": "middle.gain .*nn.Parameter",
    "made_in_forward": r"made inside forward.*layer middle.*nn.Linear\(8, 8\)\(x\).*__init__",
    "remade": r"made inside forward.*mistakes.py, line \d+: self.layer = nn.Linear",
    "outside": r"outside the model.*OUTSIDE\(x\)",
    "random_tensor": "middle.mixer is not saved.*register_buffer",
    "random_order": r"from a checkpoint.*x\[:, self.order\]",
    "unsaved_buffer": "middle.table is not saved",
    "running_tensor": "middle.table is not saved.*register_buffer",
    "extra_state": "could not be loaded.*middle._extra_state",
    "dropout": r"layer middle.*F.dropout\(x, 0.3\).*training=self.training",
    "rare_dropout": "training=self.training",
    "dropout_in_forward": r"nn.Dropout\(0.5\)\(x\).*__init__",
    "dropout_in_a_list": r"self.drops\[0\].*nn.ModuleList",
    "noise": "different answers, at randn_like.*only if self.training",
    "coin": r"different answers.*random.random\(\)",
    "remembers": "different answers.*self.table = ",
    "batch_norm": "others in its batch, at batch_norm.*training=self.training",
    "idle_norm": "never normalises.*layer middle.*training=self.training",
    "batch_mean": r"others in its batch.*x - x.mean\(\)",
    "wrong_dim": "others in its batch, at normalize",
    "recurrent": "GRU layer middle.rnn.*batch_first",
    "positions": "others in its batch.*arange",
    "squeeze": r"batch of one.*at squeeze in Part layer middle.*flatten\(1\)",
    "squeeze_and_norm": "batch of one.*at squeeze in Part layer middle",
    "fixed_batch": r"batch of one.*x.view\(2, 8\)",
}


def built(config, side=8):
    return Classifier.build(config, list("abc"), Preprocessing(3, (side, side), (0.5,) * 3, (0.25,) * 3))


def tried(loss=CROSS_ENTROPY, **args):
    """Tries the network, which must then be as it was, like the random generators."""
    config = CustomModel(_target_=NET, args=args)
    classifier = built(config)

    def state():
        tensors = {name: value.clone() for name, value in classifier.model.state_dict(keep_vars=True).items()}
        return tensors, torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()[1]

    before = state()
    try_model(classifier, config, loss, multilabel=False)
    assert_identical(state(), before)
    assert all(each.grad is None for each in classifier.model.parameters())


@pytest.fixture(autouse=True)
def seeded_python():
    random.seed(0)


@pytest.mark.parametrize("middle", mistakes.MISTAKES)
def test_a_mistake_is_named_with_its_place_even_behind_a_head_of_zeros(middle):
    config = CustomModel(_target_=NET, args={"middle": middle})
    with pytest.raises(UserError, match=EXPECTED[middle]):
        try_model(built(config), config, CROSS_ENTROPY, multilabel=False)


def test_a_mistake_shows_behind_layers_that_let_the_image_fade():
    with pytest.raises(UserError, match=EXPECTED["batch_mean"]):
        tried(middle="batch_mean", depth=40)


@pytest.mark.parametrize("middle", mistakes.ODDITIES)
def test_an_oddity_passes_and_the_trial_changes_nothing(middle):
    tried(middle=middle)


@pytest.mark.parametrize(
    ("end", "loss", "expected"),
    [
        ("softmax", CROSS_ENTROPY, r"come from softmax.*x.softmax\(1\)"),
        ("softmax_in_evaluation", CROSS_ENTROPY, "come from softmax"),
        ("softmax_in_training", CROSS_ENTROPY, "come from softmax"),
        ("softmax_by_hand", CROSS_ENTROPY, "come from softmax"),
        ("softmax", BceLoss(), "come from softmax"),
        ("softmax", CustomLoss(_target_="a.b"), "loss.activation=none"),
        ("sigmoid", CROSS_ENTROPY, "come from sigmoid"),
        ("sigmoid", BceLoss(), "come from sigmoid.*loss=bce_probability"),
        ("tanh", CROSS_ENTROPY, "come from tanh"),
        ("log_softmax", BceLoss(), "come from log_softmax"),
        ("relu", BceLoss(), "come from relu"),
        ("plain", CustomLoss(_target_="torch.nn.NLLLoss"), "ends in log_softmax"),
        ("detached", CROSS_ENTROPY, "no gradient"),
    ],
)
def test_outputs_that_the_loss_cannot_use_are_refused(end, loss, expected):
    with pytest.raises(UserError, match=expected):
        tried(loss, end=end)


@pytest.mark.parametrize(
    ("end", "loss"),
    [
        *((end, CROSS_ENTROPY) for end in ("log_softmax", "relu", "capped", "tiny", "beside_scores")),
        ("plain", BceLoss()),
        ("log_softmax", CustomLoss(_target_="torch.nn.NLLLoss")),
        ("sigmoid", BceProbabilityLoss()),
        ("softmax", CustomLoss(_target_="a.b", activation="none")),
        ("tanh", CustomLoss(_target_="a.b")),
    ],
)
def test_outputs_that_the_loss_can_use_pass(end, loss):
    tried(loss, end=end)


SHARED = nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, 3))


def shared(num_classes, in_chans):
    return SHARED


def test_a_factory_that_always_returns_one_model_keeps_its_statistics():
    config = CustomModel(_target_=f"{__name__}.shared")
    try_model(built(config), config, CROSS_ENTROPY, multilabel=False)
    assert_identical(SHARED[0].state_dict(), nn.BatchNorm2d(3).state_dict())


@pytest.mark.parametrize(
    ("source", "name"), [("timm", "test_vit"), ("timm", "test_resnet"), ("torchvision", "squeezenet1_1")]
)
def test_a_librarys_model_passes(source, name):
    config = LibraryModel(source=source, name=name)
    try_model(built(config, 32), config, CROSS_ENTROPY, multilabel=False)


def test_a_refused_model_leaves_no_run_and_the_key_lets_it_train_and_resume(tmp_path):
    mistaken = [*TRAIN, "model.args.middle=dropout"]
    message = refusal("train", tmp_path / "run", *mistaken)
    assert re.search(EXPECTED["dropout"], message) and "model.trial=false" in message
    assert not (tmp_path / "run" / "checkpoints").exists()
    run = ampclas("train", tmp_path / "run", *mistaken, "model.trial=false")
    ampclas("train", run.folder, f"resume={run}", f"targets=[{NET}]", "train.max_steps=3")
    assert run.summary["steps"] == 3


def test_training_is_the_same_with_the_trial_and_without(tmp_path):
    runs = [
        ampclas("train", tmp_path / trial, *TRAIN, "model.args.middle=spectral", f"model.trial={trial}")
        for trial in ("true", "false")
    ]
    assert_identical(*(run.tensors() for run in runs))


def test_a_layer_that_is_made_for_the_first_image_is_trained_and_loaded(tmp_path):
    run = ampclas("train", tmp_path, *TRAIN, "model.args.middle=made_once")
    loaded = open_run(run.folder, "run", Trust(factory=NET)).classifier(torch.device("cpu")).model
    assert_identical(loaded.middle.layer.weight.detach(), run.tensors()["middle.layer.weight"])


def test_a_teacher_must_give_logits(tmp_path):
    torch.save(mistakes.Net(10, 1).state_dict(), tmp_path / "teacher.pt")
    teacher = f"source:custom,_target_:{NET},pretrained:'{(tmp_path / 'teacher.pt').as_posix()}'"
    message = refusal("train", tmp_path / "run", f"distill.model={{{teacher},args:{{end:softmax}}}}")
    assert "distill.model: its outputs come from softmax" in message
