"""`distill.features`: the student also learns to predict its teacher's stored features, by a linear layer.

A few class scores say little about an image. Hundreds of features say far more, which a short run needs.
"""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.compat.torch_private import unseen_by_modes
from trainer.models.classifier import Classifier
from trainer.runs.checkpoint import Checkpoint
from trainer.runtime.errors import UserError

# The layer is a child of the run's loss under this name, and so is trained and saved as that is.
LAYER = "to_teacher"


def standardised(rows: Tensor, features: Tensor, images: int) -> Tensor:
    """A row for each of the images, whose last value is 1 if it is among the `rows` that have `features`."""
    spread, centre = torch.std_mean(features, 0, correction=0)
    table = torch.zeros(images, features.shape[1] + 1, dtype=torch.float16)
    table[rows] = F.pad((features - centre) / (spread + 1e-3), (0, 1), value=1).half()
    return table


class FeatureMatch:
    """`table` is what `standardised` gives. The student's features are the input of its head."""

    def __init__(
        self, table: Tensor, weight: float, student: Classifier, loss: nn.Module, saved: Checkpoint | None
    ) -> None:
        self.table, self.weight, self._seen = table, weight, list[Tensor]()
        names = [name.rpartition(".")[0] for name in student.head()]
        if not (names and isinstance(head := student.model.get_submodule(names[0]), nn.Linear | nn.Conv2d)):
            raise UserError("distill.features: the student's scores must come from a last Linear or Conv2d.")
        self._head = names[0]
        self.layer = nn.Linear(head.weight.shape[1], table.shape[1] - 1).to(student.device)
        if saved and f"{LAYER}.weight" in (learnt := saved.tensors["loss"]):
            self.layer.load_state_dict({name: learnt[f"{LAYER}.{name}"] for name in ("weight", "bias")})
        loss.add_module(LAYER, self.layer)

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Around a forward pass. A hook that stayed would go into every copy of the model."""
        with model.get_submodule(self._head).register_forward_pre_hook(self._keep):
            yield

    def _keep(self, head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._seen[:] = inputs[:1]

    def __call__(self, rows: Tensor) -> Tensor:
        """The loss for the latest forward pass, whose images have these `rows` of the table."""
        with unseen_by_modes():
            features, rows = self._seen.pop().float(), rows.float()
            features = features.flatten(2).mean(2) if features.dim() > 2 else features
            errors = (self.layer(features) - rows[:, :-1]).square().mean(1)
            return self.weight * (errors * rows[:, -1]).mean()
