"""A focal loss (Lin et al., arXiv:1708.02002), which discounts the images that are already right.

ampclas train loss=custom loss._target_=examples.focal_loss.FocalLoss loss.args.gamma=1.5
"""

import torch.nn.functional as F
from torch import Tensor, nn


class FocalLoss(nn.Module):
    activation = "softmax"  # how `infer` turns this model's logits into scores

    def __init__(self, num_classes: int, gamma: float = 2.0) -> None:
        super().__init__()
        self.num_classes, self.gamma = num_classes, gamma

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.dim() == 1:  # Mixup and CutMix give a row of shares instead of an index.
            targets = F.one_hot(targets, self.num_classes)
        log_scores = logits.log_softmax(1)
        # At a score of 1, the power's gradient would be infinite for a gamma below 1.
        discount = (-log_scores.expm1()).clamp(min=1e-12) ** self.gamma
        return -(targets * discount * log_scores).sum(1).mean()
