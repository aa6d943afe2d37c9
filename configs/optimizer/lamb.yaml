defaults:
  - timm
  - _self_

algorithm: lamb
lr: 0.005
weight_decay: 0.02
