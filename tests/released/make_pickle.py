"""Pickles models, optimizers and losses whole, with what each computes.

Run it from the root of a release's checkout: `PYTHONPATH=. python PATH/TO/make_pickle.py FILE`.
"""

import sys
from types import SimpleNamespace

import torch
from torch import nn

from trainer import amp, losses, optim
from trainer.models import hugging_face
from trainer.models.paddleclas import layers
from trainer.models.small_cnn import small_cnn


def paddleclas_layers():
    return nn.Sequential(
        layers.LopsidedConv2d(1, 4, 3, stride=2),
        nn.SyncBatchNorm(4),
        layers.SteepGate(),
        layers.PaddedSwinBlock(4, (4, 4), num_heads=1, window_size=3, shift_size=1),
        layers.ShrinkingDropout(0.2),
        nn.Flatten(),
        nn.Linear(64, 3),
    )


def with_the_hook_of_transformers():
    """A plain model, so that the file opens with any version of transformers, or with none."""
    model = nn.Sequential(nn.Conv2d(3, 3, 8), nn.Flatten())
    model.config = SimpleNamespace(num_channels=3, image_size=8)
    model.register_forward_pre_hook(hugging_face._as_it_takes_them, with_kwargs=True)
    return model


def in_training(model, policy, optimizer_class, images, labels):
    """The parts of a loop after one step, with the model's logits and the next step's gradients."""
    optimizer = optimizer_class(model.parameters(), lr=0.01, clip_norm=1.0)
    amp.decorate(model, policy, optimizer)
    ema, scaler = optim.EMA(model, 0.5, optimizer=optimizer), amp.LossScaler(policy)
    scaler.scale(losses.cross_entropy(model(images), labels)).backward()
    scaler.step(optimizer)
    scaler.update()
    ema.update(scaler.skipped)
    assert not scaler.skipped
    optimizer.zero_grad()
    return {
        "model": model.eval(),
        "optimizer": optimizer,
        "ema": ema,
        "scaler": scaler,
        "dtype": policy.low,
        "logits": model(images).detach(),
        "gradients": [torch.randn_like(param) for param in model.parameters()],
    }


def weights_after_a_step(parts):
    for param, gradient in zip(parts["model"].parameters(), parts["gradients"], strict=True):
        param.grad = gradient.to(param.grad_dtype)
    parts["optimizer"].step()
    return optim.fp32_state_dict(parts["model"])


def main(path):
    torch.manual_seed(0)
    images, labels, logits = torch.randn(4, 1, 8, 8), torch.tensor([0, 1, 2, 0]), torch.randn(4, 3)
    scale = amp.LossScale(init=8.0)
    loops = {
        "small_cnn": (
            small_cnn(3, 1, width=2),
            amp.Policy("O2", "float16", loss_scale=scale, fp32_modules=("head",)),
            optim.AdamW,
        ),
        "paddleclas": (paddleclas_layers(), amp.Policy("O1", "float16", loss_scale=scale), optim.Momentum),
        "transformers": (with_the_hook_of_transformers(), amp.Policy("O2", "bfloat16"), optim.RMSProp),
    }
    terms = [(0.7, losses.CrossEntropy(0.1, [1.0, 2.0, 3.0])), (0.2, losses.Asymmetric())]
    terms.append((0.1, losses.BinaryCrossEntropy(pos_weight=[3.0, 2.0, 1.0])))
    calls = [(losses.WeightedSum(terms), (logits, labels)), (losses.Distillation(2.0), (logits, -logits))]
    saved = {
        "images": images,
        "loops": {name: in_training(*parts, images, labels) for name, parts in loops.items()},
        "losses": [(loss, arguments, loss(*arguments)) for loss, arguments in calls],
    }
    # The next step is taken by a copy that has been through the file, so the saved parts stay as they are.
    torch.save(saved, path)
    for name, parts in torch.load(path, weights_only=False)["loops"].items():
        saved["loops"][name]["next_weights"] = weights_after_a_step(parts)
    torch.save(saved, path)


if __name__ == "__main__":
    main(sys.argv[1])
