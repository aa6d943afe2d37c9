"""Several models as one, whose scores are the mean of theirs."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config.losses import Activation
from trainer.data.transforms.pipeline import Preprocessing
from trainer.models.factory import logits_of


def prefix_of(member: int) -> str:
    """What the names of that member's modules and weights start with."""
    return f"members.{member}."


class Ensemble(nn.Module):
    """Its input is normalised as the first of the `normalisations` says, which are those of the members."""

    def __init__(
        self, members: Sequence[nn.Module], normalisations: Sequence[Preprocessing], activation: Activation
    ) -> None:
        super().__init__()
        self.members, self.activation, given = nn.ModuleList(members), activation, normalisations[0]
        self.adapters = nn.ModuleList(
            nn.Identity() if own == given else _Renormalize(given, own) for own in normalisations
        )

    def with_inputs(self, images: Tensor) -> Iterator[tuple[nn.Module, Tensor]]:
        """Each member gets a copy, since a model may write to its input."""
        for member, adapter in zip(self.members, self.adapters, strict=True):
            yield member, adapter(images).clone()

    def forward(self, images: Tensor) -> Tensor:
        return self.joined([logits_of(member(own)) for member, own in self.with_inputs(images)])

    def joined(self, outputs: Sequence[Tensor]) -> Tensor:
        """The outputs that the activation turns into the mean of the members' scores."""
        stacked = torch.stack([each.float() for each in outputs])
        if self.activation == "softmax":
            return stacked.log_softmax(2).logsumexp(0) - math.log(len(outputs))
        if self.activation == "sigmoid":  # The log of the mean score, less that of its complement.
            return (-F.softplus(-stacked)).logsumexp(0) - (-F.softplus(stacked)).logsumexp(0)
        return stacked.mean(0)


class _Renormalize(nn.Module):
    scale: Tensor
    shift: Tensor

    def __init__(self, given: Preprocessing, wanted: Preprocessing) -> None:
        super().__init__()
        mean, std, own_mean, own_std = torch.tensor([given.mean, given.std, wanted.mean, wanted.std])
        self.register_buffer("scale", (std / own_std)[:, None, None], persistent=False)
        self.register_buffer("shift", ((mean - own_mean) / own_std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift
