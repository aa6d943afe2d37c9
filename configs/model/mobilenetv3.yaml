defaults:
  - timm
  - _self_

name: mobilenetv3_large_100
