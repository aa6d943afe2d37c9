defaults:
  - _common
  - _self_

name: rmsprop
lr: 0.001
weight_decay: 1.0e-5      # L2: added to the gradient
rho: 0.9
eps: 1.0e-3               # inside the square root
momentum: 0.9
