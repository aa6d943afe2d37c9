defaults:
  - _common
  - _self_

name: adamw
lr: 0.002
weight_decay: 0.05
betas: [0.9, 0.999]
eps: 1.0e-8
