defaults:
  - _common
  - _self_

name: linear
min_lr: 0.0
power: 1.0
