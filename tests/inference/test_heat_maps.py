"""Heat maps: the peak lies on what decided the answer, in the image's own coordinates."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import ampclas
from tests import second_device, support
from trainer.commands import api
from trainer.data.transforms.pipeline import Preprocessing
from trainer.evaluation.heat_maps import HeatMaps
from trainer.models import evidence
from trainer.models.classifier import Classifier
from trainer.runtime.errors import UserError

WIDTH, HEIGHT, MARK = 96, 64, 12


def marked(generator, colour=(255, 0, 0), margin=0):
    """Grey noise with a mark, and whether each pixel is on the mark."""
    pixels = generator.integers(60, 140, (HEIGHT, WIDTH, 1)).repeat(3, 2).astype(np.uint8)
    top, left = (generator.integers(margin, side - MARK - margin) for side in (HEIGHT, WIDTH))
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[top : top + MARK, left : left + MARK] = True
    pixels[mask] = colour or pixels[mask]
    return Image.fromarray(pixels), mask


def share_on_the_mark(heat_of, margin=0):
    generator = np.random.default_rng(1)
    return np.mean(
        [
            mask.flat[int(heat_of(image).argmax())]
            for image, mask in (marked(generator, margin=margin) for _ in range(20))
        ]
    )


class Redness(nn.Module):
    """It needs no training: the first class's score is the mean excess of red."""

    def __init__(self, sees_gradients=True):
        super().__init__()
        self.sees_gradients, self.excess, self.relu = (
            sees_gradients,
            nn.Conv2d(3, 1, 1, bias=False),
            nn.ReLU(True),
        )
        self.excess.weight.data = torch.tensor([1.0, -1, 0]).view(1, 3, 1, 1)

    def forward(self, images):
        with torch.set_grad_enabled(self.sees_gradients):
            red = self.relu(self.excess(images.mul_(2))).mean((2, 3))
        return torch.cat([red, 0 * red], 1)


def heat_maps(model, *keys, size=(48, 48)):
    classifier = Classifier(model, ["marked", "plain"], Preprocessing(3, size, (0.4,) * 3, (0.2,) * 3))
    return HeatMaps(classifier, api.training_config(*keys))


@pytest.mark.parametrize("step", ["resize", "letterbox", "{name:center_crop,fraction:0.9}"])
@pytest.mark.parametrize("size", [(48, 48), (32, 80)])
def test_the_map_follows_the_preprocessing(step, size):
    maps, (image, mask) = (
        heat_maps(Redness(), f"data.eval_transforms=[{step}]", size=size),
        marked(np.random.default_rng(0), margin=21),
    )
    heat = maps(image, 0)
    assert (heat.shape, float(heat.max()), bool(heat.min() >= 0)) == ((HEIGHT, WIDTH), 1, True)
    np.testing.assert_allclose(np.argwhere(heat.numpy() > 0.5).mean(0), np.argwhere(mask).mean(0), atol=1.5)


def test_what_a_crop_cuts_off_is_cold():
    image = Image.new("RGB", (WIDTH, HEIGHT), "grey")
    image.paste("red", (0, 20, 30, 30))
    heat = heat_maps(Redness(), "data.eval_transforms=[{name:center_crop,fraction:1}]")(image, 0)
    assert (float(heat[:, :16].max()), float(heat[:, 16:30].max())) == (0, 1)


def test_a_model_without_gradients_has_its_places_covered_in_turn():
    maps = heat_maps(Redness(sees_gradients=False))
    assert share_on_the_mark(lambda image: maps(image, 0)) >= 0.8


def test_it_works_in_inference_mode_and_leaves_the_model_as_it_was():
    model = Redness()
    with torch.inference_mode():
        assert share_on_the_mark(lambda image: heat_maps(model)(image, 0)) == 1
    assert model.excess.weight.grad is None
    assert not any(layer._forward_hooks for layer in model.modules())


def test_a_step_of_ones_own_that_moves_pixels_is_refused():
    maps = heat_maps(Redness(), "data.eval_transforms=[{_target_:torchvision.transforms.CenterCrop,size:20}]")
    with pytest.raises(UserError, match="CenterCrop changes an image's size"):
        maps(marked(np.random.default_rng(0))[0], 0)


SWIN = {"embed_dim": 8, "depths": (1, 2), "num_heads": (1, 2), "window_size": 4, "img_size": 32}


def test_swins_channels_are_taken_to_come_last_though_there_are_as_many_as_rows():
    """With its blocks turned off, and no bias, only the mark's own patches differ from the others."""
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=2, **SWIN).eval()
    for name, layer in model.named_modules():
        if name.endswith(("attn.proj", "mlp.fc2")):
            nn.init.zeros_(layer.weight)
    image = torch.zeros(1, 3, 32, 32)
    image[0, 0, 24:28, 8:12] = 1
    maps = evidence._of_layers(model, image, lambda logits: logits[:, 0])
    peaks = {
        (len(each), *divmod(int(each.abs().argmax()), len(each)))
        for each in maps
        if each.abs().max() > 0 and len(each) < 32
    }
    assert peaks == {(8, 6, 2), (4, 3, 1)}


@pytest.mark.parametrize(
    ("name", "args"),
    [("test_resnet", {}), ("test_vit", {"img_size": 32, "patch_size": 4, "depth": 2})],
    ids=["cnn", "vit"],
)
def test_a_trained_network_looks_at_the_mark(name, args):
    maps, generator = (
        heat_maps(timm.create_model(name, num_classes=2, **args), size=(32, 32)),
        np.random.default_rng(0),
    )
    model, labels = maps.classifier.model.train(), torch.arange(16) % 2
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(40):
        images = [marked(generator, None if label else (255, 0, 0))[0] for label in labels]
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            maps.classifier(torch.cat([maps.view(each)[0] for each in images])), labels
        ).backward()
        optimizer.step()
    assert share_on_the_mark(lambda image: maps(image, 0)) >= 0.8


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("marks"), np.random.default_rng(0)
    for split, count in (("train", 40), ("val", 4)):
        for name, colour in (("blue", (0, 0, 255)), ("red", (255, 0, 0))):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                marked(generator, colour)[0].save(root / split / name / f"{index}.png")
    marked(generator)[0].save(root / "val/blue/mislabelled.png")
    return root


KEYS = ["data=folder", "data.image_size=32", "model.width=8", "train.epochs=8", "train.batch_size=16"]


@pytest.fixture(scope="module")
def run(train, root):
    return train(*KEYS, f"data.root={root}")


def test_the_predictor_maps_its_answer_or_the_class_that_is_named(run):
    model, (image, mask) = ampclas.load(run.folder), marked(np.random.default_rng(0))
    assert share_on_the_mark(lambda image: model.heatmaps(image)[0]) >= 0.8
    own, red, by_index, blue = (model.heatmaps([image], label)[0] for label in (None, "red", 1, "blue"))
    assert torch.equal(own, red) and torch.equal(own, by_index)
    assert blue[mask].mean() < red[mask].mean() / 2
    with pytest.raises(UserError, match="Did you mean 'red'"):
        model.heatmaps(image, "Red")


def test_infer_writes_an_overlay_for_each_image_though_names_repeat(run, root, tmp_path):
    support.ampclas("infer", tmp_path, f"checkpoint={run}", f"input={root / 'val'}", "heatmaps=true")
    overlays = sorted(tmp_path.glob("heatmaps/*.jpg"))
    assert [path.name for path in overlays][3:6] == ["4-3.jpg", "5-mislabelled.jpg", "6-0.jpg"]
    assert [Image.open(path).size for path in overlays] == [(WIDTH, HEIGHT)] * 9


def test_the_report_names_its_run_and_data_and_maps_its_mistakes(run, root, tmp_path):
    scored = support.ampclas("eval", tmp_path / "eval", f"checkpoint={run}")
    for folder in (run.folder, scored.folder):
        page = (folder / "report.html").read_text(encoding="utf-8")
        assert f"<h1><bdi>{run.folder.name}</bdi> on <bdi>{root.name}</bdi></h1>" in page
        assert page.count('class="heat"') == 1
    private = support.ampclas("eval", tmp_path / "private", f"checkpoint={run}", "eval.thumbnails=false")
    assert "<img" not in (private.folder / "report.html").read_text(encoding="utf-8")


@second_device.present
def test_on_a_second_device(run):
    model = ampclas.load(run.folder)
    assert model.classifier.device.type != "cpu"
    assert share_on_the_mark(lambda image: model.heatmaps(image)[0]) >= 0.8
