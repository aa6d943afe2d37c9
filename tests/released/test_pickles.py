"""Objects that past releases pickled whole. Each file is named for its release's commit."""

from pathlib import Path

import pytest
import torch

from ampclas import losses
from tests.released.make_pickle import weights_after_a_step
from tests.support import assert_identical, assert_matches


def opened(release):
    return torch.load(Path(__file__).with_name(f"{release}.pickle"), weights_only=False)


def test_a_model_of_the_first_release_computes_the_same_and_trains_on():
    saved = opened("cc7b9b5")
    model, optimizer = saved["model"], saved["optimizer"]
    logits = model(saved["images"])
    torch.testing.assert_close(logits, saved["logits"])
    saved["loss"](logits, torch.tensor([0, 1, 2, 0])).backward()
    optimizer.step()
    weight = model[4].weight
    assert int(optimizer.state[weight]["step"]) == 2
    assert_identical(optimizer.state[weight]["master"].half(), weight.detach())


@pytest.fixture(params=["small_cnn", "paddleclas", "transformers"])
def parts(request):
    saved = opened("2ec40f7")
    return {"images": saved["images"], **saved["loops"][request.param]}


def test_a_decorated_model_gives_the_same_logits(parts):
    logits, expected = parts["model"](parts["images"]), parts["logits"]
    # Another processor adds in another order, which can move a 16-bit result by one rounding.
    one_rounding = torch.finfo(parts["dtype"]).eps * float(expected.abs().max())
    torch.testing.assert_close(logits, expected, rtol=0, atol=one_rounding)


def test_an_optimizer_takes_the_same_next_step(parts):
    weights = weights_after_a_step(parts)
    for name, _ in parts["model"].named_parameters():
        assert_matches(weights[name], parts["next_weights"][name])


def test_a_skipped_step_still_restores_the_buffers(parts):
    model, scaler, ema = parts["model"].train(), parts["scaler"], parts["ema"]
    before = {name: value.clone() for name, value in model.state_dict().items()}
    scaler.scale(losses.cross_entropy(model(parts["images"] * torch.inf), torch.tensor([0] * 4))).backward()
    scaler.step(parts["optimizer"])
    scaler.update()
    ema.update(scaler.skipped)
    assert (scaler.skipped_steps, int(ema.updates)) == (1, 1)
    assert_identical(dict(model.state_dict()), before)


def test_the_losses_give_the_same_values():
    for loss, arguments, expected in opened("2ec40f7")["losses"]:
        assert_matches(loss(*arguments), expected)
