defaults:
  - timm
  - _self_

name: vit_small_patch16_224
