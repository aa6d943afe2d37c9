import pytest

from tests.support import ampclas


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    def run(*overrides):
        return ampclas("train", tmp_path_factory.mktemp("run"), "amp.level=O0", "data.workers=0", *overrides)

    return run


@pytest.fixture(scope="session")
def train_on_colours(train, colours):
    base = ["data=folder", f"data.root={colours}", "data.image_size=16", "train.batch_size=8"]
    return lambda *overrides: train(*base, "train.max_steps=2", *overrides)


@pytest.fixture(scope="session")
def colour_run(train_on_colours):
    """Its sides differ, and its best weights are an average."""
    keys = ["model.width=4", "train.max_steps=9", "train.ema_decay=0.5", "data.image_size=[14,18]"]
    return train_on_colours(*keys, "data.intensity_range=[100,4000]")


@pytest.fixture(scope="session")
def tagging_run(train, colours):
    """Multi-label and grey, with the loss as its monitor."""
    keys = ["data=list", f"data.root={colours}", "data.multilabel=true", "data.channels=1", "model.width=4"]
    keys += ["data.train_list=train_multi.txt", "data.val_list=val_multi.txt", "data.image_size=12"]
    return train(*keys, "train.max_steps=6", "train.batch_size=8", "eval.monitor=loss")
