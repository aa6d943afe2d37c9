from pathlib import Path

import torch

from tests.support import assert_identical
from trainer.config.schema import to_plain


def test_objects_that_a_release_pickled_whole_load_and_train_on():
    saved = torch.load(Path(__file__).with_name("cc7b9b5.pickle"), weights_only=False)
    model, optimizer = saved["model"], saved["optimizer"]
    logits = model(saved["images"])
    torch.testing.assert_close(logits, saved["logits"])
    saved["loss"](logits, torch.tensor([0, 1, 2, 0])).backward()
    optimizer.step()
    weight = model[4].weight
    assert int(optimizer.state[weight]["step"]) == 2
    assert_identical(optimizer.state[weight]["master"].half(), weight.detach())
    assert to_plain(saved["settings"])["lr"] == 0.1
    assert saved["preprocessing"].size == (4, 4)
