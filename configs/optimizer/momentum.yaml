defaults:
  - _common
  - _self_

name: momentum
lr: 0.05
weight_decay: 1.0e-4      # L2: added to the gradient
momentum: 0.9
nesterov: false
