defaults:
  - timm
  - _self_

name: resnet18
