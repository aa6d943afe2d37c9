"""A vision transformer whose head reads several of its blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn

from trainer.runtime.errors import UserError

_POOLS = 3  # the class token, and the mean and the maximum of the patches


class PooledBlocks(VisionTransformer):
    """Early blocks know textures that the last has dropped, and a maximum keeps a small defect in view."""

    pooled_blocks: list[int]

    def forward_features(self, images: Tensor) -> Tensor:  # type: ignore[override]
        """The tokens as [image, token, channel], with the blocks' channels side by side."""
        outputs: Any = self.forward_intermediates(
            images,
            self.pooled_blocks,
            return_prefix_tokens=True,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return torch.cat([torch.cat([prefix, patches], 1) for patches, prefix in outputs], 2)

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        patches = tokens[:, self.num_prefix_tokens :]
        features = self.head_drop(torch.cat([tokens[:, 0], patches.mean(1), patches.amax(1)], 1))
        return features if pre_logits else self.head(features)

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        return self.forward_head(self.forward_features(images))


def pool_blocks(model: nn.Module, blocks: Sequence[int]) -> None:
    """Changes the model in place, so that its tensors keep the names under which they are published."""
    if type(model) is not VisionTransformer or model.global_pool != "token":
        raise UserError("model.args.pooled_blocks: it is for timm's vision transformers with a class token.")
    if max(blocks) != (last := len(model.blocks) - 1):
        raise UserError(f"model.args.pooled_blocks: the list must end with the last block, which is {last}.")
    model.__class__ = PooledBlocks
    model.pooled_blocks = sorted(set(blocks))  # type: ignore[assignment]
    model.head_hidden_size = _POOLS * len(set(blocks)) * model.embed_dim
    model.head = nn.Linear(model.head_hidden_size, model.num_classes)
