defaults:
  - timm
  - _self_

name: resnet50
